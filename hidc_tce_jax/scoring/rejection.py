"""Finds the probability from which answers are accepted, so that a wanted precision holds.

This is Learn then Test (Angelopoulos et al., 2021): falling thresholds are tested in a fixed
sequence, which stops at the first that fails. The images are not independent, so each test is Korn
and Graubard's (1998) for a proportion among clusters. docs/predicting.md states the promise.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from hidc_tce_jax.scoring.outliers import FAMILIAR_FRACTION

RISK = 0.1  # The chance that the held-out images were too kind, and the promise fails.
MOST_NEW = 0.5  # Up to this fraction of a batch's images may show new combinations.
_STEPS = 200
# A sequence starts at each of these fractions of the images. A weak model passes only early ones,
# and a small table only late ones. They share the risk.
_STARTS = (0.1, 0.4)


class Threshold(NamedTuple):
    probability: float = np.inf  # Infinite if the held-out images do not support the precision.
    coverage: float = 0.0  # The fraction that it accepted of the images with seen combinations.
    new_coverage: float = 0.0  # The same fraction of those with new combinations.
    highest_precision: float = 0.0  # The most that the held-out images support.
    groups: int = 0  # How many groups the held-out images have.
    new_combinations: int | None = 0  # None if the model has seen every combination.

    def expected_coverage(self, is_new: Bool[np.ndarray, " images"]) -> float:
        """Returns the fraction of these images that it is expected to accept."""
        fraction = is_new.mean() if len(is_new) and self.new_combinations else 0
        return float((1 - fraction) * self.coverage + fraction * self.new_coverage)


def is_accepted(
    probabilities: Float[Any, "n targets"],
    thresholds: Sequence[Threshold],
    is_familiar: Bool[Any, " n"],
) -> Bool[Any, "n targets"]:
    """Says which answers need no review. It takes JAX's arrays too, for an export."""
    lowest = np.array([[threshold.probability for threshold in thresholds]])
    return (probabilities >= lowest) & (probabilities > 0) & is_familiar[:, None]


class _Stratum(NamedTuple):
    """Sums for each threshold and cluster, as fractions of the stratum's images."""

    sizes: Float[np.ndarray, " clusters"]
    accepted: Float[np.ndarray, "steps clusters"]
    right: Float[np.ndarray, "steps clusters"]
    # The sum of the squares of the accepted fractions, by group.
    squares: Float[np.ndarray, " steps"]


def find_threshold(
    probabilities: Float[np.ndarray, "images cases"],
    right: Bool[np.ndarray, "images cases"],
    new_combinations: Int[np.ndarray, " images"],
    groups: Int[np.ndarray, " images"],
    precision: float,
    can_be_new: bool = True,
) -> Threshold:
    """Returns the lowest threshold that passes in every case, with no new combination and with
    `MOST_NEW`. The precision of any fraction between them lies between those two.

    `new_combinations` numbers each image's, and is -1 for a seen one.
    """
    is_new = (new_combinations >= 0) & can_be_new
    counts = (
        len(np.unique(groups)),
        len(np.unique(new_combinations[is_new])) if can_be_new else None,
    )
    if not len(groups) or counts[1] in (0, 1):
        return Threshold(groups=counts[0], new_combinations=counts[1])
    thresholds = np.quantile(probabilities, 1 - np.arange(1, _STEPS + 1) / _STEPS, method="lower")
    lower = np.ones(_STEPS)
    for answered, hits in zip(probabilities.T, right.T, strict=True):
        first_steps = np.searchsorted(-thresholds, -answered)
        strata = [
            _stratum(first_steps[rows], hits[rows], clusters[rows], groups[rows])
            for rows, clusters in ((~is_new, groups), (is_new, new_combinations))
            if rows.any()
        ]
        lower = np.minimum(lower, _lower_bound(strata[:1], [1.0]))
        if len(strata) > 1:
            strata[1] = _with_a_failure(strata[1])
            lower = np.minimum(lower, _lower_bound(strata, [1 - MOST_NEW, MOST_NEW]))

    starts = [round(fraction * _STEPS) - 1 for fraction in _STARTS]
    passed = [
        start + int(np.minimum.accumulate(lower[start:] >= precision).sum()) - 1
        for start in starts
        if lower[start] >= precision
    ]
    lowest = float(thresholds[max(passed)]) if passed else np.inf
    is_sure = probabilities[:, 0] >= lowest
    seen, new = (
        FAMILIAR_FRACTION * float(is_sure[k].sum() / max(k.sum(), 1)) for k in (~is_new, is_new)
    )
    return Threshold(lowest, seen, new, float(lower[starts].max()), *counts)


