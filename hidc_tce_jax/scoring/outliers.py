"""Tells images like the training set's from something else entirely, by their features alone.

A softmax cannot: it sums to 1 for a dress too. This measures how far an image's features, at unit
length, lie from the few directions along which the training images vary most.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float

from hidc_tce_jax.arrays import evenly

FAMILIAR_FRACTION = 0.98  # The limit admits this fraction of the held-out images.
_DIRECTIONS = 8
_MOST_FITTED, _MOST_HELD_OUT = 512, 4096


class OutlierDetector(NamedTuple):
    """Its methods take JAX's arrays too, so that an export runs this code."""

    centre: Float[np.ndarray, " size"]
    directions: Float[np.ndarray, "directions size"]
    limit: Float[np.ndarray, ""]

    def distances(self, features: Float[np.ndarray | Array, "n size"]) -> Float[Any, " n"]:
        without_tokens = features[:, : len(self.centre)].astype(self.centre.dtype)
        offsets = _unit(without_tokens) - self.centre[None]
        rest = offsets - offsets @ self.directions.T @ self.directions
        return features.__array_namespace__().linalg.norm(rest, axis=1)

    def admits(self, features: Float[np.ndarray | Array, "n size"]) -> Bool[Any, " n"]:
        return self.distances(features) <= self.limit


def fit_outlier_detector(
    train: Float[np.ndarray, "n size"],
    held_out: Float[np.ndarray, "m size"],
    width: int | None = None,
) -> OutlierDetector:
    """Returns a detector that reads every column, or the `width` that come before patch tokens."""
    points = _unit(train[:: -(-len(train) // _MOST_FITTED), :width].astype(np.float32))
    centre = points.mean(axis=0)
    directions = np.linalg.svd(points - centre, full_matrices=False)[2]
    # With every direction, no distance would be left.
    kept = directions[: min(_DIRECTIONS, len(directions) // 2)]
    held_out = held_out[evenly(len(held_out), _MOST_HELD_OUT)]
    distances = OutlierDetector(centre, kept, np.array(np.inf)).distances(held_out)
    return OutlierDetector(centre, kept, np.array(np.quantile(distances, FAMILIAR_FRACTION)))


def _unit(features: Float[np.ndarray | Array, "n size"]) -> Float[Any, "n size"]:
    xp = features.__array_namespace__()
    lengths = xp.linalg.norm(features, axis=1, keepdims=True)
    return features / xp.where(lengths > 0, lengths, 1)
