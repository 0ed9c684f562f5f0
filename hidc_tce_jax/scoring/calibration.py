"""What held-out images say of a model's scores. docs/predicting.md describes each part."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from hidc_tce_jax.scoring.column_calibration import ColumnCalibration
from hidc_tce_jax.scoring.familiarity import Familiarity
from hidc_tce_jax.scoring.sides import Sides
from hidc_tce_jax.scoring.text_mix import PairTexts, TextMix

WORLDS = ("listed", "all")


class World(NamedTuple):
    """The held-out images against one of the `WORLDS` of candidates."""

    even_bias: float  # For when half of all images show an unseen pair.
    sides: Sides
    labels: Int[np.ndarray, "images 2"]
    is_seen: Bool[np.ndarray, " images"]


@dataclasses.dataclass(frozen=True)
class Calibration:
    """A run works out each part when it is first asked for. A model may lack any."""

    temperature: float = 1.0
    world: Callable[[str], World | None] = lambda name: None
    # For a model from before the `unseen_share` of its spec: the best on validation.
    stored_bias: Callable[[str], float | None] = lambda name: None
    # How common the scores take each pair to be, up to a factor for each side.
    prior: Callable[[], Float[np.ndarray, "attributes objects"] | None] = lambda: None
    familiarity: Callable[[], Familiarity | None] = lambda: None
    # A model of many columns has only this and the familiarity.
    columns: Callable[[], ColumnCalibration | None] = lambda: None
    text_mix: Callable[[PairTexts], TextMix | None] = lambda texts: None

    def work_out(self) -> None:
        """After this the run's folder is not needed."""
        for name in WORLDS:
            self.world(name)
            self.stored_bias(name)
        self.prior()
        self.familiarity()
        self.columns()

    def is_familiar(self, features: Float[np.ndarray, "n size"]) -> Bool[np.ndarray, " n"]:
        familiarity = self.familiarity()
        assert familiarity  # Whatever has thresholds has this.
        return familiarity.admits(features)


def log_odds(share: float) -> float:
    return math.log(share / (1 - share))


def image_weights(
    labels: Int[np.ndarray, "images columns"],
    is_seen: Bool[np.ndarray, " images"],
    unseen_share: float,
) -> Float[np.ndarray, " images"]:
    """They sum to 1, and the unseen images' to the share, if there are images of both kinds.

    An unseen pair weighs the root of its count: the next unseen pairs will be others, so one large
    pair must not decide.
    """
    _, pairs, counts = np.unique(labels, axis=0, return_inverse=True, return_counts=True)
    weights = np.where(is_seen, 1, counts[pairs.ravel()] ** -0.5)
    for images, share in ((is_seen, 1 - unseen_share), (~is_seen, unseen_share)):
        weights[images] *= share / (weights[images].sum() or 1)
    return weights / weights.sum()
