"""Helpers on arrays. Most give the result of a plain expression with less work or memory."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

# A setting's value: a float, or a traced scalar inside a compiled program.
Number = float | Float[Array, ""]
# Small enough for a block's values to stay in a CPU's cache.
_FLOATS_PER_BLOCK = 2**21


def in_blocks(
    function: Callable[[Any], Array], rows: Any, floats_per_row: int, most: int = _FLOATS_PER_BLOCK
) -> Array:
    """Returns `function(rows)` in bounded memory, for a function that treats each row by itself.

    `rows` is an array or a tree of them, and `floats_per_row` the size of the widest layer.
    A block has up to `most` floats in that layer.
    """
    count, size = len(jax.tree.leaves(rows)[0]), max(1, most // floats_per_row)
    if count <= size:
        return function(rows)
    blocks = -(-count // size)
    positions = jnp.arange(blocks * -(-count // blocks)).reshape(blocks, -1) % count
    results = jax.lax.map(lambda block: function(jax.tree.map(lambda x: x[block], rows)), positions)
    return results.reshape(-1, *results.shape[2:])[:count]


def evenly(count: int, most: int) -> Int[np.ndarray, " rows"]:
    """Returns up to `most` of the `count` rows, at even steps."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def softmax(
    logits: Float[np.ndarray, "*rows classes"],
) -> tuple[Float[np.ndarray, "*rows classes"], Float[np.ndarray, "*rows"]]:
    """Returns the softmax and the log of its normaliser. A row that is all -inf gives zeros."""
    top = logits.max(axis=-1, keepdims=True, initial=-np.inf)
    values = np.exp(logits - np.where(top > -np.inf, top, 0))
    total = np.maximum(values.sum(axis=-1, keepdims=True), 1)
    values /= total
    return values, (top + np.log(total))[..., 0]


def below(arrays: Mapping[str, np.ndarray], prefix: str) -> dict[str, np.ndarray]:
    """Returns the arrays whose dotted names start with `prefix`, under the rest of their names."""
    return {
        k.removeprefix(f"{prefix}."): v for k, v in arrays.items() if k.startswith(f"{prefix}.")
    }


def embed_rows(
    embed: Callable[[Array], Array], table: Int[Array, "rows 2"], wanted: Int[Array, "*shape"]
) -> Float[Array, "*shape size"]:
    """Returns `embed(table[wanted])`. A table shorter than `wanted` is embedded only once."""
    if len(table) <= wanted.size:
        return embed(table)[wanted]
    return embed(table[wanted.ravel()]).reshape(*wanted.shape, -1)
