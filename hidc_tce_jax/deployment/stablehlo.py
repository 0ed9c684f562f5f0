"""A pipeline as StableHLO, in the container of `jax.export`."""

import json
import pathlib

import jax

from feature_extraction.common.errors import InputError, first_line
from feature_extraction.tuning import digest_of
from hidc_tce_jax.deployment.pipeline import MOST_BYTES_IN_A_FILE, Pipeline


def write_stablehlo(pipeline: Pipeline, path: pathlib.Path, metadata: pathlib.Path) -> None:
    """Writes the function, and beside it the metadata, for which StableHLO has no place."""
    # Equal arrays are stored once, such as those of a backbone that is run in two views.
    size = sum({digest_of({"": array}): array.nbytes for array in pipeline.weights()}.values())
    if size > MOST_BYTES_IN_A_FILE:
        raise InputError(
            f"The model's weights take {size / 1e9:.2f} GB, and a StableHLO file holds at most "
            f"{MOST_BYTES_IN_A_FILE / 1e9:.2f} GB. Export it to ONNX, or as a saved model."
        )
    export = jax.export.export(jax.jit(pipeline), platforms=("cpu", "cuda", "tpu"))
    try:
        path.write_bytes(export(*pipeline.shapes()).serialize())
    except (NotImplementedError, ValueError) as error:
        raise InputError(
            f"The method {pipeline.method} cannot be exported to StableHLO: {first_line(error)}. "
            "Export it as a saved model."
        ) from error
    metadata.write_text(json.dumps(pipeline.metadata()))
