"""The figures of one answer an image, as `predict` gives it. docs/evaluation.md defines them."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from hidc_tce_jax.evaluation.curves import harmonic_mean
from hidc_tce_jax.evaluation.protocols import Metric, Protocol, share_of

_BINS = 15


class Reliability(NamedTuple):
    """For each bin of probability that has answers."""

    probability: Float[np.ndarray, " bins"]
    accuracy: Float[np.ndarray, " bins"]
    images: Int[np.ndarray, " bins"]

    @property
    def error(self) -> float:
        """The expected calibration error."""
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


def deployed_protocol(
    probabilities: Float[np.ndarray, " images"],
    right: Bool[np.ndarray, "images 3"],
    is_seen: Bool[np.ndarray, " images"],
    candidates: str,
    chance: float,
) -> Protocol:
    """`right` is of the pair, its attribute and its object."""
    seen, unseen = share_of(right[is_seen, 0]), share_of(right[~is_seen, 0])
    return {
        "accuracy": Metric(share_of(right[:, 0]), candidates, chance),
        "attr_acc": Metric(share_of(right[:, 1]), candidates),
        "obj_acc": Metric(share_of(right[:, 2]), candidates),
        "seen": Metric(seen, candidates, chance),
        "unseen": Metric(unseen, candidates, chance),
        "hm": Metric(float(harmonic_mean(seen, unseen)), candidates, chance),
        "ece": Metric(reliability(probabilities, right[:, 0]).error, candidates),
    }


def accepted_protocol(
    accepted: Bool[np.ndarray, "images 3"],
    right: Bool[np.ndarray, "images 3"],
    is_seen: Bool[np.ndarray, " images"],
    expected_coverage: float,
    candidates: str,
) -> Protocol:
    everyone = np.ones_like(is_seen)
    groups = {"": (0, everyone), "seen_": (0, is_seen), "unseen_": (0, ~is_seen)}
    groups |= {"attr_": (1, everyone), "obj_": (2, everyone)}
    figures = {"expected_coverage": expected_coverage}
    for name, (target, images) in groups.items():
        figures[f"{name}coverage"] = share_of(accepted[images, target])
        figures[f"{name}precision"] = share_of(right[images & accepted[:, target], target])
    return {name: Metric(value, candidates) for name, value in figures.items()}
