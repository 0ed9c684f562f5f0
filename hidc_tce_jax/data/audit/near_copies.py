"""Finds images that look the same across splits, though their files differ."""

import itertools
from collections.abc import Mapping

import numpy as np
from jaxtyping import Float

# Of the features, each scaled to unit variance. docs/labels.md says how it was chosen.
_LEAST_COSINE = 0.95
_SCORES_AT_ONCE = 2**24


def find_near_copies(
    features: Mapping[str, Float[np.ndarray, "_ size"]],
) -> list[tuple[float, tuple[str, int], tuple[str, int]]]:
    """The cosine, and two images by their split and row; the likest first. Each image comes with
    its nearest one in each earlier split."""
    mean, spread = features["train"].mean(axis=0), features["train"].std(axis=0)
    units = {}
    for name, values in features.items():
        scaled = (values - mean) / np.maximum(spread, 0.01 * spread.mean() or 1)
        units[name] = scaled / np.maximum(np.linalg.norm(scaled, axis=1, keepdims=True), 1e-12)
    found = []
    for earlier, later in itertools.combinations(units, 2):
        step = max(1, _SCORES_AT_ONCE // len(units[earlier]))
        for start in range(0, len(units[later]), step):
            cosines = units[later][start : start + step] @ units[earlier].T
            nearest, best = cosines.argmax(axis=1), cosines.max(axis=1)
            found += [
                (min(float(best[row]), 1.0), (later, start + row), (earlier, int(nearest[row])))
                for row in np.flatnonzero(best >= _LEAST_COSINE).tolist()
            ]
    return sorted(found, key=lambda copy: -copy[0])
