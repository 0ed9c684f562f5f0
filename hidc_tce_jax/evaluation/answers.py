"""A model's one answer for each image, as `predict` gives it, and whether that is right."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from hidc_tce_jax.data.labels import BLANK, Column


class Answers(NamedTuple):
    """One answer for each target. The targets are the whole combination, and then each column."""

    cells: Int[np.ndarray, "images columns"]  # The best combination.
    scores: Float[np.ndarray, " images"]  # Its score, with the bias. Minus infinity is no answer.
    # Each column's likeliest value. A model of pairs answers with its best pair's values.
    values: Int[np.ndarray, "images columns"]
    likeliest_cells: Int[np.ndarray, "images columns"]  # Each column's best cell.
    probabilities: Float[np.ndarray, "images targets"]

    def right(
        self, columns: Sequence[Column], labels: Int[np.ndarray, "images columns"]
    ) -> Bool[np.ndarray, "images targets"]:
        """Says which answers are right. A combination must match every cell that is not blank."""
        whole = ((self.cells == labels) | (labels == BLANK)).all(axis=1)
        by_column = map(Column.has_value, columns, labels.T, self.values.T)
        return np.column_stack([whole, *by_column]) & (self.scores > -np.inf)[:, None]


def is_labelled(labels: Int[np.ndarray, "images columns"]) -> Bool[np.ndarray, "images targets"]:
    """Says which of the targets of `Answers` have a whole label."""
    return np.column_stack([(labels != BLANK).all(axis=1), labels != BLANK])
