"""Random draws with fixed shapes and no rejection loop, so that they run inside `jit`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray


def shuffled_batches(
    key: PRNGKeyArray, count: int, batch_size: int, used: Int[Array, ""] | None = None
) -> tuple[Int[Array, "steps batch"], Bool[Array, "steps batch"]]:
    """Returns each of `count` rows once, and a mask that leaves out the last batch's padding.

    With `used`, only that many first rows are drawn, and the batches after them are all padding.
    """
    positions = jnp.arange(-(-count // batch_size) * batch_size).reshape(-1, batch_size)
    order = jax.random.permutation(key, count)
    if used is None:
        return jnp.resize(order, positions.shape), positions < count
    return order[jnp.argsort(order >= used, stable=True)][positions % used], positions < used


def other_than(key: PRNGKeyArray, index: Int[Array, " n"], count: int) -> Int[Array, " n"]:
    """Draws for each index one of the other `count - 1`, uniformly."""
    return (index + jax.random.randint(key, index.shape, 1, count)) % count


def other_by_odds(
    key: PRNGKeyArray, index: Int[Array, " n"], odds: Float[Array, " count"]
) -> Int[Array, " n"]:
    """Draws for each index one of the others, in proportion to their odds."""
    ends = odds.cumsum()
    point = jax.random.uniform(key, index.shape) * (ends[-1] - odds[index])
    # A point at or past the start of the index's own stretch skips that stretch.
    point += odds[index] * (point >= ends[index] - odds[index])
    return jnp.searchsorted(ends[:-1], point, side="right")


def probabilities_of_others(
    index: Int[Array, " n"], odds: Float[Array, " count"]
) -> Float[Array, "n count"]:
    """Returns the distribution that `other_by_odds` draws from."""
    others = jnp.where(jnp.arange(len(odds))[None] == index[:, None], 0, odds[None])
    return others / others.sum(axis=1, keepdims=True)


def distinct_pairs(key: PRNGKeyArray, size: int, count: int) -> Int[Array, "2 size"]:
    """Draws `size` pairs (i, j) uniformly, with i != j and both below `count`."""
    first_key, second_key = jax.random.split(key)
    first = jax.random.randint(first_key, (size,), 0, count)
    return jnp.stack([first, other_than(second_key, first, count)])


def disjoint_pair_sampler(
    pairs: Int[np.ndarray, "pairs 2"],
) -> Callable[[PRNGKeyArray, Int[Array, " n"]], Int[Array, " n"]]:
    """Returns a function that draws, for each row of `pairs`, a row that differs in both parts.

    Where there is no such row, it draws any other.
    """
    excluded = [np.flatnonzero((pairs == pair).any(axis=1)) for pair in pairs]
    excluded = [
        rows if len(rows) < len(pairs) else np.array([row]) for row, rows in enumerate(excluded)
    ]
    choices = np.array([len(pairs) - len(rows) for rows in excluded])
    # This counts the allowed rows before each excluded one. The r-th allowed row is then r plus
    # the number of these counts that are at most r.
    allowed_before = np.full((len(pairs), max(map(len, excluded))), len(pairs))
    for row, rows in enumerate(excluded):
        allowed_before[row, : len(rows)] = rows - np.arange(len(rows))

    def draw(key: PRNGKeyArray, index: Int[Array, " n"]) -> Int[Array, " n"]:
        rank = jax.random.randint(key, index.shape, 0, jnp.asarray(choices)[index])
        return rank + jnp.sum(jnp.asarray(allowed_before)[index] <= rank[:, None], axis=1)

    return draw


def other_attribute_sampler(
    pairs: Int[np.ndarray, "pairs 2"], num_attributes: int
) -> Callable[[PRNGKeyArray, Int[Array, " n"]], Int[Array, " n"]]:
    """Returns a function that draws, for each row of `pairs`, another attribute of its object.

    Where the object has no other, it draws any other attribute.
    """
    listed = np.zeros((pairs[:, 1].max() + 1, num_attributes), bool)
    listed[pairs[:, 1], pairs[:, 0]] = True
    is_other = np.arange(num_attributes)[None] != pairs[:, :1]
    allowed = listed[pairs[:, 1]] & is_other
    allowed = np.where(allowed.any(axis=1, keepdims=True), allowed, is_other)
    running = allowed.cumsum(axis=1, dtype=np.int32)

    def draw(key: PRNGKeyArray, index: Int[Array, " n"]) -> Int[Array, " n"]:
        totals = jnp.asarray(running)[index]
        rank = jax.random.randint(key, index.shape, 0, totals[:, -1])
        return jnp.sum(totals <= rank[:, None], axis=1)

    return draw
