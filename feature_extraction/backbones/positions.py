"""Fits a transformer's grid of position embeddings to another number of patches."""

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

# A position is a sink if it lies this many times further from the mean than the median one does.
# Both base SigLIPs have four above 1.65, and no other above 1.45.
_SINK_DISTANCE = 1.5


def interpolate_positions(
    grid: Float[np.ndarray, "trained trained width"], side: int
) -> Float[np.ndarray, "side side width"]:
    """Resizes the grid as Transformers does."""
    shape = side, side, grid.shape[2]
    return np.asarray(jax.image.resize(grid, shape, "cubic-pytorch", antialias=False))


def pick_positions(
    grid: Float[np.ndarray, "trained trained width"], side: int
) -> Float[np.ndarray, "side side width"]:
    """Returns whole rows and columns of the grid, with those of its sinks among them.

    SigLIP has no class token. It marks a few positions with outlying embeddings, and uses those
    patches as attention sinks. Interpolation blends the marks away, which harms every feature.
    """
    distances = np.linalg.norm(grid - grid.mean(axis=(0, 1)), axis=2)
    is_sink = distances > _SINK_DISTANCE * np.median(distances)
    return grid[np.ix_(_pick(is_sink.any(axis=1), side), _pick(is_sink.any(axis=0), side))]


def _pick(has_sink: Bool[np.ndarray, " trained"], count: int) -> Int[np.ndarray, " count"]:
    """Returns `count` rising indices: all, with some repeated, or the sinks' and the middle."""
    trained = len(has_sink)
    if count >= trained:
        return (2 * np.arange(count) + 1) * trained // (2 * count)
    # Neighbours then stay neighbours, which keeps the features closer than an even spread does.
    from_middle = np.abs(np.arange(trained) - (trained - 1) / 2)
    return np.sort(np.lexsort((from_middle, ~has_sink))[:count])
