"""A 3 x 3 convolution in a quarter of the multiplications (Lavin and Gray, 2016: F(4 x 4, 3 x 3)).

Each 6 x 6 tile of the input and the kernel are evaluated as polynomials at 36 points, multiplied
there, and interpolated to 4 x 4 outputs. That is exact, but for rounding of about 2e-6.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

# And infinity. Small points keep the powers, and so the rounding, small.
_POINTS = (0, 1, -1, 2, -0.5)
_STEP, _TILE = 4, 6


def _powers(count: int) -> Float[np.ndarray, "6 count"]:
    return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])


_FOR_INPUTS = np.linalg.inv(_powers(_TILE)).T.round(12)
_FOR_KERNELS = np.kron(_powers(3), _powers(3)).astype(np.float32)
_FOR_OUTPUTS = _powers(_STEP).T


def transformed(
    kernel: Float[Array | np.ndarray, "3 3 inputs outputs"],
) -> Float[Array | np.ndarray, "36 inputs outputs"]:
    return (_FOR_KERNELS @ kernel.reshape(9, -1)).reshape(-1, *kernel.shape[2:])


@jax.custom_vjp
def convolve(
    x: Float[Array, "batch h w inputs"], kernel: Float[Array, "36 inputs outputs"]
) -> Float[Array, "batch h w outputs"]:
    """With a stride and a padding of 1, and a `transformed` kernel."""
    return _forward(x, kernel)[0]


def _forward(x: Array, kernel: Array) -> tuple[Array, Any]:
    (rows, columns), padded = _tile_counts(x), _padded(x, 1)
    down = jnp.stack(_mixed(_FOR_INPUTS, _cells(padded, 1, rows, _TILE)))
    tiles = jnp.stack(_mixed(_FOR_INPUTS, _cells(down, 3, columns, _TILE)), axis=1)
    tiles = tiles.reshape(len(kernel), -1, x.shape[3])
    products = (tiles @ kernel).reshape(_TILE, _TILE, len(x), rows, columns, -1)
    down = jnp.stack(_mixed(_FOR_OUTPUTS, list(products)), axis=3)
    whole = jnp.stack(_mixed(_FOR_OUTPUTS, list(down)), axis=4)
    whole = whole.reshape(len(x), _STEP * rows, _STEP * columns, -1)
    return whole[:, : x.shape[1], : x.shape[2]], (tiles, kernel)


def _backward(kept: Any, gradient: Array) -> tuple[Array, Array]:
    """Each step of `_forward`, transposed. JAX's own would pad and add every cell apart."""
    (tiles, kernel), (rows, columns) = kept, _tile_counts(gradient)
    batch, height, width, outputs = gradient.shape
    down = jnp.stack(_mixed(_FOR_OUTPUTS.T, _cells(_padded(gradient, 0), 1, rows, _STEP)))
    products = jnp.stack(_mixed(_FOR_OUTPUTS.T, _cells(down, 3, columns, _STEP)), axis=1)
    products = products.reshape(len(kernel), -1, outputs)
    for_tiles = (products @ kernel.mT).reshape(_TILE, _TILE, batch, rows, columns, -1)
    down = _overlapped(_mixed(_FOR_INPUTS.T, list(for_tiles)), 2)
    whole = _overlapped(_mixed(_FOR_INPUTS.T, list(down)), 2)
    return whole[:, :height, :width], tiles.mT @ products


convolve.defvjp(_forward, _backward)


def _tile_counts(x: Array) -> tuple[int, int]:
    return -(-x.shape[1] // _STEP), -(-x.shape[2] // _STEP)


def _padded(x: Array, margin: int) -> Array:
    """To whole tiles, with a margin all round."""
    return jnp.pad(x, [(0, 0), *((margin, margin + -n % _STEP) for n in x.shape[1:3]), (0, 0)])


def _cells(x: Array, axis: int, tiles: int, size: int) -> list[Array]:
    """Along an axis: every tile's first cell, every tile's second, and so on."""
    span = _STEP * (tiles - 1) + 1
    return [jax.lax.slice_in_dim(x, at, at + span, _STEP, axis) for at in range(size)]


def _mixed(matrix: np.ndarray, parts: Sequence[Array]) -> list[Array]:
    """`matrix @ parts`. As sums, XLA fuses it with the copying, and the zeros cost nothing."""
    terms = ([w * x for w, x in zip(row, parts, strict=True) if w] for row in matrix.tolist())
    return [functools.reduce(operator.add, own) for own in terms]


def _overlapped(cells: Sequence[Array], axis: int) -> Array:
    """Lays tiles along an axis, without the margin. Their ends are added to their neighbours."""

    def shifted(x: Array, by: int) -> Array:
        return jax.lax.pad(
            x, 0.0, [(by, -by, 0) if a == axis else (0, 0, 0) for a in range(x.ndim)]
        )

    before, first, *middle, last, after = cells
    if first.shape[axis] > 1:
        first, last = first + shifted(after, 1), last + shifted(before, -1)
    whole = jnp.stack([first, *middle, last], axis=axis + 1)
    return whole.reshape(*first.shape[:axis], -1, *first.shape[axis + 1 :])
