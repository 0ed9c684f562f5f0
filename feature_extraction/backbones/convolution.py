"""A ResNet's convolution, and copies of a network that use the faster layers of `cpu`."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from feature_extraction.backbones.cpu import (
    bfloat16_product,
    convolve,
    flat_product,
    plain_convolution,
    product_convolution,
    suits_winograd,
    winograd_convolution,
    winograd_kernel,
)
from feature_extraction.backbones.tower import ImageTower
from feature_extraction.dtypes import Network

# How the paths of a batch norm's arrays end. All but the first are running statistics.
NORM_ARRAYS = ".norm.scale", ".norm.mean", ".norm.var"
_EPSILON = 1e-5
_COLOURS = 3
# From this many channels on, a product in bfloat16 is as fast as Winograd's method in float32.
_WIDE = 256


class Convolution(nnx.Module):
    """A convolution with a bias. Its weights are only shapes until they are loaded.

    Its batch norm is folded into those, unless fine-tuning gives it a `norm`.
    """

    kernel: Any  # With three axes, it is transformed for Winograd's method.
    bias: Any
    norm: Any = None
    dtype: str | None = None  # The inputs, the kernel and the outputs are cast to it.

    def __init__(self, inputs: int, outputs: int, size: int, stride: int) -> None:
        self.kernel = nnx.Param(jax.ShapeDtypeStruct((size, size, inputs, outputs), np.float32))
        self.bias = nnx.Param(jax.ShapeDtypeStruct((outputs,), np.float32))
        self.stride, self.has_fast_gradient, self.is_for_many = stride, False, False

    def __call__(self, x: Float[Array, "batch h w inputs"]) -> Float[Array, "batch _ _ outputs"]:
        kernel = self.kernel.get_value()
        if self.dtype and x.shape[-1] == _COLOURS:
            kernel = _round_keeping_sums(kernel, self.dtype)
        x = x.astype(self.dtype or np.float32)
        if kernel.ndim == 3:
            y = winograd_convolution(x.astype(np.float32), kernel).astype(x.dtype)
        elif self.is_for_many and self.dtype:
            y = product_convolution(x, kernel.astype(x.dtype), self.stride)
        elif self.has_fast_gradient:
            y = convolve(x, kernel.astype(x.dtype), self.stride)
        else:
            y = plain_convolution(x, kernel.astype(x.dtype), self.stride)
        # The bias is the batch norm's shift, so it and the sum in its gradient stay in float32.
        normalised = y if self.norm is None else self.norm(y)
        return (normalised + self.bias.get_value()[None, None, None]).astype(y.dtype)


def batch_norm(size: int, rngs: nnx.Rngs) -> nnx.BatchNorm:
    """Returns a convolution's norm with PyTorch's settings. The convolution has the shift."""
    return nnx.BatchNorm(
        size, use_running_average=True, momentum=0.9, epsilon=_EPSILON, use_bias=False, rngs=rngs
    )


def normed_layers(paths: Iterable[str]) -> list[str]:
    """Returns the paths of the convolutions whose batch norms are among these arrays."""
    return [path.removesuffix(NORM_ARRAYS[0]) for path in paths if path.endswith(NORM_ARRAYS[0])]


def fold_norms(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Returns arrays, by path, whose kernels and biases do the work of their batch norms too."""
    folded = {path: array for path, array in arrays.items() if not path.endswith(NORM_ARRAYS)}
    for path in normed_layers(arrays):
        scale, mean, variance = (np.asarray(arrays[path + end], np.float64) for end in NORM_ARRAYS)
        factor = scale / np.sqrt(variance + _EPSILON)
        folded[f"{path}.kernel"] = np.float32(np.asarray(arrays[f"{path}.kernel"]) * factor)
        folded[f"{path}.bias"] = np.float32(np.asarray(arrays[f"{path}.bias"]) - mean * factor)
    return folded


def _round_keeping_sums(kernel: Float[Array, "size size inputs outputs"], dtype: str) -> Array:
    """Returns the rounded kernel, in which each filter's smallest tap takes what all have lost.

    A stem's edge filters have large taps that cancel. Rounded one by one, they would answer to a
    plain background, and shift the features of every photo alike. Deeper layers gain little.
    """
    taps, bits = kernel.reshape(-1, *kernel.shape[2:]), jnp.finfo(dtype)
    # XLA may drop a cast there and back, but never this.
    errors = jax.lax.reduce_precision(taps, bits.nexp, bits.nmant) - taps
    is_smallest = jax.nn.one_hot(jnp.abs(taps).argmin(axis=0), len(taps), axis=0)
    change = errors - is_smallest * errors.sum(axis=0, keepdims=True)
    return kernel + jax.lax.stop_gradient(change).reshape(kernel.shape)


def with_fast_gradients(network: Network) -> Network:
    """Returns a copy for training. A transformer's one convolution is too small to matter."""
    copy = nnx.clone(network)
    for layer in _cpu_layers(copy, Convolution):
        layer.has_fast_gradient = True
    for linear in _cpu_layers(copy, nnx.Linear):
        linear.dot_general = flat_product
    for tower in _cpu_layers(copy, ImageTower):
        tower.has_barriers = True
    return copy


def for_many_images(network: Network) -> Network:
    """Returns a copy that is twice as fast, but has up to four times the weights and cannot learn.

    In bfloat16 it rounds what the network rounds. Winograd's method then multiplies in float32.
    """
    copy = nnx.clone(network)
    for layer in _cpu_layers(copy, Convolution):
        layer.is_for_many, kernel = True, np.asarray(layer.kernel.get_value())
        if layer.dtype and kernel.shape[2] != _COLOURS:
            layer.kernel = nnx.Param(kernel := kernel.astype(layer.dtype))
        is_wide = layer.dtype and kernel.shape[2] >= _WIDE
        if suits_winograd(kernel, layer.stride) and not is_wide:
            layer.kernel = nnx.Param(winograd_kernel(np.asarray(kernel, np.float32)))
    for linear in _cpu_layers(copy, nnx.Linear):
        if linear.dtype:
            linear.dot_general = bfloat16_product
            linear.kernel = nnx.Param(np.asarray(linear.kernel.get_value()).astype(linear.dtype))
    return copy


def _cpu_layers(network: nnx.Module, kind: type) -> list[Any]:
    """Returns no layer on an accelerator, whose library chooses its own algorithms."""
    if jax.default_backend() != "cpu":
        return []
    return [layer for _, layer in nnx.iter_modules(network) if isinstance(layer, kind)]
