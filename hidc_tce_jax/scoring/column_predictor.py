"""A calibrated model of many columns: what answers, in use and in evaluation."""

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Float, Int

from feature_extraction.common.errors import InputError
from hidc_tce_jax.data.labels import BLANK, Column
from hidc_tce_jax.evaluation.columns import Best, Combinations
from hidc_tce_jax.scoring import column_scores
from hidc_tce_jax.scoring.accepting import Threshold, find_threshold, shares_to_cover
from hidc_tce_jax.scoring.calibration import Calibration, image_weights
from hidc_tce_jax.scoring.column_calibration import ColumnCalibration, Odds
from hidc_tce_jax.scoring.fitted import Fitted
from hidc_tce_jax.scoring.predictor import check_share

_NOTHING = Threshold(np.inf, 0.0, 0.0)


@dataclasses.dataclass(frozen=True)
class ColumnPredictor:
    fitted: Fitted
    calibration: Calibration
    given_share: float | None = None

    def __post_init__(self) -> None:
        check_share("unseen_share", self.given_share)
        if self.given_share is not None:
            self._held_out("unseen_share")

    @property
    def columns(self) -> tuple[Column, ...]:
        return self.fitted.spec.vocabulary.columns

    @property
    def unseen_share(self) -> float:
        return self.given_share or self.fitted.spec.unseen_share or 0.5

    @property
    def temperatures(self) -> list[float]:
        held = self.calibration.columns()
        return held.temperatures.tolist() if held else [1.0] * len(self.columns)

    @functools.cached_property
    def odds(self) -> Odds:
        held = self.calibration.columns()
        if not held or not held.is_whole.any():
            return Odds()
        return held.fit_odds(_weights(held, held.is_whole, self.unseen_share))

    def cell_probabilities(
        self, features: Float[np.ndarray, "n size"]
    ) -> Iterator[list[Float[np.ndarray, "_ _"]]]:
        return column_scores.cell_probabilities(self.fitted, features, self.temperatures)

    def best(
        self,
        features: Float[np.ndarray, "n size"],
        given: Int[np.ndarray, "n columns"] | None = None,
    ) -> Best:
        return column_scores.best_answers(self.fitted, features, self.temperatures, given)

    def combinations(self, features: Float[np.ndarray, "n size"]) -> Combinations:
        beams = column_scores.find_beams(self.fitted, features)
        probabilities = self.odds.probabilities(beams.log_probabilities, beams.is_unseen)
        best = np.arange(len(features)), probabilities.argmax(axis=1)
        return Combinations(beams.cells[best], probabilities[best], beams.is_unseen[best])

    def thresholds(self, precision: float, of_cells: bool = False) -> list[Threshold]:
        """For the combination, and then for each column's likeliest value or whole cell."""
        check_share("precision", precision)
        held, shares = self._held_out("precision"), shares_to_cover(self.unseen_share)
        beams = self.odds.probabilities(held.beam_scores, held.beam_is_unseen)
        best = np.arange(len(beams)), beams.argmax(axis=1)
        targets = zip(
            [beams[best], *held.probabilities[int(of_cells)].T],
            [held.beam_is_true[best], *held.right[int(of_cells)].T],
            [held.is_whole, *(held.labels != BLANK).T],
            strict=True,
        )
        return [
            find_threshold(
                chances[rows], right[rows], [_weights(held, rows, s) for s in shares], precision
            )
            if rows.any()
            else _NOTHING
            for chances, right, rows in targets
        ]

    def _held_out(self, option: str) -> ColumnCalibration:
        if not (held := self.calibration.columns()):
            raise InputError(
                f"{option} needs held-out images, and this model's run had no validation set. "
                "Train with config.data.holdout=0.2."
            )
        return held


def _weights(
    held: ColumnCalibration, rows: Bool[np.ndarray, " images"], unseen_share: float
) -> Float[np.ndarray, " chosen"]:
    return image_weights(held.labels[rows], ~held.is_unseen[rows], unseen_share)
