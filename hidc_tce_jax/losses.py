"""Distances and losses: pure functions of arrays. A loss gives one value for each example."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from hidc_tce_jax.arrays import Number

# Under a square root, this keeps the gradient at distance zero finite.
_TINY = 1e-12
# Two vectors coincide if their squared distance is below this fraction of their squared lengths.
# It is well above the rounding error of `pairwise_squared_distances` in float32.
_COINCIDENT = 1e-5
# A product with this many rows costs about as much as gathering one, with the gradients.
_ROWS_PER_GATHER = 100


def distance(
    x: Float[Array, "*#rows size"], y: Float[Array, "*#rows size"]
) -> Float[Array, "*rows"]:
    """Returns d(x, y) = ||x - y||, row by row."""
    return jnp.sqrt(_squared_length(x - y) + _TINY)


def pairwise_squared_distances(
    x: Float[Array, "n size"], y: Float[Array, "m size"]
) -> Float[Array, "n m"]:
    """Returns ||x_i - y_j||^2 for all i and j, by one matrix product."""
    products = jnp.matmul(x, y.T, precision="highest")
    return jnp.maximum(_squared_length(x)[:, None] + _squared_length(y)[None] - 2 * products, 0)


def pairwise_distances(x: Float[Array, "n size"], y: Float[Array, "m size"]) -> Float[Array, "n m"]:
    return jnp.sqrt(pairwise_squared_distances(x, y) + _TINY)


def distances_to_rows(
    x: Float[Array, "n size"], table: Float[Array, "rows size"], *wanted: Int[Array, " n"]
) -> list[Float[Array, " n"]]:
    """Returns `distance(x, table[rows])` for each of `wanted`. A short table is compared whole."""
    if len(table) > _ROWS_PER_GATHER * len(wanted):
        return [distance(x, table[rows]) for rows in wanted]
    squares = pairwise_squared_distances(x, table)
    # Below the product's rounding error, the root's gradient would magnify that error.
    floor = _TINY + 1e-7 * jax.lax.stop_gradient(_squared_length(x))
    return [jnp.sqrt(squares[jnp.arange(len(x)), rows] + floor) for rows in wanted]


def triplet(
    near: Float[Array, "*#n"], far: Float[Array, "*#n"], margin: Number | Float[Array, "*#n"]
) -> Float[Array, "*n"]:
    """Returns max(0, d(anchor, positive) - d(anchor, negative) + margin), given the distances."""
    return jax.nn.relu(near - far + margin)


def quintuplet(
    positive: Float[Array, "*#n"],
    other_attribute: Float[Array, "*#n"],
    other_object: Float[Array, "*#n"],
    negative: Float[Array, "*#n"],
    margin: Number,
) -> Float[Array, "*n"]:
    """Returns the negative's triplet loss, plus half of each half-right pair's, given distances."""
    semi = triplet(positive, other_attribute, margin) + triplet(positive, other_object, margin)
    return triplet(positive, negative, margin) + 0.5 * semi


def semi_positive(
    other_attribute: Float[Array, "*#n"],
    other_object: Float[Array, "*#n"],
    negative: Float[Array, "*#n"],
    margin: Number,
) -> Float[Array, "*n"]:
    """Returns the triplet losses that draw both half-right pairs nearer than the negative."""
    return triplet(other_attribute, negative, margin) + triplet(other_object, negative, margin)


def unit(x: Float[Array, "*rows size"]) -> Float[Array, "*rows size"]:
    """Returns x / ||x||, so that products are cosines."""
    return x * jax.lax.rsqrt(_squared_length(x) + _TINY)[..., None]


def mean_square(x: Float[Array, "n size"], y: Float[Array, "n size"]) -> Float[Array, " n"]:
    """Returns ||x - y||^2 / size. Unlike the distance, its pull fades as x and y meet."""
    return _squared_length(x - y) / x.shape[-1]


RECONSTRUCTIONS = {"distance": distance, "mean_square": mean_square}


def ratio_variance(
    concepts: Float[Array, "2 n size"], words: Float[Array, "2 n word_size"], relative: bool = False
) -> Float[Array, ""]:
    """Returns var{d(c_i, c_j) / d(e_i, e_j)} over n listed pairs (i, j) of concepts.

    Pairs whose word vectors coincide are left out. `relative` divides by the squared mean, so
    that the scale of neither space matters.
    """
    ratios, valid = _ratios(
        distance(concepts[0], concepts[1]),
        _squared_length(words[0] - words[1]),
        _squared_length(words).sum(axis=0),
    )
    count = jnp.maximum(valid.sum(), 1)
    mean = ratios.sum() / count
    return jnp.sum(valid * (ratios - mean) ** 2) / count / (mean**2 + _TINY if relative else 1)


def exact_ratio_variance(
    concepts: Float[Array, "n size"],
    words: Float[Array, "n word_size"],
    block_size: int = 512,
    relative: bool = False,
) -> Float[Array, ""]:
    """Returns `ratio_variance` over all pairs of concepts, from `block_size` rows at a time."""
    # Distances ignore a shift, and centring keeps their matrix-product form accurate.
    concepts -= jax.lax.stop_gradient(concepts.mean(axis=0, keepdims=True))
    lengths = _squared_length(words)
    block_size = min(block_size, len(concepts))

    # The backward pass computes each block again instead of keeping all n x n distances.
    @jax.checkpoint
    def moments(start: Array) -> tuple[Array, Array, Array]:
        rows = start + jnp.arange(block_size)
        inside = rows < len(concepts)
        rows = jnp.where(inside, rows, 0)
        ratios, valid = _ratios(
            pairwise_distances(concepts[rows], concepts),
            pairwise_squared_distances(words[rows], words) * inside[:, None],
            lengths[rows, None] + lengths[None],
        )
        count = valid.sum(dtype=ratios.dtype)
        mean = ratios.sum() / jnp.maximum(count, 1)
        return count, mean, jnp.sum(valid * (ratios - mean) ** 2)

    counts, means, squares = jax.lax.map(moments, jnp.arange(0, len(concepts), block_size))
    total = jnp.maximum(counts.sum(), 1)
    mean = jnp.sum(counts * means) / total
    between_blocks = counts * (means - mean) ** 2
    return jnp.sum(squares + between_blocks) / total / (mean**2 + _TINY if relative else 1)


def _ratios(
    distances: Float[Array, "*shape"],
    squared_word_distances: Float[Array, "*shape"],
    squared_word_lengths: Float[Array, "*shape"],
) -> tuple[Float[Array, "*shape"], Bool[Array, "*shape"]]:
    """Returns the ratios and a mask of the valid ones. Where word vectors coincide, both are 0."""
    valid = squared_word_distances > _COINCIDENT * squared_word_lengths
    return valid * distances * jax.lax.rsqrt(jnp.where(valid, squared_word_distances, 1)), valid


def _squared_length(x: Float[Array, "*rows size"]) -> Float[Array, "*rows"]:
    return jnp.sum(x * x, axis=-1)
