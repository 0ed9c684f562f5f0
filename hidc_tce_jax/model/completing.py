"""Answers an image's blank cells, given the cells that it has."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, Int

from hidc_tce_jax.data.labels import BLANK, Column
from hidc_tce_jax.data.names import fold
from hidc_tce_jax.model.answering import explain_thresholds
from hidc_tce_jax.model.opening import Learnt
from hidc_tce_jax.scoring.predictor import Predictor
from hidc_tce_jax.scoring.sides import softmax


def known_cells(column: Column, cells: Sequence[Sequence[str]]) -> list[int]:
    """A cell that the model does not know tells it nothing, as if it were blank."""
    numbers = {frozenset(map(fold, column.words(n))): n for n in range(len(column.cells))}
    return [numbers.get(frozenset(map(fold, values)), BLANK) for values in cells]


class Completer:
    def __init__(self, learnt: Learnt, unseen_share: float | None, precision: float | None) -> None:
        self._learnt, self._lowest = learnt, None
        self._columns = learnt.fitted.spec.vocabulary.as_columns
        if learnt.fitted.spec.vocabulary.columns:
            many = learnt.column_predictor("listed", None, unseen_share)
            self._answer = lambda features, given: many.best(features, given)[2:]
            thresholds = None if precision is None else many.thresholds(precision, of_cells=True)
        else:
            pairs = learnt.predictor("all", None, unseen_share)
            self._answer = lambda features, given: _complete_pairs(pairs, features, given)
            thresholds = None if precision is None else pairs.thresholds(precision)
        if thresholds and precision:
            explain_thresholds([column.name for column in self._columns], thresholds[1:], precision)
            self._lowest = np.array([threshold.probability for threshold in thresholds[1:]])

    def __call__(
        self, features: Float[np.ndarray, "n size"], given: Int[np.ndarray, "n columns"]
    ) -> tuple[
        Int[np.ndarray, "n columns"], Float[np.ndarray, "n columns"], Bool[np.ndarray, "n columns"]
    ]:
        """Each column's likeliest cell, its probability, and whether it is accepted."""
        cells, probabilities = self._answer(features, given)
        if self._lowest is None:
            return cells, probabilities, probabilities > 0
        is_familiar = self._learnt.calibration.is_familiar(features)
        return cells, probabilities, (probabilities >= self._lowest) & is_familiar[:, None]


def _complete_pairs(
    predictor: Predictor, features: Float[np.ndarray, "n size"], given: Int[np.ndarray, "n 2"]
) -> tuple[Int[np.ndarray, "n 2"], Float[np.ndarray, "n 2"]]:
    cells, probabilities = np.zeros(given.shape, int), np.zeros(given.shape)
    rows = (row for chunk in predictor.score_chunks(features) for row in chunk)
    for number, (scores, known) in enumerate(zip(rows, given, strict=True)):
        fits = ((predictor.pairs == known) | (known == BLANK)).all(axis=1)
        logits = (scores + predictor.bias * predictor.is_unseen) / predictor.calibration.temperature
        (shares,), _ = softmax(logits[None, fits])
        for side, values in enumerate(predictor.pairs[fits].T):
            sums = np.bincount(values, shares)
            cells[number, side], probabilities[number, side] = sums.argmax(), min(sums.max(), 1)
    return cells, probabilities
