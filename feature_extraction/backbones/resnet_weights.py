"""Converts a torchvision, timm or Transformers ResNet's state dict to the Flax network."""

import re
from collections.abc import Iterator

import jax
import numpy as np
from flax import nnx

from feature_extraction.backbones.convolution import Convolution
from feature_extraction.backbones.resnet import RESNETS, ResNet
from feature_extraction.weights import Tensors, check_tensors

_BATCH_NORM_EPSILON = 1e-5
_BATCH_NORM_TENSORS = ("weight", "bias", "running_mean", "running_var")
_TRANSFORMERS_NAME = re.compile(
    r"(?:resnet\.)?(?:embedder\.embedder|encoder\.stages\.(\d+)\.layers\.(\d+)\."
    r"(?:layer\.(\d+)|shortcut))\.(convolution|normalization)\.(\w+)"
)


def convert_resnet(tensors: Tensors, family: str, source: str) -> ResNet:
    model, tensors = ResNet(RESNETS[family]), torchvision_tensors(tensors)
    depth = family.removeprefix("resnet")
    complaint = f"{source} is not a torchvision, timm or Transformers ResNet-{depth}"
    check_tensors(tensors, _torch_shapes(model), complaint)
    for layer, convolution, norm in _layers(model):
        arrays = jax.device_put(_fold_batch_norm(tensors, convolution, norm))
        layer.kernel, layer.bias = map(nnx.Param, arrays)
    return model


def torchvision_tensors(tensors: Tensors) -> dict[str, np.ndarray]:
    """Returns the tensors under torchvision's names, without the classifier and the counters."""
    return {
        _torchvision_name(name): tensor
        for name, tensor in tensors.items()
        if not name.startswith(("fc.", "classifier.1."))
        and not name.endswith("num_batches_tracked")
    }


def _torchvision_name(name: str) -> str:
    """Translates a name from Transformers, and keeps any other."""
    if not (match := _TRANSFORMERS_NAME.fullmatch(name)):
        return name
    stage, block, layer, kind, tensor = match.groups()
    is_norm = kind == "normalization"
    module = f"{'bn' if is_norm else 'conv'}{int(layer or 0) + 1}"
    if stage is None:
        return f"{module}.{tensor}"
    if layer is None:
        module = "downsample.1" if is_norm else "downsample.0"
    return f"layer{int(stage) + 1}.{block}.{module}.{tensor}"


def _fold_batch_norm(
    tensors: Tensors, convolution: str, norm: str
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the kernel and bias of one convolution that does the work of both layers."""
    weight, bias, mean, variance = (
        tensors[f"{norm}.{name}"].astype(np.float64) for name in _BATCH_NORM_TENSORS
    )
    scale = weight / np.sqrt(variance + _BATCH_NORM_EPSILON)
    kernel = (tensors[f"{convolution}.weight"] * scale[:, None, None, None]).astype(np.float32)
    return kernel.transpose(2, 3, 1, 0), (bias - mean * scale).astype(np.float32)


def _layers(model: ResNet) -> Iterator[tuple[Convolution, str, str]]:
    """Yields each convolution, with PyTorch's names for it and for its batch norm."""
    yield model.conv1, "conv1", "bn1"
    for stage_number, stage in enumerate(model.stages, start=1):
        for position, block in enumerate(stage):
            prefix = f"layer{stage_number}.{position}"
            for number, layer in enumerate(block.layers, start=1):
                yield layer, f"{prefix}.conv{number}", f"{prefix}.bn{number}"
            if block.downsample is not None:
                yield block.downsample, f"{prefix}.downsample.0", f"{prefix}.downsample.1"


def _torch_shapes(model: ResNet) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for layer, convolution, norm in _layers(model):
        *sides, inputs, outputs = layer.kernel.shape
        shapes[f"{convolution}.weight"] = outputs, inputs, *sides
        shapes |= {f"{norm}.{name}": (outputs,) for name in _BATCH_NORM_TENSORS}
    return shapes
