"""From which probability on an answer is accepted, for a wanted precision."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from hidc_tce_jax.evaluation.deployed import PrecisionCurve, precision_curve
from hidc_tce_jax.scoring.familiarity import FAMILIAR_SHARE

# The held-out precision must be above the wanted one with 90% confidence.
_DEVIATIONS = 1.2816
# It must also hold at this many times the odds of an unseen pair: their share is only an estimate,
# and the next unseen pairs may be harder than the few held-out ones.
_SAFETY = 4


class Threshold(NamedTuple):
    probability: float  # Infinite if the held-out images do not support the precision.
    coverage: float  # The share of images that it is expected to accept.
    most: float  # The highest precision that they support.


def shares_to_cover(unseen_share: float) -> tuple[float, float]:
    return unseen_share, _SAFETY * unseen_share / (1 + (_SAFETY - 1) * unseen_share)


def find_threshold(
    probabilities: Float[np.ndarray, " images"],
    right: Bool[np.ndarray, " images"],
    weightings: Sequence[Float[np.ndarray, " images"]],
    precision: float,
) -> Threshold:
    """The precision must hold under each weighting of the images. The first is the expected one."""
    curves = [precision_curve(probabilities, right, weights) for weights in weightings]
    lower = np.min(list(map(_lower_bound, curves)), axis=0)
    if not len(enough := np.flatnonzero(lower >= precision)):
        return Threshold(np.inf, 0.0, float(lower.max()))
    coverage = FAMILIAR_SHARE * float(curves[0].coverage[enough[-1]])
    return Threshold(float(curves[0].thresholds[enough[-1]]), coverage, float(lower.max()))


def _lower_bound(curve: PrecisionCurve) -> Float[np.ndarray, " points"]:
    """Of Wilson's interval."""
    share, slack = curve.precision.clip(max=1), _DEVIATIONS**2 / curve.images
    return (share + slack / 2 - np.sqrt(slack * (share * (1 - share) + slack / 4))) / (1 + slack)
