"""Trains a measured run again on every row, in a folder inside its own."""

import dataclasses
import logging
from typing import Any

import numpy as np
from etils import epath

from feature_extraction.common import hosts
from hidc_tce_jax.data.dataset import Dataset
from hidc_tce_jax.data.labels import Labels, Split, distinct
from hidc_tce_jax.formats import RUN_FORMAT
from hidc_tce_jax.runs import checkpoints
from hidc_tce_jax.runs.folder import REFIT
from hidc_tce_jax.runs.trained import Trained
from hidc_tce_jax.settings import RunSettings
from hidc_tce_jax.training.input_cache import InputCache
from hidc_tce_jax.training.loop import train_run

_LOG = logging.getLogger(__name__)


def train_and_refit(
    settings: RunSettings, workdir: epath.Path, inputs: InputCache, refit: bool | None
) -> dict[str, Any] | None:
    """`train_run`'s figures. By default it refits if the split is our own."""
    results = train_run(settings, workdir, inputs)
    dataset = inputs.dataset(settings)
    if dataset.split_by == "us" if refit is None else refit:
        _refit(settings, workdir, dataset)
        if results:
            results["has_refit"] = True
    return results


def _refit(settings: RunSettings, workdir: epath.Path, dataset: Dataset) -> None:
    """Each seed stops at its best epoch, so that its calibration holds as nearly as it can."""
    job, folder = hosts.everyone(), workdir / REFIT
    if len(dataset.labels.splits) == 1:
        _LOG.info("Every row was trained on, so there is nothing to refit.")
        return
    with job.claim(RUN_FORMAT, workdir):
        with job.in_step():
            epochs = Trained.open(workdir).best_epochs
            if job.is_first and checkpoints.latest_epoch(folder):
                earlier = Trained.open(folder)
                # The run has gone on since, and found other best epochs.
                if earlier.best_epochs != [min(epoch, earlier.epochs) for epoch in epochs]:
                    folder.rmtree()
        _LOG.info("Refitting on all %d rows.", len(dataset.labels.files()))
        train = dataclasses.replace(settings.train, epochs=max(epochs))
        everything = InputCache(dataset=_all_for_training(dataset))
        train_run(dataclasses.replace(settings, train=train), folder, everything, epochs)


def _all_for_training(dataset: Dataset) -> Dataset:
    splits = dataset.labels.splits
    labels = dataset.labels.ids()
    pairs = distinct(np.concatenate([splits["train"].pairs, labels]))
    every = Split(dataset.labels.files(), labels, pairs)
    joined = Labels(dataset.labels.vocabulary, {"train": every})
    return dataclasses.replace(
        dataset,
        labels=joined,
        features={"train": np.concatenate([dataset.features[name] for name in splits])},
        fingerprints=dataset.fingerprints | {"labels": joined.fingerprint()},
    )
