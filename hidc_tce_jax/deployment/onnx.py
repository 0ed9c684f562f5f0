"""A pipeline as ONNX. Each file is run against JAX before it is handed over."""

import importlib.util
import json
import pathlib

import jax
import numpy as np

from feature_extraction.common.errors import InputError, first_line
from hidc_tce_jax.deployment.pipeline import MOST_BYTES_IN_A_FILE, Pipeline

_PACKAGES = ("onnx", "onnx_ir", "onnxruntime")
_TOLERANCE = 1e-4
_ERRORS_ONLY = 3  # One of ONNX Runtime's log levels.


def check_installed() -> None:
    if not all(map(importlib.util.find_spec, _PACKAGES)):
        raise InputError("ONNX needs an extra. From the project's folder: pip install '.[onnx]'")


def write_onnx(pipeline: Pipeline, path: pathlib.Path, data: pathlib.Path) -> None:
    """Writes the model. Weights that do not fit in its file go to `data`, beside it."""
    import onnx_ir
    import onnxruntime

    from hidc_tce_jax.deployment.onnx_graph import to_onnx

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
        inputs = dict(zip(pipeline.inputs, pipeline.shapes(), strict=True))
        model = to_onnx(pipeline, inputs, pipeline.outputs)
        model.metadata_props.update({k: json.dumps(v) for k, v in pipeline.metadata().items()})
        size = sum(x.const_value.nbytes for x in model.graph.initializers.values() if x.const_value)
        onnx_ir.save(model, path, "protobuf", data.name if size > MOST_BYTES_IN_A_FILE else None)
        del model  # The runtime needs as much memory again.
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        outputs = session.run(None, dict(zip(pipeline.inputs, probes, strict=True)))
        # Rounding may tip a decision, so only the probabilities are compared.
        pairs = zip(outputs, expected, strict=True)
        error = np.max([np.abs(x - y).max() for x, y in pairs if x.dtype == np.float32])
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
