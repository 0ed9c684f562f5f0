"""Scores the validation set as training goes, and keeps each seed's best weights."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from feature_extraction.common.errors import InputError, suggest
from feature_extraction.tuning import Arrays
from hidc_tce_jax.data.dataset import Dataset
from hidc_tce_jax.data.labels import Column, rows_of
from hidc_tce_jax.evaluation.candidates import Candidates
from hidc_tce_jax.evaluation.columns import COLUMN_ACCURACY, column_accuracy
from hidc_tce_jax.evaluation.curves import best_bias
from hidc_tce_jax.evaluation.protocols import closed_world_protocols, open_world_protocols
from hidc_tce_jax.evaluation.results import percent
from hidc_tce_jax.evaluation.selection import selection_metric
from hidc_tce_jax.evaluation.summary import Summary, summarise
from hidc_tce_jax.runs.checkpoints import Checkpoint
from hidc_tce_jax.runs.train_state import TrainState
from hidc_tce_jax.scoring.scorer import Scorer, Weights, of_seed
from hidc_tce_jax.scoring.spec import ModelSpec
from hidc_tce_jax.scoring.trained_model import BestEpoch, TrainedModel, cell_probabilities

Metrics = dict[str, float | None]

_LOG = logging.getLogger(__name__)


class Validator:
    """Chooses each seed's best epoch. It never sees the test set.

    Without a validation set the latest weights are the best, up to each seed's `last_epochs`.
    """

    def __init__(
        self,
        scorer: Scorer,
        spec: ModelSpec,
        dataset: Dataset,
        room: int,
        last_epochs: Sequence[int],
    ) -> None:
        """`room` is how many bytes of features the device may hold. This takes up to a quarter."""
        self._scorer, self._spec, self._last_epochs = scorer, spec, last_epochs
        self.select_by = wanted = spec.settings.train.select_by
        self.placed_bytes = 0
        if "val" not in spec.pairs:
            return
        self._labels = dataset.labels.splits["val"].labels
        self._features: Any = dataset.features["val"]
        self.select_by = selection_metric(
            wanted, spec.vocabulary, spec.pairs["train"], self._labels
        )
        usable = [COLUMN_ACCURACY]
        if spec.vocabulary.is_pairs:
            if self.select_by != wanted:
                _LOG.info("This validation set has no AUC, so %s picks the epoch.", self.select_by)
            if self._features.nbytes <= room // 4:
                self._features = jnp.asarray(spec.scaled(self._features))
                self.placed_bytes = self._features.nbytes
            self._open_world = self.select_by.startswith("open_world.")
            self._candidates = Candidates.for_split(
                spec.vocabulary, spec.pairs, "val", open_world=self._open_world
            )
            usable = self._usable_pair_metrics()
        if self.select_by not in usable:
            raise InputError(
                f"config.train.select_by is {self.select_by}, which this validation set cannot "
                f"give. {suggest(self.select_by, usable)}"
            )

    def keep_best(
        self,
        run: Checkpoint,
        latest: TrainState,
        tuned_features: Callable[[Arrays], np.ndarray] | None,
    ) -> tuple[Checkpoint, list[Metrics]]:
        """Scores `latest`, and returns the run with its new best weights, and each seed's metrics.

        While the backbone trains, `tuned_features` gives the validation set's for one seed of it.
        """
        latest = jax.device_put(latest)
        choices, metrics = [], []
        for index, choice in enumerate(run.choices):
            measured: Metrics = {}
            if "val" in self._spec.pairs:
                features = self._features
                if tuned_features:
                    features = tuned_features(of_seed(latest.backbone, index))
                measured, bias = self._measure(of_seed(latest.weights, index), features)
                if self._is_better(score := measured[self.select_by] or 0.0, choice.score):
                    choice = BestEpoch(choice.seed, run.epoch, score, bias)
            elif not self._last_epochs or run.epoch <= self._last_epochs[index]:
                choice = dataclasses.replace(choice, epoch=run.epoch)
            choices.append(choice)
            metrics.append(measured)
        improved = np.array([choice.epoch == run.epoch for choice in choices])
        best = _select(improved, latest, run.best_state)
        return dataclasses.replace(run, best_state=best, choices=choices), metrics

    def _is_better(self, score: float, best: float | None) -> bool:
        if best is None or self._spec.settings.train.keep == "last":
            return True
        # The columns' first values may all be right long before their sets are, so a tie wins.
        return score >= best if self.select_by == COLUMN_ACCURACY else score > best

    def _measure(self, weights: Weights, features: Any) -> tuple[Metrics, float | None]:
        """Returns one seed's metrics, and its best bias if the labels are pairs."""
        if not self._spec.vocabulary.is_pairs:
            return {COLUMN_ACCURACY: self._column_accuracy(weights, features)}, None
        # Features that are on the device have been scaled.
        scale = [self._spec.scaled] if isinstance(features, np.ndarray) else []
        summary = self._scorer.summarise(
            weights, features, self._labels, self._candidates, 1, *scale
        )
        return self._pair_metrics(summary), best_bias(summary, "closed_world")

    def _column_accuracy(self, weights: Weights, features: np.ndarray) -> float | None:
        columns = self._spec.vocabulary.columns
        model = TrainedModel(self._spec, self._scorer, weights, BestEpoch(0))
        values = np.hstack(
            [
                [table.argmax(axis=1) for table in map(Column.by_value, columns, tables)]
                for tables in cell_probabilities(model, features)
            ]
        )
        right = np.column_stack(list(map(Column.has_value, columns, self._labels.T, values)))
        return percent(column_accuracy(right, self._labels))

    def _usable_pair_metrics(self) -> list[str]:
        # Which metrics exist depends on the labels alone, so blank scores will show it.
        true_columns = rows_of(self._labels, self._candidates.pairs)
        seen_and_unseen = np.array([true_columns.min(), true_columns.max()])
        blank = np.zeros((2, len(self._candidates.pairs)), np.float32)
        metrics = self._pair_metrics(summarise([blank], seen_and_unseen, self._candidates, 1))
        return [name for name, value in metrics.items() if value is not None]

    def _pair_metrics(self, summary: Summary) -> Metrics:
        protocols = closed_world_protocols(summary, None)
        if self._open_world:
            protocols |= open_world_protocols(summary, None)
        return {
            f"{protocol}.{name}": percent(metric.value)
            for protocol, metrics in protocols.items()
            if not protocol.endswith("validation_bias")
            for name, metric in metrics.items()
        }


@jax.jit
def _select(improved: Any, new: Any, old: Any) -> Any:
    return jax.tree.map(lambda a, b: jax.vmap(jnp.where)(improved, a, b), new, old)
