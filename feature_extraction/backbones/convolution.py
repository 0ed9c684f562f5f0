"""A ResNet's convolutions as a CPU does them fastest. An accelerator's library chooses its own.

XLA's fast kernels take one order of axes. It reorders a gradient's convolutions for them only
outside loops, and inside one is then over ten times slower. Matrix products need no reordering.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from feature_extraction.backbones import winograd
from feature_extraction.backbones.resnet import Block, ResNet
from feature_extraction.backbones.tower import ImageTower

_CELLS_WORTH_A_TRANSFORM = 512  # In a batch. A kernel that learns is transformed in every step.


def with_fast_gradients(tower: ImageTower) -> ImageTower:
    """It changes the tower. A transformer's one convolution is too small a part to matter."""
    if isinstance(tower, ResNet) and jax.default_backend() == "cpu":
        for _, layer in nnx.iter_modules(tower):
            if isinstance(layer, nnx.Conv):
                layer.conv_general_dilated = convolve
    return tower


class _Transformed(nnx.Module):
    def __init__(self, layer: nnx.Conv) -> None:
        self.kernel = nnx.Param(winograd.transformed(np.asarray(layer.kernel[...])))
        self.bias = layer.bias

    def __call__(self, x: Float[Array, "batch h w inputs"]) -> Float[Array, "batch h w outputs"]:
        return winograd.convolve(x, self.kernel[...]) + self.bias[None, None, None]


def for_many_images(network: nnx.Module) -> nnx.Module:
    """A copy that is twice as fast, but has four times the weights, and cannot be trained."""
    copy = nnx.clone(network)
    blocks = [block for _, block in nnx.iter_modules(copy) if isinstance(block, Block)]
    for block in blocks if jax.default_backend() == "cpu" else []:
        for place, layer in enumerate(block.layers):
            if layer.kernel_size == (3, 3) and layer.strides == 1:
                block.layers[place] = _Transformed(layer)
    return copy


def convolve(
    x: Float[Array, "batch h w inputs"],
    kernel: Float[Array, "size size inputs outputs"],
    strides: Sequence[int],
    padding: Any,
    **_: Any,
) -> Float[Array, "batch _ _ outputs"]:
    """For `nnx.Conv`, with a square kernel, and equal strides and padding all round."""
    is_large = min(x.shape[1:3]) > 2 and x.size // x.shape[3] >= _CELLS_WORTH_A_TRANSFORM
    if is_large and (len(kernel), strides[0], padding[0][0]) == (3, 1, 1):
        return winograd.convolve(x, winograd.transformed(kernel))
    return _with_gradient(x, kernel, strides[0], padding[0][0])


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _with_gradient(x: Array, kernel: Array, stride: int, pad: int) -> Array:
    axes = "NHWC", "HWIO", "NHWC"
    return jax.lax.conv_general_dilated(
        x, kernel, (stride, stride), [(pad, pad)] * 2, dimension_numbers=axes
    )


def _forward(x: Array, kernel: Array, stride: int, pad: int) -> Any:
    return _with_gradient(x, kernel, stride, pad), (x, kernel)


def _backward(stride: int, pad: int, inputs: Any, gradient: Array) -> tuple[Array, Array]:
    """A matrix product for each of the kernel's taps, over the cells that are no padding."""
    (x, kernel), cells = inputs, gradient.shape[1]
    for_x, for_kernel = jnp.zeros_like(x), []

    def reach(tap: int) -> tuple[slice, slice]:
        """Along one side: the outputs that this tap serves, and their inputs."""
        first, last = max(0, -((tap - pad) // stride)), (x.shape[1] - 1 + pad - tap) // stride
        count, start = max(min(last + 1, cells) - first, 0), first * stride + tap - pad
        return slice(first, first + count), slice(start, start + count * stride, stride)

    for row, column in np.ndindex(kernel.shape[:2]):
        outputs, taken = zip(reach(row), reach(column), strict=True)
        own = gradient[:, *outputs].reshape(-1, kernel.shape[3])
        for_kernel.append(x[:, *taken].reshape(-1, kernel.shape[2]).T @ own)
        for_x = for_x.at[:, *taken].add((own @ kernel[row, column].T).reshape(x[:, *taken].shape))
    return for_x, jnp.stack(for_kernel).reshape(kernel.shape)


_with_gradient.defvjp(_forward, _backward)
