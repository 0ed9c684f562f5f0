"""How probabilities relate to accuracy: the reliability diagram and the precision curve."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

_BINS = 15


class Reliability(NamedTuple):
    """The mean probability and the accuracy in each bin of probability that has answers."""

    probability: Float[np.ndarray, " bins"]
    accuracy: Float[np.ndarray, " bins"]
    images: Int[np.ndarray, " bins"]

    @property
    def error(self) -> float:
        """Returns the expected calibration error."""
        return float(np.average(np.abs(self.probability - self.accuracy), weights=self.images))


def reliability(
    probabilities: Float[np.ndarray, " images"], right: Bool[np.ndarray, " images"]
) -> Reliability:
    bins = np.minimum(probabilities * _BINS, _BINS - 1).astype(int)
    _, bins, images = np.unique(bins, return_inverse=True, return_counts=True)
    mean, accuracy = (np.bincount(bins, x) / images for x in (probabilities, right))
    return Reliability(mean, accuracy, images)


class PrecisionCurve(NamedTuple):
    """What accepting from each threshold upwards gives, by falling threshold."""

    thresholds: Float[np.ndarray, " points"]
    coverage: Float[np.ndarray, " points"]
    precision: Float[np.ndarray, " points"]


def precision_curve(
    probabilities: Float[np.ndarray, " images"],
    right: Bool[np.ndarray, " images"],
    weights: Float[np.ndarray, " images"],
) -> PrecisionCurve:
    negated, steps = np.unique(-probabilities, return_inverse=True)
    accepted, hits = (np.bincount(steps, x).cumsum() for x in (weights, weights * right))
    return PrecisionCurve(-negated, accepted / accepted[-1], hits / accepted)
