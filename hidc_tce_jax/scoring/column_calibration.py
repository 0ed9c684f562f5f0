"""What held-out images say of a model of many columns. docs/columns.md describes each part."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from hidc_tce_jax.data.labels import BLANK
from hidc_tce_jax.scoring.sides import softmax

# The three numbers of `Odds` have a normal prior, so that a few images do not give certainty.
_PRIOR_IMAGES = 1.0


class Odds(NamedTuple):
    """From a beam's log-probabilities to calibrated ones. All other combinations count as one."""

    sharpness: float = 1.0
    unseen: float = 0.0
    others: float = 0.0

    def probabilities(
        self, scores: Float[np.ndarray, "images width"], is_unseen: Bool[np.ndarray, "images width"]
    ) -> Float[np.ndarray, "images width"]:
        return softmax(_factors(scores, is_unseen) @ np.array(self))[0][:, :-1]


class ColumnCalibration(NamedTuple):
    temperatures: Float[np.ndarray, " columns"]
    labels: Int[np.ndarray, "images columns"]
    is_unseen: Bool[np.ndarray, " images"]
    # An axis of 2 is a column's likeliest value, then its likeliest cell.
    probabilities: Float[np.ndarray, "2 images columns"]
    right: Bool[np.ndarray, "2 images columns"]
    beam_scores: Float[np.ndarray, "images width"]
    beam_is_unseen: Bool[np.ndarray, "images width"]
    beam_is_true: Bool[np.ndarray, "images width"]

    @property
    def is_whole(self) -> Bool[np.ndarray, " images"]:
        return (self.labels != BLANK).all(axis=1)

    def fit_odds(self, weights: Float[np.ndarray, " whole"]) -> Odds:
        """By maximum likelihood, on the images without a blank cell."""
        from scipy.optimize import minimize  # Slow to import, and a model of pairs does without.

        rows, start = self.is_whole, np.array(Odds())
        factors = _factors(self.beam_scores[rows], self.beam_is_unseen[rows])
        is_true = self.beam_is_true[rows]
        true = factors[np.column_stack([is_true, ~is_true.any(axis=1)])]
        weights = weights * len(weights)

        def loss(odds: Float[np.ndarray, "3"]) -> tuple[float, Float[np.ndarray, "3"]]:
            shares, totals = softmax(factors @ odds)
            expected = np.einsum("iw,iwf->if", shares, factors)
            value = (
                weights @ (totals - true @ odds) + _PRIOR_IMAGES * ((odds - start) ** 2).sum() / 2
            )
            return float(value), weights @ (expected - true) + _PRIOR_IMAGES * (odds - start)

        bounds = [(0.05, None), (None, None), (None, None)]
        return Odds(*minimize(loss, start, jac=True, bounds=bounds).x.tolist())


def _factors(
    scores: Float[np.ndarray, "images width"], is_unseen: Bool[np.ndarray, "images width"]
) -> Float[np.ndarray, "images places 3"]:
    """What each of `Odds` multiplies, for the beam's combinations and then for all others."""
    factors = np.zeros((len(scores), scores.shape[1] + 1, 3))
    factors[:, :-1, 0], factors[:, :-1, 1], factors[:, -1, 2] = scores, is_unseen, 1
    factors[:, -1, 0] = np.log(np.maximum(1 - np.exp(scores).sum(axis=1), 1e-6))
    return factors
