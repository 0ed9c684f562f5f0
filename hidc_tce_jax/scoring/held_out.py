"""What a model answered for held-out images, kept so that it can be replayed at any bias."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from hidc_tce_jax.arrays import softmax
from hidc_tce_jax.evaluation.answers import is_labelled
from hidc_tce_jax.scoring.posterior import Posterior


class SeenUnseenStats(NamedTuple):
    """The best seen and the best unseen answer for each image and target.

    An answer with a probability above a half is one of these two at any bias, so they are enough.
    The targets are those of `Answers`, then each column's cell, and then each column's cell given
    the image's other cells.
    """

    log_masses: Float[np.ndarray, "images targets answers=2 sides=2"]
    log_totals: Float[np.ndarray, "images targets sides=2"]
    right: Bool[np.ndarray, "images targets answers=2"]
    is_labelled: Bool[np.ndarray, "images targets"]

    def replay(
        self, log_odds: float
    ) -> tuple[Float[np.ndarray, "images targets"], Bool[np.ndarray, "images targets"]]:
        """Returns the answers' probabilities, and whether they are right, at this bias."""
        log_weights = np.array([0, log_odds])
        masses, totals = (softmax(x + log_weights)[1] for x in (self.log_masses, self.log_totals))
        probabilities = np.exp(masses.max(axis=2) - np.where(totals > -np.inf, totals, 0))
        right = np.take_along_axis(self.right, masses.argmax(axis=2)[..., None], axis=2)[..., 0]
        return probabilities.clip(max=1), right & (probabilities > 0)


class HeldOutAnswers(NamedTuple):
    judged: SeenUnseenStats
    # Which new combination each image shows, as a number; -1 if its model had seen it.
    new_combinations: Int[np.ndarray, " images"]
    groups: Int[np.ndarray, " images"]


def judge(posterior: Posterior, labels: Int[np.ndarray, "images columns"]) -> SeenUnseenStats:
    """Compares the best seen and the best unseen answers with the labels."""
    cells, log_masses = posterior.best_by_side()
    alone, given = posterior.cell_log_masses(), posterior.cell_log_masses(labels)
    totals = [softmax(table)[1] for table in alone]
    targets = [(log_masses, totals[0], (cells == labels[:, None]).all(axis=2))]
    for column, table, total, truth in zip(posterior.columns, alone, totals, labels.T, strict=True):
        by_value = column.by_value(softmax(table.reshape(2 * len(table), -1))[0])
        with np.errstate(divide="ignore"):
            values, masses = _best(np.log(by_value).reshape(len(table), 2, -1) + total[..., None])
        right = np.column_stack([column.has_value(truth, side) for side in values.T])
        targets.append((masses, total, right))
    for table, truth in zip(alone + given, [*labels.T] * 2, strict=True):
        best, masses = _best(table)
        targets.append((masses, softmax(table)[1], best == truth[:, None]))
    masses, total, right = (np.stack(field, axis=1) for field in zip(*targets, strict=True))
    # Only differences matter, and small numbers lose less in single precision.
    top = total.max(axis=2, keepdims=True)
    top[top == -np.inf] = 0
    whole, by_column = np.split(is_labelled(labels), [1], axis=1)
    return SeenUnseenStats(
        (masses - top[..., None]).astype(np.float32),
        (total - top).astype(np.float32),
        right,
        np.hstack([whole, by_column, by_column, by_column]),
    )


def _best(
    table: Float[np.ndarray, "images 2 choices"],
) -> tuple[Int[np.ndarray, "images 2"], Float[np.ndarray, "images 2 2"]]:
    """Returns each side's best choice, and that choice's log masses on both sides."""
    best = table.argmax(axis=2)
    return best, np.take_along_axis(table, best[:, None], axis=2).swapaxes(1, 2)
