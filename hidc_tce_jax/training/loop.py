"""The host's side of training: one compiled call an epoch, then validation, logs and saving."""

import dataclasses
import logging
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from feature_extraction.errors import InputError
from feature_extraction.folders import PathLike, as_path
from feature_extraction.progress import progress_bar
from hidc_tce_jax.data.dataset import Dataset
from hidc_tce_jax.evaluation.summary import NonFiniteScoresError
from hidc_tce_jax.methods.contract import Examples
from hidc_tce_jax.settings import RunSettings
from hidc_tce_jax.training import checkpoints, run_folder
from hidc_tce_jax.training.checkpoints import Checkpoint, Choice
from hidc_tce_jax.training.epoch import TrainData, Trainer, TrainState
from hidc_tce_jax.training.inputs import Inputs
from hidc_tce_jax.training.logs import Record, open_log
from hidc_tce_jax.training.models import Model
from hidc_tce_jax.training.run_folder import RUN_FORMAT, Run
from hidc_tce_jax.training.stopping import deferred_signals
from hidc_tce_jax.training.trained import evaluate_run
from hidc_tce_jax.training.validation import Validator

_LOG = logging.getLogger(__name__)


class DivergedError(InputError):
    """Training reached a NaN or an infinity."""


def train_and_evaluate(config: Any, workdir: PathLike) -> dict[str, Any] | None:
    """Trains in `workdir`, going on from its checkpoint if it has one.

    Args:
        config: What `load_config` gives, or a nested dict with the same keys.
        workdir: A new or empty folder, or the folder of the same run.

    Returns:
        The validation figures of each seed's best epoch, as `evaluate_run` gives them; None if
        the data has no validation set. The test set is never scored here.
    """
    return train_run(run_folder.check_settings(config), as_path(workdir), Inputs())


def train_run(settings: RunSettings, folder: epath.Path, inputs: Inputs) -> dict[str, Any] | None:
    # Asked first because loading may take long, and again once no other process can interfere.
    run_folder.refuse_other_settings(folder, settings)
    run = Run.plan(settings, inputs.dataset(settings))
    with RUN_FORMAT.claim(folder):
        run_folder.refuse_other_settings(folder, settings)
        run_folder.refuse_other_data(folder, run)
        _train(folder, run, inputs)
        return evaluate_run(folder, split="val") if "val" in run.pairs else None


def _train(workdir: epath.Path, run: Run, inputs: Inputs) -> None:
    settings, done = run.settings, checkpoints.latest_epoch(workdir)
    if done >= settings.train.epochs:
        _LOG.info("%s has %d epochs already; to go on, raise config.train.epochs.", workdir, done)
        return
    dataset = inputs.dataset(settings)
    examples = run.examples(dataset)
    epochs = _Epochs(run, dataset, examples)
    current = epochs.resume(workdir) if done else epochs.start(inputs.fitted(run, examples))

    # Only now, with every input checked, is anything written.
    run_folder.write_manifest(workdir, run)
    if not done:
        run_folder.write_data(workdir, run, dataset)
    start = f"Resuming {workdir} after epoch {done}" if done else f"Training in {workdir}"
    _LOG.info("%s, on %s", start, jax.devices()[0].device_kind)

    with deferred_signals() as signals, open_log(workdir, settings.seeds, done) as log:
        saved, next_save = done, 0.0
        bar = progress_bar(settings.train.epochs, done, "epoch")
        try:
            while current.epoch < settings.train.epochs and not signals:
                following, records = epochs.run(current)
                for record in records:
                    log(record)
                current = following
                if time.monotonic() >= next_save:
                    saved = current.epoch
                    checkpoints.save(workdir, current)
                    next_save = time.monotonic() + settings.train.checkpoint_seconds
                bar.set_postfix_str(_status(records, settings.train.select_by), refresh=False)
                bar.update()
        finally:  # Whatever ended the loop, `current` is the last good epoch.
            bar.close()
            if current.epoch > saved:
                checkpoints.save(workdir, current)
        if signals:
            _LOG.warning("Stopped after epoch %d. The same command resumes.", current.epoch)


class _Epochs:
    """Takes a run from one checkpoint's worth of state to the next."""

    def __init__(self, run: Run, dataset: Dataset, examples: Examples) -> None:
        model = Model.create(run.settings, run.task)
        self._trainer = Trainer.create(model, run.settings)
        self._may_separate = run.settings.train.seed_mode == "auto" and run.settings.num_seeds > 1
        self._validator = Validator(model, run, dataset)
        self._seeds = jnp.array(run.settings.seeds)
        self._data = TrainData(jnp.asarray(examples.features), jnp.asarray(examples.seen_rows))

    def start(self, fitted: dict[str, np.ndarray]) -> Checkpoint:
        state = self._trainer.start(self._seeds, fitted)
        return Checkpoint(0, state, state.weights, list(map(Choice, self._seeds.tolist())))

    def resume(self, workdir: epath.Path) -> Checkpoint:
        return checkpoints.restore(workdir, self._trainer.outline(self._seeds))

    def _train(self, before: Checkpoint) -> tuple[TrainState, dict[str, np.ndarray], np.ndarray]:
        try:
            state, *report = self._trainer.run_epoch(
                before.latest, self._seeds, np.int32(before.epoch), self._data
            )
            return state, *jax.device_get(report)
        except jax.errors.JaxRuntimeError as error:
            if not any(sign in str(error) for sign in ("RESOURCE_EXHAUSTED", "Out of memory")):
                raise
            if not (self._may_separate and self._trainer.together):
                cure = "Lower config.train.batch_size in a new workdir"
                if self._trainer.together and len(self._seeds) > 1:
                    cure = "Set config.train.seed_mode=in_turn"
                raise InputError(
                    f"Training does not fit in the device's memory. {cure}."
                ) from error
        _LOG.info("The seeds do not fit in the device's memory together, so they take turns.")
        self._trainer = dataclasses.replace(self._trainer, together=False)
        return self._train(before)

    def run(self, before: Checkpoint) -> tuple[Checkpoint, list[Record]]:
        state, logs, finite = self._train(before)
        if not finite.all():
            broken = [name for name, values in logs.items() if not np.isfinite(values).all()]
            raise _diverged(before, "The loss" if "loss" in broken else "The weights")
        try:
            after, scores = self._validator.advance(before, state)
        except NonFiniteScoresError:
            raise _diverged(before, "The validation scores") from None
        return after, [
            {
                "epoch": after.epoch,
                "seed": choice.seed,
                "train": {name: float(values[position]) for name, values in logs.items()},
                "val": scores[position],
            }
            for position, choice in enumerate(after.choices)
        ]


def _diverged(before: Checkpoint, what: str) -> DivergedError:
    kept = (
        f"Epoch {before.epoch} is kept as the checkpoint" if before.epoch else "Nothing was saved"
    )
    return DivergedError(
        f"{what} became non-finite in epoch {before.epoch + 1}. {kept}.\n"
        "Try a lower config.optimizer.learning_rate in a new workdir."
    )


def _status(records: list[Record], select_by: str) -> str:
    status = f"loss {np.mean([record['train']['loss'] for record in records]):.3f}"
    if records[0]["val"]:
        status += f", val {select_by} {np.mean([r['val'][select_by] for r in records]):.1f}"
    return status
