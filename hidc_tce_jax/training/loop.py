"""The host's side of training: it claims the folder, and logs and saves as the run advances."""

import contextlib
import logging
import time
from collections.abc import Sequence

import jax
import numpy as np
from etils import epath

from feature_extraction.common import hosts
from feature_extraction.common.errors import InputError
from feature_extraction.common.progress import progress_bar
from hidc_tce_jax.formats import RUN_FORMAT
from hidc_tce_jax.runs import checkpoints
from hidc_tce_jax.runs.folder import (
    remove_finished_parts,
    remove_other_tuned,
    write_data,
    write_manifest,
    write_sample,
)
from hidc_tce_jax.runs.logs import Log, Record, read_records
from hidc_tce_jax.runs.resuming import (
    earlier_run,
    refuse_other_inputs,
    refuse_other_settings,
    shared_by_processes,
)
from hidc_tce_jax.scoring.spec import ModelSpec
from hidc_tce_jax.settings import RunSettings
from hidc_tce_jax.training.devices import check_devices
from hidc_tce_jax.training.input_cache import InputCache
from hidc_tce_jax.training.runner import Runner
from hidc_tce_jax.training.stopping import agree_to_stop, deferred_signals
from hidc_tce_jax.training.tuning_plan import check_finetune

_LOG = logging.getLogger(__name__)


class DivergedError(InputError):
    """Training reached a NaN or an infinity."""


def train_run(
    settings: RunSettings, folder: epath.Path, inputs: InputCache, last_epochs: Sequence[int] = ()
) -> None:
    """Without a validation set, `last_epochs` may say which epoch each seed keeps."""
    job = hosts.everyone()
    with job.in_step():
        # Asked first because loading may take long, and again once no other job can interfere.
        refuse_other_settings(folder, settings)
        check_devices(settings)
        check_finetune(settings)
        run = ModelSpec.plan(settings, inputs.dataset(settings, earlier_run(folder)))
    job.require_equal(shared_by_processes(run))
    with job.claim(RUN_FORMAT, folder):
        with job.in_step():
            refuse_other_settings(folder, settings)
            refuse_other_inputs(folder, run.fingerprints)
        _train(folder, run, inputs, last_epochs)


def _train(
    workdir: epath.Path, run: ModelSpec, inputs: InputCache, last_epochs: Sequence[int]
) -> None:
    job, settings, done = hosts.everyone(), run.settings, checkpoints.latest_epoch(workdir)
    saved = checkpoints.latest_number(workdir)
    job.require_equal({"the epochs saved": saved})
    if done >= settings.train.epochs:
        hint = "" if last_epochs else "; to go on, raise config.train.epochs"
        _LOG.info("%s has %d epochs already%s.", workdir, done, hint)
        return
    dataset = inputs.dataset(settings)
    with contextlib.ExitStack() as stack:
        log = Log(workdir, settings.seeds)
        with job.in_step():
            runner = Runner(run, dataset, last_epochs)
            if saved:
                runner.resume(workdir)
            else:
                runner.start(inputs.fitted(run))
            # Only now, with every input checked, is anything written.
            if job.is_first:
                tuned = runner.abstract().tuned if settings.finetune.rates else None
                remove_finished_parts(workdir)
                write_manifest(workdir, run, tuned)
                if not saved:
                    write_data(workdir, run, dataset)
                write_sample(workdir, run, dataset)
                stack.enter_context(log.opened(done))
        job.require_shared(RUN_FORMAT, workdir)
        start = (
            f"Resuming {workdir} after {_place(done, runner.steps)}"
            if saved
            else f"Training in {workdir}"
        )
        streamed = ", with the features streamed" if runner.is_streamed else ""
        _LOG.info("%s, on %s%s", start, runner.layout.describe(), streamed)
        if jax.device_count() > 1:
            _LOG.info("%s", runner.layout.explain(settings))
        _Loop(workdir, settings, runner, log).run()
    if job.is_first:
        _warn_of_idle_losses(settings, read_records(workdir, runner.epoch))


