"""A pipeline as StableHLO, in the container of `jax.export`."""

import jax

from feature_extraction.common.errors import InputError, first_line
from hidc_tce_jax.deployment.pipeline import Pipeline


def as_stablehlo(pipeline: Pipeline) -> bytes:
    (batch,) = jax.export.symbolic_shape("batch")
    export = jax.export.export(jax.jit(pipeline), platforms=("cpu", "cuda", "tpu"))
    try:
        return bytes(export(*pipeline.shapes(batch)).serialize())
    except (NotImplementedError, ValueError) as error:
        raise InputError(
            f"The method {pipeline.method} cannot be exported to StableHLO: {first_line(error)}. "
            "Export it as a saved model."
        ) from error
