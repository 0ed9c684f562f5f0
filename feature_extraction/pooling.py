"""Turns a backbone's maps into the named arrays of a feature store."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from feature_extraction.backbones.outputs import Outputs

_COVARIANCE_CHANNELS = 64


def _grid(maps: Float[Array, "batch h w c"]) -> Float[Array, "batch size"]:
    """The mean of each quadrant. An odd side's middle belongs to both halves."""
    rows, columns = ((slice(-(-n // 2)), slice(n // 2, None)) for n in maps.shape[1:3])
    return jnp.concatenate([maps[:, r, c].mean(axis=(1, 2)) for r in rows for c in columns], axis=1)


def _covariance(maps: Float[Array, "batch h w c"]) -> Float[Array, "batch size"]:
    """Which channels fire together, which describes a texture (bilinear pooling): the signed
    square roots of the upper triangle. To keep that small, every 64th channel is added up."""
    channels = maps.shape[-1]
    size = min(channels, _COVARIANCE_CHANNELS)
    cells = jnp.pad(maps, [(0, 0)] * 3 + [(0, -channels % size)])
    cells = cells.reshape(maps.shape[0], -1, cells.shape[-1] // size, size).sum(axis=2)
    cells -= cells.mean(axis=1, keepdims=True)
    rows, columns = np.triu_indices(size)
    values = (cells.mT @ cells)[:, rows, columns] / cells.shape[1]
    return jnp.sign(values) * jnp.sqrt(jnp.abs(values))


class Pooling(NamedTuple):
    apply: Callable[[Float[Array, "batch h w c"]], Float[Array, "batch size"]]
    stages: tuple[int, ...] = (1, 2, 3, 4)


POOLINGS = {
    "std": Pooling(lambda maps: maps.std(axis=(1, 2))),
    "grid": Pooling(_grid),
    "covariance": Pooling(_covariance, stages=(1, 2)),  # Deeper ones add size, and no accuracy.
}


def pool(outputs: Outputs, poolings: Sequence[str]) -> dict[str, Float[Array, "batch _"]]:
    """The network's own output, each stage's mean, and the stages under each of `poolings`."""
    arrays = {f"stage{n}": maps.mean(axis=(1, 2)) for n, maps in enumerate(outputs.stages, start=1)}
    arrays["features"] = arrays.pop("stage4") if outputs.summary is None else outputs.summary
    for name in poolings:
        apply, stages = POOLINGS[name]
        arrays |= {f"stage{n}_{name}": apply(outputs.stages[n - 1]) for n in stages}
    return arrays
