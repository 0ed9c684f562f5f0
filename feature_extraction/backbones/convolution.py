"""A ResNet's convolution, and the ways in which a CPU does it fastest.

XLA's fast kernels take one order of axes. It reorders a gradient's convolutions for them only
outside loops, and inside one is then over ten times slower. Matrix products need no reordering.
"""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from feature_extraction.backbones import winograd

Network = TypeVar("Network", bound=nnx.Module)
_CELLS_WORTH_A_TRANSFORM = 512  # In a batch. A kernel that learns is transformed in every step.


class Convolution(nnx.Module):
    """Padded on all sides, as in PyTorch. Its weights are only shapes until they are loaded."""

    kernel: Any  # With three axes, it is transformed for Winograd's method.
    bias: Any

    def __init__(self, inputs: int, outputs: int, size: int, stride: int) -> None:
        shapes = (size, size, inputs, outputs), (outputs,)
        self.kernel, self.bias = (nnx.Param(jax.ShapeDtypeStruct(s, np.float32)) for s in shapes)
        self.stride, self.has_own_gradient = stride, False

    def __call__(self, x: Float[Array, "batch h w inputs"]) -> Float[Array, "batch _ _ outputs"]:
        if (kernel := self.kernel.get_value()).ndim == 3:
            y = winograd.convolve(x, kernel)
        else:
            y = (convolve if self.has_own_gradient else _plain)(x, kernel, self.stride)
        return y + self.bias.get_value()[None, None, None]


def with_fast_gradients(network: Network) -> Network:
    """A copy. A transformer's one convolution is too small a part to matter."""
    for layer in _on_a_cpu(copy := nnx.clone(network)):
        layer.has_own_gradient = True
    return copy


def for_many_images(network: Network) -> Network:
    """A copy that is twice as fast, but has four times the weights, and cannot be trained."""
    for layer in _on_a_cpu(copy := nnx.clone(network)):
        if (len(kernel := layer.kernel.get_value()), layer.stride) == (3, 1):
            layer.kernel = nnx.Param(winograd.transformed(np.asarray(kernel)))
    return copy


def _on_a_cpu(network: nnx.Module) -> list[Convolution]:
    """An accelerator's library chooses its own ways."""
    layers = [layer for _, layer in nnx.iter_modules(network) if isinstance(layer, Convolution)]
    return layers if jax.default_backend() == "cpu" else []


def convolve(
    x: Float[Array, "batch h w inputs"],
    kernel: Float[Array, "size size inputs outputs"],
    stride: int,
) -> Float[Array, "batch _ _ outputs"]:
    """With a gradient of its own."""
    is_large = min(x.shape[1:3]) > 2 and x.size // x.shape[3] >= _CELLS_WORTH_A_TRANSFORM
    if is_large and (len(kernel), stride) == (3, 1):
        return winograd.convolve(x, winograd.transformed(kernel))
    return _with_gradient(x, kernel, stride)


def _plain(x: Any, kernel: Any, stride: int) -> Array:
    padding, axes = [(len(kernel) // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, dimension_numbers=axes)


def _forward(x: Array, kernel: Array, stride: int) -> Any:
    return _plain(x, kernel, stride), (x, kernel)


def _backward(stride: int, inputs: Any, gradient: Array) -> tuple[Array, Array]:
    """A matrix product for each of the kernel's taps, over the cells that are no padding."""
    (x, kernel), cells = inputs, gradient.shape[1]
    for_x, for_kernel, pad = jnp.zeros_like(x), [], len(kernel) // 2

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


_with_gradient = jax.custom_vjp(_plain, nondiff_argnums=(2,))
_with_gradient.defvjp(_forward, _backward)
