"""Scores the validation set as training goes, and keeps each seed's best weights."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from feature_extraction.common.errors import InputError, suggest
from hidc_tce_jax.data.dataset import Dataset
from hidc_tce_jax.data.labels import Column, LabelIds, rows_of
from hidc_tce_jax.evaluation.candidates import Candidates
from hidc_tce_jax.evaluation.columns import COLUMN_ACCURACY, column_accuracy
from hidc_tce_jax.evaluation.curves import best_bias
from hidc_tce_jax.evaluation.protocols import closed_world_protocols, open_world_protocols
from hidc_tce_jax.evaluation.results import percent
from hidc_tce_jax.evaluation.selection import selection_figure
from hidc_tce_jax.evaluation.summary import Summary, summarise
from hidc_tce_jax.runs.checkpoints import Checkpoint
from hidc_tce_jax.scoring.column_scores import cell_probabilities
from hidc_tce_jax.scoring.scorer import Scorer, Weights, of_seed
from hidc_tce_jax.scoring.spec import ModelSpec
from hidc_tce_jax.scoring.trained_model import BestEpoch, TrainedModel

Scores = dict[str, float | None]

_LOG = logging.getLogger(__name__)


class Validator:
    """It is given the validation set alone. Without one, the latest weights are the best, up to
    each seed's `last_epochs`."""

    def __init__(
        self, model: Scorer, run: ModelSpec, dataset: Dataset, room: int, last_epochs: Sequence[int]
    ) -> None:
        """`room` is how many bytes of features the device may hold. This takes up to a quarter."""
        self.placed_bytes, self._last_epochs = 0, last_epochs
        self._model, self.select_by = model, run.settings.train.select_by
        self._split = dataset.labels.splits.get("val")
        if self._split is None:
            return
        self.select_by = selection_figure(
            self.select_by, run.vocabulary, run.pairs["train"], self._split.labels
        )
        self._spec = run
        self._features: Any = dataset.features["val"]
        if not run.vocabulary.is_pairs:
            self._check_figure([COLUMN_ACCURACY])
            return
        if self.select_by != run.settings.train.select_by:
            _LOG.info("This validation set has no AUC, so %s picks the epoch.", self.select_by)
        if self._features.nbytes <= room // 4:
            self._features = jnp.asarray(run.scaled(self._features))
            self.placed_bytes = self._features.nbytes
        self._open_world = self.select_by.startswith("open_world.")
        self._candidates = Candidates.for_split(
            run.vocabulary, run.pairs, "val", open_world=self._open_world
        )
        # Which figures exist depends on the labels alone, so any scores will show it.
        columns = rows_of(self._split.labels, self._candidates.pairs)
        one_of_each = np.array([columns.min(), columns.max()])
        blank = np.zeros((2, len(self._candidates.pairs)), np.float32)
        scores = self._scores(summarise([blank], one_of_each, self._candidates, 1))
        self._check_figure([name for name, value in scores.items() if value is not None])

    def _check_figure(self, usable: list[str]) -> None:
        if self.select_by not in usable:
            raise InputError(
                f"config.train.select_by is {self.select_by}, which this validation set cannot "
                f"give. {suggest(self.select_by, usable)}"
            )

    def advance(
        self,
        before: Checkpoint,
        epoch: int,
        latest: Weights,
        tuned: Any = None,
        features: Callable[[Any], np.ndarray] | None = None,
    ) -> tuple[Checkpoint, list[Scores]]:
        """With each seed's best weights and choice, now that `latest` is known; and its scores.

        `features` gives the validation set's, for one seed of the backbone's `tuned` arrays.
        """
        latest, tuned = jax.device_put((latest, tuned))
        choices, scores = [], []
        for seed_index, choice in enumerate(before.choices):
            figures: Scores = {}
            if self._split is None:
                if not self._last_epochs or epoch <= self._last_epochs[seed_index]:
                    choice = dataclasses.replace(choice, epoch=epoch)
            else:
                own = features(of_seed(tuned, seed_index)) if features else self._features
                figures, bias = self._measure(of_seed(latest, seed_index), own, self._split.labels)
                score = figures[self.select_by] or 0.0
                # The columns' first values may all be right long before their sets are.
                is_later_tie = score == choice.score and self.select_by == COLUMN_ACCURACY
                is_best = choice.score is None or score > choice.score or is_later_tie
                if is_best or self._spec.settings.train.keep == "last":
                    choice = BestEpoch(choice.seed, epoch, score, bias)
            choices.append(choice)
            scores.append(figures)
        improved = np.array([choice.epoch == epoch for choice in choices])
        best, best_tuned = _select(improved, (latest, tuned), (before.best, before.best_tuned))
        return Checkpoint(epoch, before.latest, best, choices, best_tuned), scores

    def _measure(
        self, weights: Weights, features: Any, labels: LabelIds
    ) -> tuple[Scores, float | None]:
        """With the best bias."""
        if not self._spec.vocabulary.is_pairs:
            columns = self._spec.vocabulary.columns
            fitted = TrainedModel(self._spec, self._model, weights, BestEpoch(0))
            values = np.hstack(
                [
                    [table.argmax(axis=1) for table in map(Column.by_value, columns, tables)]
                    for tables in cell_probabilities(fitted, features)
                ]
            )
            right = np.column_stack(list(map(Column.has_value, columns, labels.T, values)))
            return {COLUMN_ACCURACY: percent(column_accuracy(right, labels))}, None
        # Those on the device are scaled already.
        scale = [self._spec.scaled] if isinstance(features, np.ndarray) else []
        summary = self._model.summarise(weights, features, labels, self._candidates, 1, *scale)
        return self._scores(summary), best_bias(summary, "closed_world")

    def _scores(self, summary: Summary) -> Scores:
        protocols = closed_world_protocols(summary, None)
        if self._open_world:
            protocols |= open_world_protocols(summary, None)
        return {
            f"{protocol}.{name}": percent(figure.value)
            for protocol, figures in protocols.items()
            if not protocol.endswith("validation_bias")
            for name, figure in figures.items()
        }


@jax.jit
def _select(improved: Any, new: Any, old: Any) -> Any:
    return jax.tree.map(lambda a, b: jax.vmap(jnp.where)(improved, a, b), new, old)
