"""A pipeline as ONNX, by jax2onnx. Each file is run against JAX before it is handed over."""

import importlib.util
import json
import logging
import pathlib
import warnings

import jax
import numpy as np

from feature_extraction.common.errors import InputError, first_line
from hidc_tce_jax.deployment.pipeline import MOST_BYTES_IN_A_FILE, Pipeline

_PACKAGES = ("jax2onnx", "onnx", "onnx_ir", "onnxruntime")
_TOLERANCE = 1e-4
_ERRORS_ONLY = 3  # One of ONNX Runtime's log levels.


def check_installed() -> None:
    if not all(map(importlib.util.find_spec, _PACKAGES)):
        raise InputError(
            "ONNX needs a converter. From the project's folder: "
            "pip install '.[onnx]' && pip install --no-deps jax2onnx==0.17.1"
        )


def write_onnx(pipeline: Pipeline, path: pathlib.Path, data: pathlib.Path) -> None:
    """Writes the model. Weights that do not fit in its file go to `data`, beside it."""
    # It warns of each plugin for a library that is not installed.
    for name in ("jax2onnx", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    import jax2onnx
    import onnx_ir
    import onnxruntime

    # Smooth pictures: on noise a network's features are far from any that the model knows.
    random = np.random.default_rng(0)
    probes = [
        np.asarray(jax.image.resize(random.uniform(0, 255, (2, 4, 4, 3)), batch.shape, "linear"))
        for batch in pipeline.shapes(2)
    ]
    probes = [pixels.astype(np.uint8) for pixels in probes]
    expected = pipeline.run(*probes)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ERRORS_ONLY
    try:
        # The converter broadcasts freely, and uses names that Flax has deprecated.
        with jax.numpy_rank_promotion("allow"), warnings.catch_warnings(action="ignore"):
            model = jax2onnx.to_onnx(
                pipeline,
                pipeline.shapes("batch"),
                model_name=pipeline.method,
                return_mode="ir",
                input_names=list(pipeline.inputs),
                output_names=pipeline.outputs,
            )
        model.metadata_props.update({k: json.dumps(v) for k, v in pipeline.metadata().items()})
        size = sum(value.const_value.nbytes for value in model.graph.initializers.values())
        onnx_ir.save(model, path, "protobuf", data.name if size > MOST_BYTES_IN_A_FILE else None)
        del model  # The runtime needs as much memory again.
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        outputs = session.run(None, dict(zip(pipeline.inputs, probes, strict=True)))
        error = max(np.abs(x - y).max() for x, y in zip(outputs, expected, strict=True))
        fault = "" if error <= _TOLERANCE else f"its probabilities would be off by {error:.1g}"
    except (OSError, MemoryError):  # These are no fault of the method's.
        raise
    except Exception as failure:  # The converter and the runtime raise many kinds.
        fault = first_line(failure)
    if fault:
        raise InputError(
            f"The method {pipeline.method} cannot be exported to ONNX: {fault}. "
            "Try StableHLO, or a saved model."
        )
