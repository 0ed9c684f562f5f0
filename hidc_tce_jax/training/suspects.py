"""Finds the labels most likely to be wrong, by models that did not train on their rows."""

import dataclasses
import logging
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from feature_extraction.common.errors import InputError
from feature_extraction.common.progress import progress_bar
from hidc_tce_jax.data.dataset import Dataset
from hidc_tce_jax.data.labels import BLANK, Column, Labels, Split, Vocabulary, distinct
from hidc_tce_jax.data.names import draw
from hidc_tce_jax.scoring.column_scores import cell_probabilities
from hidc_tce_jax.scoring.scorer import Scorer, of_seed
from hidc_tce_jax.scoring.spec import ModelSpec
from hidc_tce_jax.scoring.trained_model import BestEpoch, TrainedModel
from hidc_tce_jax.settings import RunSettings
from hidc_tce_jax.training.input_cache import InputCache
from hidc_tce_jax.training.runner import Runner

_LOG = logging.getLogger(__name__)
_FOLDS = 4
# A short schedule learns the right labels before it learns the wrong ones by heart.
_EPOCHS, _RATE_DECAY, _FEWEST_STEPS = 8, 0.7, 32


class Suspect(NamedTuple):
    """A cell for which another is likelier. The probabilities are not calibrated."""

    row: int  # In `Labels.files`.
    column: Column
    given: int
    suggested: int
    given_probability: float
    probability: float


def find_suspects(settings: RunSettings, dataset: Dataset) -> list[Suspect]:
    """The likeliest first. Each group is in one fold, so its other images cannot vouch for it."""
    files, ids = dataset.labels.files(), dataset.labels.ids()
    features = np.concatenate(list(dataset.features.values()))
    groups = dataset.groups_of(files)
    order = sorted(set(groups), key=lambda group: draw(settings.data.split_seed, "fold", group))
    if len(order) < _FOLDS:
        raise InputError(
            f"Finding suspects takes at least {_FOLDS} groups; there are {len(order)}."
        )
    fold_of = {group: number % _FOLDS for number, group in enumerate(order)}
    folds, columns = np.array([fold_of[g] for g in groups]), dataset.labels.vocabulary.columns
    suspects: list[Suspect] = []
    _LOG.info("Training %d models, each without a part of the rows.", _FOLDS)
    with progress_bar(_FOLDS, 0, "model") as bar:
        for fold in range(_FOLDS):
            rows = np.flatnonzero(folds == fold)
            fitted = _train(settings, dataset, features, folds != fold)
            trained = [
                c.counts(own) > 0 for c, own in zip(columns, ids[folds != fold].T, strict=True)
            ]
            for tables in cell_probabilities(fitted, features[rows]):
                own, rows = np.split(rows, [len(tables[0])])
                for column, table, given, known in zip(
                    columns, tables, ids[own].T, trained, strict=True
                ):
                    suspects += _doubted(column, table, own.tolist(), given.tolist(), known)
            bar.update()
    return sorted(suspects, key=lambda one: one.given_probability - one.probability)


def _doubted(
    column: Column,
    table: Float[np.ndarray, "n cells"],
    rows: list[int],
    given: list[int],
    is_trained: Bool[np.ndarray, " values"],
) -> Iterator[Suspect]:
    """A cell that shares a value with the suggested one is in doubt only for what differs."""
    by_value = column.by_value(table)
    for n, best in enumerate(table.argmax(axis=1).tolist()):
        if given[n] in (BLANK, best):
            continue
        values, suggested = list(column.cells[given[n]]), column.cells[best]
        # No model can judge a value that it never trained on.
        if is_trained[values].all() and (doubted := list(set(values) - set(suggested))):
            own = float(by_value[n, doubted].min())
            yield Suspect(rows[n], column, given[n], best, own, float(table[n, best]))


def _train(
    settings: RunSettings,
    dataset: Dataset,
    features: Float[np.ndarray, "images size"],
    chosen: Bool[np.ndarray, " images"],
) -> TrainedModel:
    """Pairs are taken as columns too, so that a wrong pair cannot rule out the right one."""
    ids = dataset.labels.ids()[chosen]
    vocabulary = Vocabulary(dataset.labels.vocabulary.columns)
    labels = Labels(vocabulary, {"train": Split([], ids, distinct(ids))})
    part = dataclasses.replace(
        dataset,
        labels=labels,
        features={"train": features[chosen]},
        word_vectors=np.zeros((0, 0), np.float32),
        split_by="benchmark",
    )
    settings = dataclasses.replace(
        settings,
        train=dataclasses.replace(
            settings.train, epochs=_EPOCHS, validate_every=_EPOCHS, fewest_steps=_FEWEST_STEPS
        ),
        optimizer=dataclasses.replace(settings.optimizer, rate_decay=_RATE_DECAY),
    )
    spec = ModelSpec.plan(settings, part)
    runner = Runner(spec, part)
    runner.start(InputCache(dataset=part).fitted(spec))
    runner.advance()
    if runner.fault or not (checkpoint := runner.checkpoint()):
        raise InputError(f"{runner.fault}, so no suspects can be found. Check the features.")
    return TrainedModel(
        spec, Scorer.create(settings, spec.task), of_seed(checkpoint.best, 0), BestEpoch(0)
    )
