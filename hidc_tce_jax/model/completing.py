"""Answers an image's blank cells, given the cells that it has."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, Int

from hidc_tce_jax.data.labels import BLANK, Column
from hidc_tce_jax.data.names import fold
from hidc_tce_jax.scoring.predictor import Predictor
from hidc_tce_jax.scoring.rejection import Threshold


def known_cells(column: Column, cells: Sequence[Sequence[str]]) -> list[int]:
    """A cell that the model does not know tells it nothing, as if it were blank."""
    numbers = {frozenset(map(fold, column.words(n))): n for n in range(len(column.cells))}
    return [numbers.get(frozenset(map(fold, values)), BLANK) for values in cells]


def complete(
    predictor: Predictor,
    features: Float[np.ndarray, "n size"],
    given: Int[np.ndarray, "n columns"],
    thresholds: list[Threshold] | None,
) -> tuple[
    Int[np.ndarray, "n columns"], Float[np.ndarray, "n columns"], Bool[np.ndarray, "n columns"]
]:
    """Returns each column's likeliest cell, its probability, and whether it is accepted."""
    cells, probabilities, start = np.zeros_like(given), np.zeros(given.shape), 0
    for posterior in predictor.posteriors(features):
        rows = slice(start, start := start + len(posterior))
        for index, table in enumerate(posterior.marginals(given[rows])):
            cells[rows, index], probabilities[rows, index] = table.argmax(axis=1), table.max(axis=1)
    if thresholds is None:
        return cells, probabilities, probabilities > 0
    return cells, probabilities, predictor.accepted(features, probabilities, thresholds)