def _stratum(
    first_steps: Int[np.ndarray, " images"],
    right: Bool[np.ndarray, " images"],
    clusters: Int[np.ndarray, " images"],
    groups: Int[np.ndarray, " images"],
) -> _Stratum:
    def sums(units: Int[np.ndarray, " images"], values: Bool[np.ndarray, " images"]) -> np.ndarray:
        names, numbers = np.unique(units, return_inverse=True)
        table = np.bincount(first_steps * len(names) + numbers, values, _STEPS * len(names))
        return table.reshape(_STEPS, -1).cumsum(axis=0) / len(units)

    every = np.ones_like(right)
    accepted = sums(clusters, every)
    squares = (sums(groups, every) ** 2).sum(axis=1)
    return _Stratum(accepted[-1], accepted, sums(clusters, right), squares)


def _with_a_failure(stratum: _Stratum) -> _Stratum:
    """Adds a cluster of the mean size that is right only half as often.

    A model fails on some new combinations wholly, and a few of them may all have missed that.
    """
    size = stratum.sizes.mean()
    accepted, right = (
        size * x.sum(axis=1, keepdims=True) for x in (stratum.accepted, stratum.right)
    )
    return stratum._replace(
        sizes=np.append(stratum.sizes, size) / (1 + size),
        accepted=np.hstack([stratum.accepted, accepted]) / (1 + size),
        right=np.hstack([stratum.right, right / 2]) / (1 + size),
    )


def _lower_bound(strata: list[_Stratum], weights: list[float]) -> Float[np.ndarray, " steps"]:
    """Returns Clopper and Pearson's bound, for as many independent images as would be as exact."""
    from scipy.special import betaincinv, ndtri, stdtrit  # Slow to import, and seldom needed.

    # The last stratum has the fewest clusters. Unequal ones count as fewer (Kish).
    degrees = 1 / (strata[-1].sizes ** 2).sum() - 1
    if degrees < 0.5:
        return np.zeros(_STEPS)
    mixed = list(zip(weights, strata, strict=True))
    accepted = np.maximum(sum(weight * s.accepted.sum(axis=1) for weight, s in mixed), 1e-12)
    precision = (sum(weight * s.right.sum(axis=1) for weight, s in mixed) / accepted).clip(max=1)
    variance = np.zeros(_STEPS)
    for weight, stratum in mixed:
        residuals = stratum.right - precision[:, None] * stratum.accepted
        residuals -= residuals.sum(axis=1, keepdims=True) * stratum.sizes
        # A large cluster pulls the mean towards itself, and so hides a part of its residual.
        variance += weight**2 * (residuals**2 / np.maximum(1 - stratum.sizes, 1e-9)).sum(axis=1)
    by_variance = precision * (1 - precision) / np.maximum(variance, 1e-300)
    # Without a mistake there is no variance, but a group still counts only once.
    by_groups = 1 / np.maximum(sum(weight**2 * s.squares for weight, s in mixed), 1e-12)
    size = accepted**2 * np.where(variance > 1e-20, np.minimum(by_variance, by_groups), by_groups)
    risk = RISK / len(_STARTS)
    size *= (ndtri(risk) / stdtrit(degrees, risk)) ** 2
    return betaincinv(np.maximum(size * precision, 1e-9), size * (1 - precision) + 1, risk)
