"""A ResNet's convolution, and copies of a network that use the faster ones of `cpu`."""

from typing import Any, TypeVar

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from feature_extraction.backbones.cpu import (
    convolve,
    plain_convolution,
    winograd_convolution,
    winograd_kernel,
)

Network = TypeVar("Network", bound=nnx.Module)


class Convolution(nnx.Module):
    """A convolution with a bias. Its weights are only shapes until they are loaded."""

    kernel: Any  # With three axes, it is transformed for Winograd's method.
    bias: Any

    def __init__(self, inputs: int, outputs: int, size: int, stride: int) -> None:
        self.kernel = nnx.Param(jax.ShapeDtypeStruct((size, size, inputs, outputs), np.float32))
        self.bias = nnx.Param(jax.ShapeDtypeStruct((outputs,), np.float32))
        self.stride, self.has_fast_gradient = stride, False

    def __call__(self, x: Float[Array, "batch h w inputs"]) -> Float[Array, "batch _ _ outputs"]:
        kernel = self.kernel.get_value()
        if kernel.ndim == 3:
            y = winograd_convolution(x, kernel)
        elif self.has_fast_gradient:
            y = convolve(x, kernel, self.stride)
        else:
            y = plain_convolution(x, kernel, self.stride)
        return y + self.bias.get_value()[None, None, None]


def with_fast_gradients(network: Network) -> Network:
    """Returns a copy for training. A transformer's one convolution is too small to matter."""
    copy = nnx.clone(network)
    for layer in _cpu_convolutions(copy):
        layer.has_fast_gradient = True
    return copy


def for_many_images(network: Network) -> Network:
    """Returns a copy that is twice as fast, but has four times the weights and cannot learn."""
    copy = nnx.clone(network)
    for layer in _cpu_convolutions(copy):
        kernel = layer.kernel.get_value()
        if (len(kernel), layer.stride) == (3, 1):
            layer.kernel = nnx.Param(winograd_kernel(np.asarray(kernel)))
    return copy


def _cpu_convolutions(network: nnx.Module) -> list[Convolution]:
    """Returns no layer on an accelerator, whose library chooses its own algorithms."""
    if jax.default_backend() != "cpu":
        return []
    return [layer for _, layer in nnx.iter_modules(network) if isinstance(layer, Convolution)]
