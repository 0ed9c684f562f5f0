"""From which probability on an answer is accepted, for a wanted precision."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from hidc_tce_jax.evaluation.deployed import precision_curve
from hidc_tce_jax.scoring.familiarity import FAMILIAR_SHARE

# The held-out precision must be above the wanted one with 90% confidence.
_DEVIATIONS = 1.2816


class Threshold(NamedTuple):
    probability: float  # Infinite if the held-out images do not support the precision.
    coverage: float  # The share of images that it is expected to accept.
    most: float  # The highest precision that they support.


def find_threshold(
    probabilities: Float[np.ndarray, " images"],
    right: Bool[np.ndarray, " images"],
    weights: Float[np.ndarray, " images"],
    precision: float,
) -> Threshold:
    curve = precision_curve(probabilities, right, weights)
    share, slack = curve.precision.clip(max=1), _DEVIATIONS**2 / curve.images
    # The lower end of Wilson's interval.
    lower = (share + slack / 2 - np.sqrt(slack * (share * (1 - share) + slack / 4))) / (1 + slack)
    if not len(enough := np.flatnonzero(lower >= precision)):
        return Threshold(np.inf, 0.0, float(lower.max()))
    coverage = FAMILIAR_SHARE * float(curve.coverage[enough[-1]])
    return Threshold(float(curve.thresholds[enough[-1]]), coverage, float(lower.max()))
