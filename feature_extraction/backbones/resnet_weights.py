"""Converts a torchvision, timm or Transformers ResNet-18 state dict to the Flax network."""

import re
from collections.abc import Iterator, Mapping

import jax.numpy as jnp
import numpy as np
from flax import nnx

from feature_extraction.backbones.resnet import ResNet18
from feature_extraction.errors import InputError, name_some

_BATCH_NORM_EPSILON = 1e-5
_BATCH_NORM_PARTS = ("weight", "bias", "running_mean", "running_var")


def convert_resnet18(tensors: Mapping[str, np.ndarray], source: str) -> ResNet18:
    model = nnx.eval_shape(lambda: ResNet18(nnx.Rngs(0)))
    tensors = {_torchvision_name(name): tensor for name, tensor in tensors.items()}
    _check_fit(model, tensors, source)
    for layer, convolution, norm in _layers(model):
        weight, bias, mean, variance = (
            tensors[f"{norm}.{part}"].astype(np.float64) for part in _BATCH_NORM_PARTS
        )
        scale = weight / np.sqrt(variance + _BATCH_NORM_EPSILON)
        kernel = tensors[f"{convolution}.weight"].transpose(2, 3, 1, 0) * scale
        layer.kernel = nnx.Param(jnp.asarray(kernel.astype(np.float32)))
        layer.bias = nnx.Param(jnp.asarray((bias - mean * scale).astype(np.float32)))
    return model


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
    own = f"{'bn' if is_norm else 'conv'}{int(layer or 0) + 1}"
    if stage is None:
        return f"{own}.{part}"
    return f"layer{int(stage) + 1}.{block}.{own if layer else f'downsample.{is_norm:d}'}.{part}"


def _layers(model: ResNet18) -> Iterator[tuple[nnx.Conv, str, str]]:
    """Each convolution, with PyTorch's names for it and for its batch norm."""
    yield model.conv1, "conv1", "bn1"
    for number, stage in enumerate(model.stages, start=1):
        for position, block in enumerate(stage):
            prefix = f"layer{number}.{position}"
            yield block.conv1, f"{prefix}.conv1", f"{prefix}.bn1"
            yield block.conv2, f"{prefix}.conv2", f"{prefix}.bn2"
            if block.downsample is not None:
                yield block.downsample, f"{prefix}.downsample.0", f"{prefix}.downsample.1"


def _check_fit(model: ResNet18, tensors: Mapping[str, np.ndarray], source: str) -> None:
    shapes: dict[str, tuple[int, ...]] = {}
    for layer, convolution, norm in _layers(model):
        shapes[f"{convolution}.weight"] = layer.out_features, layer.in_features, *layer.kernel_size
        shapes |= {f"{norm}.{part}": (layer.out_features,) for part in _BATCH_NORM_PARTS}
    given = {
        name: tensor
        for name, tensor in tensors.items()
        if not name.startswith("fc.") and not name.endswith("num_batches_tracked")
    }
    faults = {
        "missing": [name for name in shapes if name not in given],
        "unknown": [name for name in given if name not in shapes],
        "wrong shape": [n for n in shapes if n in given and given[n].shape != shapes[n]],
        "not finite": [name for name, tensor in given.items() if not np.isfinite(tensor).all()],
    }
    if any(faults.values()):
        found = "; ".join(
            f"{kind}: {name_some(names, 3)}" for kind, names in faults.items() if names
        )
        raise InputError(
            f"{source} is not a torchvision, timm or Transformers ResNet-18 ({found})."
        )
