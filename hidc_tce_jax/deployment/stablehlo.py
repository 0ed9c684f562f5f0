"""A pipeline as StableHLO, in the container of `jax.export`."""

import jax

from hidc_tce_jax.deployment.pipeline import Pipeline


def as_stablehlo(pipeline: Pipeline) -> bytes:
    (batch,) = jax.export.symbolic_shape("batch")
    export = jax.export.export(jax.jit(pipeline), platforms=("cpu", "cuda", "tpu"))
    return bytes(export(*pipeline.shapes(batch)).serialize())
