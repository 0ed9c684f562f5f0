"""The host's side of training: it claims the folder, and logs and saves as the run advances."""

import contextlib
import functools
import logging
import time
from collections.abc import Sequence

import jax
import numpy as np
from etils import epath

from feature_extraction.common import hosts
from feature_extraction.common.errors import InputError
from feature_extraction.common.progress import progress_bar
from feature_extraction.tuning import digest_of
from hidc_tce_jax.formats import RUN_FORMAT
from hidc_tce_jax.runs import checkpoints, folder, identity
from hidc_tce_jax.runs.checkpoints import Checkpoint
from hidc_tce_jax.runs.logs import Log, Record, read_records
from hidc_tce_jax.scoring.scorer import of_seed
from hidc_tce_jax.scoring.spec import ModelSpec
from hidc_tce_jax.settings import RunSettings
from hidc_tce_jax.training.devices import check_devices
from hidc_tce_jax.training.input_cache import InputCache
from hidc_tce_jax.training.input_pipeline import HostPipeline
from hidc_tce_jax.training.runner import Runner
from hidc_tce_jax.training.signals import agree_to_stop, deferred_signals
from hidc_tce_jax.training.tuned_backbone import check_finetune

_LOG = logging.getLogger(__name__)


class DivergedError(InputError):
    """Training reached a NaN or an infinity."""


def train_run(
    settings: RunSettings, workdir: epath.Path, inputs: InputCache, last_epochs: Sequence[int] = ()
) -> None:
    """Trains or resumes a run. Without validation, `last_epochs` may name each seed's epoch."""
    job = hosts.everyone()
    with job.in_step():
        # This comes first because loading may take long, and again once no other job can interfere.
        identity.refuse_other_settings(workdir, settings)
        check_devices(settings)
        check_finetune(settings, inputs)
        spec = ModelSpec.plan(settings, inputs.dataset(settings, identity.earlier_run(workdir)))
    job.require_equal(identity.shared_by_processes(spec))
    with job.claim(RUN_FORMAT, workdir):
        with job.in_step():
            identity.refuse_other_settings(workdir, settings)
            identity.refuse_other_inputs(workdir, spec.fingerprints)
            saved, done = checkpoints.latest_number(workdir), checkpoints.latest_epoch(workdir)
        job.require_equal({"the epochs saved": saved})
        if done < settings.train.epochs:
            _train(workdir, spec, inputs, last_epochs, resumes=bool(saved))
        else:
            hint = "" if last_epochs else "; to go on, raise config.train.epochs"
            _LOG.info("%s has %d epochs already%s.", workdir, done, hint)


def _train(
    workdir: epath.Path,
    spec: ModelSpec,
    inputs: InputCache,
    last_epochs: Sequence[int],
    resumes: bool,
) -> None:
    job, settings, log = hosts.everyone(), spec.settings, Log(workdir, spec.settings.seeds)
    with contextlib.ExitStack() as stack:
        with job.in_step():
            runner = Runner(spec, inputs, last_epochs)
            if resumes:
                runner.resume(workdir)
                start = f"Resuming {workdir} after {_position(runner.epoch, runner.steps)}"
            else:
                runner.start()
                start = f"Training in {workdir}"
            # Nothing is written until every input has been checked.
            if job.is_first:
                folder.remove_finished_parts(workdir)
                tuned = runner.abstract().backbone if runner.backbone else {}
                folder.write_manifest(workdir, spec, tuned)
                folder.write_data(workdir, spec, inputs.dataset(settings))
                stack.enter_context(log.opened(runner.epoch))
        job.require_shared(RUN_FORMAT, workdir)
        streamed = (
            ", with the features streamed" if isinstance(runner.pipeline, HostPipeline) else ""
        )
        _LOG.info("%s, on %s%s", start, runner.layout.describe(), streamed)
        if jax.device_count() > 1:
            _LOG.info("%s", runner.layout.explain(settings))
        _Loop(workdir, settings, runner, log).run()
    if job.is_first:
        _warn_of_idle_losses(settings, read_records(workdir, runner.epoch))