def _warn_of_idle_losses(settings: RunSettings, records: list[Record]) -> None:
    for key, weight in settings.model.items():
        if not (key.endswith("_weight") and weight):
            continue
        name = f"loss.{key.removesuffix('_weight')}"
        if {record["train"].get(name) for record in records} == {0}:
            _LOG.warning(
                "config.model.%s is %s, but %s was zero in every step, so it changed nothing. "
                "If it has a margin, that does not suit this data.",
                *(key, weight, name),
            )


class _Loop:
    def __init__(
        self, workdir: epath.Path, settings: RunSettings, runner: Runner, log: Log
    ) -> None:
        self._workdir, self._train, self._runner, self._log = workdir, settings.train, runner, log
        self._saved, self._next_save = (runner.epoch, runner.steps), 0.0
        self._is_tuned, self._frozen = (
            bool(settings.finetune.rates),
            settings.finetune.frozen_epochs,
        )
        self._job = hosts.everyone()

    def run(self) -> None:
        runner = self._runner
        with deferred_signals() as signals:
            try:
                self._advance_until_stopped(signals)
            except BaseException:
                if self._job.count == 1:  # Saving needs the others, which may not know.
                    self._save()
                raise
            self._save()
            # If one process left alone for a signal during that save, the others would wait.
            if agree_to_stop(self._job, signals):
                _LOG.warning("Stopped after %s. The same command resumes.", _place(*self._saved))
        if runner.fault:
            kept = f"{_place(*self._saved).capitalize()} is kept as the checkpoint"
            also = " or finetune.rates" if self._is_tuned else ""
            raise DivergedError(
                f"{runner.fault}. {kept if any(self._saved) else 'Nothing was saved'}.\n"
                f"Try a lower config.optimizer.learning_rate{also} in a new workdir."
            )

    def _advance_until_stopped(self, signals: list[int]) -> None:
        runner, train = self._runner, self._train
        # The first call compiles, so the second is traced if there is one.
        traced = min(runner.epoch + train.validate_every, train.epochs - 1) if train.profile else -1
        with progress_bar(*self._progress()) as bar:
            while runner.epoch < train.epochs and not runner.fault:
                is_traced = runner.epoch // train.validate_every == traced // train.validate_every
                # Of a fine-tuned epoch, the first steps.
                with self._log.tracing(is_traced and not runner.steps):
                    records = runner.advance()
                with self._job.in_step():
                    self._log.add(records)
                if records:
                    bar.set_postfix_str(_status(records, runner.select_by), refresh=False)
                bar.update(self._progress()[1] - bar.n)
                if agree_to_stop(self._job, signals):
                    return
                # The processes' clocks differ, so the first one's decides.
                if self._job.gather(time.monotonic() >= self._next_save)[0]:
                    self._save()

    def _progress(self) -> tuple[int, int, str]:
        """In all, so far, and the unit. Beside a fine-tuned epoch, a frozen one takes no time."""
        runner, epochs = self._runner, self._train.epochs
        if not self._is_tuned:
            return epochs, runner.epoch, "epoch"
        total, done = (
            max(n - self._frozen, 0) * runner.steps_an_epoch for n in (epochs, runner.epoch)
        )
        return total, done + runner.steps, "step"

    def _save(self) -> None:
        runner = self._runner
        if (runner.epoch, runner.steps) == self._saved or not (checkpoint := runner.checkpoint()):
            return
        self._saved = checkpoint.epoch, checkpoint.steps  # A failed save is not tried again.
        with self._job.in_step():
            if self._job.is_first:
                self._log.upload()
                needed = runner.write_tuned_features(self._workdir, checkpoint)
                checkpoints.save(self._workdir, checkpoint)
                if needed:
                    remove_other_tuned(self._workdir, needed)
        self._next_save = time.monotonic() + self._train.checkpoint_seconds


def _place(epoch: int, steps: int) -> str:
    return f"step {steps} of epoch {epoch + 1}" if steps else f"epoch {epoch}"


def _status(records: list[Record], select_by: str) -> str:
    latest = [record for record in records if record["epoch"] == records[-1]["epoch"]]
    status = f"loss {np.mean([record['train']['loss'] for record in latest]):.3f}"
    if latest[0]["val"]:
        status += f", val {select_by} {np.mean([r['val'][select_by] for r in latest]):.1f}"
    return status
