"""Converts a torchvision, timm or Transformers ResNet's state dict to the Flax network."""

import functools
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from flax import nnx

from feature_extraction.backbones.convolution import Convolution
from feature_extraction.backbones.resnet import RESNETS, ResNet
from feature_extraction.backbones.state_dict import Tensors, check_fit
from feature_extraction.common.cores import usable_cores

_OUTPUTS_AT_ONCE = 16
_BATCH_NORM_EPSILON = 1e-5
_BATCH_NORM_PARTS = ("weight", "bias", "running_mean", "running_var")


def has_tensor(start: str, tensors: Tensors) -> bool:
    return any(_torchvision_name(name).startswith(start) for name in tensors)


def convert_resnet(tensors: Tensors, name: str, source: str) -> ResNet:
    model = ResNet(RESNETS[name])
    tensors = {
        renamed: tensor
        for renamed, tensor in zip(map(_torchvision_name, tensors), tensors.values(), strict=True)
        if not renamed.startswith("fc.") and not renamed.endswith("num_batches_tracked")
    }
    depth = name.removeprefix("resnet")
    complaint = f"{source} is not a torchvision, timm or Transformers ResNet-{depth}"
    check_fit(tensors, _shapes(model), complaint)
    layers, convolutions, norms = zip(*_layers(model), strict=True)
    with ThreadPoolExecutor(usable_cores()) as pool:
        folded = pool.map(functools.partial(_folded, tensors), convolutions, norms)
        for layer, arrays in zip(layers, folded, strict=True):
            layer.kernel, layer.bias = map(nnx.Param, jax.device_put(arrays))
    return model


def _folded(tensors: Tensors, convolution: str, norm: str) -> tuple[np.ndarray, np.ndarray]:
    weight, bias, mean, variance = (
        tensors[f"{norm}.{part}"].astype(np.float64) for part in _BATCH_NORM_PARTS
    )
    scale, given = (
        weight / np.sqrt(variance + _BATCH_NORM_EPSILON),
        tensors[f"{convolution}.weight"],
    )
    kernel = np.empty((*given.shape[2:], *given.shape[1::-1]), np.float32)
    # A few outputs at a time, so that the reordering stays within the processor's cache.
    for start in range(0, len(given), _OUTPUTS_AT_ONCE):
        part = slice(start, start + _OUTPUTS_AT_ONCE)
        kernel[..., part] = (given[part] * scale[part, None, None, None]).transpose(2, 3, 1, 0)
    return kernel, (bias - mean * scale).astype(np.float32)


def _torchvision_name(name: str) -> str:
    """Transformers has the same tensors under other names. Any other name is kept."""
    if name.startswith("classifier.1."):
        return name.replace("classifier.1", "fc")
    found = re.fullmatch(
        r"(?:resnet\.)?(?:embedder\.embedder|encoder\.stages\.(\d+)\.layers\.(\d+)\."
        r"(?:layer\.(\d+)|shortcut))\.(convolution|normalization)\.(\w+)",
        name,
    )
    if not found:
        return name
    stage, block, layer, kind, part = found.groups()
    is_norm = kind == "normalization"
    module = f"{'bn' if is_norm else 'conv'}{int(layer or 0) + 1}"
    if stage is None:
        return f"{module}.{part}"
    return f"layer{int(stage) + 1}.{block}.{module if layer else f'downsample.{is_norm:d}'}.{part}"


def _layers(model: ResNet) -> Iterator[tuple[Convolution, str, str]]:
    """Each convolution, with PyTorch's names for it and for its batch norm."""
    yield model.conv1, "conv1", "bn1"
    for number, stage in enumerate(model.stages, start=1):
        for position, block in enumerate(stage):
            prefix = f"layer{number}.{position}"
            for place, layer in enumerate(block.layers, start=1):
                yield layer, f"{prefix}.conv{place}", f"{prefix}.bn{place}"
            if block.downsample is not None:
                yield block.downsample, f"{prefix}.downsample.0", f"{prefix}.downsample.1"


def _shapes(model: ResNet) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for layer, convolution, norm in _layers(model):
        *sides, inputs, outputs = layer.kernel.shape
        shapes[f"{convolution}.weight"] = outputs, inputs, *sides
        shapes |= {f"{norm}.{part}": (outputs,) for part in _BATCH_NORM_PARTS}
    return shapes