class _Loop:
    """Advances a runner until its epochs are done, it diverges, or a signal comes."""

    def __init__(
        self, workdir: epath.Path, settings: RunSettings, runner: Runner, log: Log
    ) -> None:
        self._workdir, self._settings, self._runner, self._log = workdir, settings, runner, log
        self._saved, self._next_save = (runner.epoch, runner.steps), 0.0
        self._job = hosts.everyone()

    def run(self) -> None:
        with deferred_signals() as signals:
            try:
                self._advance_until_stopped(signals)
            except BaseException:
                if self._job.count == 1:  # Saving needs the other processes, which may not know.
                    self._save()
                raise
            self._save()
            # If one process left alone for a signal during that save, the others would wait.
            if agree_to_stop(self._job, signals):
                _LOG.warning("Stopped after %s. The same command resumes.", _position(*self._saved))
        if fault := self._runner.fault:
            kept = f"{_position(*self._saved).capitalize()} is kept as the checkpoint"
            also = " or finetune.rates" if self._runner.backbone else ""
            raise DivergedError(
                f"{fault}. {kept if any(self._saved) else 'Nothing was saved'}.\n"
                f"Try a lower config.optimizer.learning_rate{also} in a new workdir."
            )

    def _advance_until_stopped(self, signals: list[int]) -> None:
        runner, train = self._runner, self._settings.train
        # The first call compiles, so the second is traced if there is one.
        traced = min(runner.epoch + train.validate_every, train.epochs - 1) if train.profile else -1
        unit = "step" if runner.backbone else "epoch"
        with progress_bar(self._work(train.epochs), self._work_done(), unit) as bar:
            while runner.epoch < train.epochs and not runner.fault:
                is_traced = runner.epoch // train.validate_every == traced // train.validate_every
                # Of a fine-tuned epoch, only the first steps are traced.
                with self._log.tracing(is_traced and not runner.steps):
                    records = runner.advance()
                with self._job.in_step():
                    self._log.add(records)
                if records:
                    bar.set_postfix_str(_status(records, runner.validator.select_by), refresh=False)
                bar.update(self._work_done() - bar.n)
                if agree_to_stop(self._job, signals):
                    return
                # The processes' clocks differ, so the first one's decides.
                if self._job.gather(time.monotonic() >= self._next_save)[0]:
                    self._save()

    def _work(self, epochs: int) -> int:
        """Returns the progress bar's count. Beside a tuned epoch, a frozen one takes no time."""
        if not self._runner.backbone:
            return epochs
        tuned_epochs = max(epochs - self._settings.finetune.frozen_epochs, 0)
        return tuned_epochs * self._runner.examples.steps_per_epoch

    def _work_done(self) -> int:
        return self._work(self._runner.epoch) + self._runner.steps

    def _save(self) -> None:
        runner = self._runner
        if (runner.epoch, runner.steps) == self._saved or not (checkpoint := runner.checkpoint()):
            return
        self._saved = checkpoint.epoch, checkpoint.steps  # A failed save is not tried again.
        with self._job.in_step():
            if self._job.is_first:
                self._log.upload()
                digests = self._write_tuned_features(checkpoint)
                checkpoints.save(self._workdir, checkpoint, runner.examples.steps_per_epoch)
                if digests:
                    folder.remove_other_tuned(self._workdir, digests)
        self._next_save = time.monotonic() + self._settings.train.checkpoint_seconds

    def _write_tuned_features(self, checkpoint: Checkpoint) -> set[str]:
        """Stores the features of each seed's best backbone, and returns the backbones' digests.

        The run can then be evaluated without its images.
        """
        backbone, digests = self._runner.backbone, set()
        for index, choice in enumerate(checkpoint.choices):
            if backbone and choice.epoch > self._settings.finetune.frozen_epochs:
                arrays = jax.device_get(of_seed(checkpoint.best_state.backbone, index))
                digests.add(digest := digest_of(arrays))
                compute = functools.partial(backbone.features_by_split, arrays)
                folder.write_tuned(self._workdir, digest, compute)
        return digests


def _position(epoch: int, steps: int) -> str:
    return f"step {steps} of epoch {epoch + 1}" if steps else f"epoch {epoch}"


def _status(records: list[Record], select_by: str) -> str:
    latest = [record for record in records if record["epoch"] == records[-1]["epoch"]]
    status = f"loss {np.mean([record['train']['loss'] for record in latest]):.3f}"
    if latest[0]["val"]:
        status += f", val {select_by} {np.mean([r['val'][select_by] for r in latest]):.1f}"
    return status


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
