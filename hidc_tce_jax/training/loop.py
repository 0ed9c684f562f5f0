"""The host's side of training: it claims the folders, and logs and saves as the runs advance."""

import collections
import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Sequence
from typing import NamedTuple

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
from hidc_tce_jax.scoring.scorer import Scorer
from hidc_tce_jax.scoring.spec import ModelSpec
from hidc_tce_jax.settings import RunSettings
from hidc_tce_jax.training.devices import check_devices, room_for_weights
from hidc_tce_jax.training.finetune_plan import check_finetune, extract_with_blocks, with_tokens
from hidc_tce_jax.training.input_cache import InputCache
from hidc_tce_jax.training.input_pipeline import HostPipeline
from hidc_tce_jax.training.member import Member
from hidc_tce_jax.training.run_axis import in_even_groups
from hidc_tce_jax.training.runner import Runner
from hidc_tce_jax.training.signals import agree_to_stop, deferred_signals

_LOG = logging.getLogger(__name__)
# Beside a longer call a pause costs nothing, and a signal should not wait for two such calls.
_LONG_CALL_SECONDS = 1.0


class DivergedError(InputError):
    """Training reached a NaN or an infinity."""


class RunPlan(NamedTuple):
    settings: RunSettings
    workdir: epath.Path
    inputs: InputCache
    last_epochs: Sequence[int] = ()  # Without validation, these may name each seed's epoch.


class Padding(NamedTuple):
    """The most training images and seen pairs that any of some folds has."""

    images: int = 0
    seen_pairs: int = 0


def train_run(
    settings: RunSettings, workdir: epath.Path, inputs: InputCache, last_epochs: Sequence[int] = ()
) -> None:
    """Trains or resumes a run."""
    for error in filter(None, train_runs([RunPlan(settings, workdir, inputs, last_epochs)])):
        raise error


def train_runs(
    plans: Sequence[RunPlan], padding: Padding | None = None
) -> list[DivergedError | None]:
    """Trains or resumes runs that can share a program. One that diverges stops alone."""
    padding = padding or Padding()
    job, members = hosts.everyone(), {plan.workdir: _plan(plan, padding) for plan in plans}
    first = members[plans[0].workdir].spec.fingerprints
    # A run that resumes keeps its own split and features, which the others may not have.
    if not padding.images and any(m.spec.fingerprints != first for m in members.values()):
        return [train_runs([plan])[0] for plan in plans]
    # Only runs that are at the same step can take the next one together.
    by_step: dict[tuple[int, int], list[epath.Path]] = collections.defaultdict(list)
    errors: dict[epath.Path, DivergedError] = {}
    with contextlib.ExitStack() as stack:
        for settings, workdir, _, last_epochs in plans:
            stack.enter_context(job.claim(RUN_FORMAT, workdir))
            with job.in_step():
                identity.refuse_other_settings(workdir, settings)
                identity.refuse_other_inputs(workdir, members[workdir].spec.fingerprints)
                position = checkpoints.latest_position(workdir)
            job.require_equal({"the epochs saved": position})
            if position[0] < settings.train.epochs:
                by_step[position].append(workdir)
            else:
                is_final = last_epochs or settings.optimizer.cosine
                hint = "" if is_final else "; to go on, raise config.train.epochs"
                _LOG.info("%s has %d epochs already%s.", workdir, position[0], hint)
        for position, workdirs in by_step.items():
            most = _most_together(members[workdirs[0]].spec) if workdirs[1:] else 1
            for group in in_even_groups(workdirs, most):
                errors |= _train({w: members[w] for w in group}, padding, resumes=any(position))
    return [errors.get(plan.workdir) for plan in plans]


def _plan(plan: RunPlan, padding: Padding) -> Member:
    job, (settings, workdir, inputs, last_epochs) = hosts.everyone(), plan
    with job.in_step():
        # This comes first because loading may take long, and again once no other job can interfere.
        identity.refuse_other_settings(workdir, settings)
        check_devices(settings)
        check_finetune(settings, inputs)
        first_pass = functools.partial(extract_with_blocks, settings, inputs)
        dataset = inputs.dataset(settings, identity.earlier_run(workdir), first_pass)
        spec = with_tokens(ModelSpec.plan(settings, dataset), inputs)
        spec = dataclasses.replace(spec, seen_slots=padding.seen_pairs)
        member = Member(spec, inputs, last_epochs)
    job.require_equal(identity.shared_by_processes(spec))
    return member


def _most_together(spec: ModelSpec) -> int:
    weights = jax.tree.leaves(Scorer.create(spec.settings, spec.task).abstract_weights())
    size = spec.settings.num_seeds * sum(array.size * array.dtype.itemsize for array in weights)
    return room_for_weights() // max(size, 1)


def _train(
    members: dict[epath.Path, Member], padding: Padding, resumes: bool
) -> dict[epath.Path, DivergedError]:
    job, (first, *others) = hosts.everyone(), members
    logs = [Log(workdir, member.spec.settings.seeds) for workdir, member in members.items()]
    with contextlib.ExitStack() as stack:
        with job.in_step():
            runner = Runner(list(members.values()), padding.images)
            group = f"{len(members)} runs in {first.parent}" if others else ""
            if resumes:
                runner.resume(list(members))
                start = f"Resuming {group or first} after {_position(runner.epoch, runner.steps)}"
            else:
                runner.start()
                start = f"Training {group}" if group else f"Training in {first}"
            # Nothing is written until every input has been checked.
            if job.is_first:
                tuned = runner.abstract().backbone if runner.backbone else {}
                for (workdir, member), log in zip(members.items(), logs, strict=True):
                    folder.remove_finished_parts(workdir)
                    folder.write_manifest(workdir, member.spec, tuned)
                    folder.write_data(workdir, member.spec, member.dataset)
                    stack.enter_context(log.opened(runner.epoch))
        job.require_shared(RUN_FORMAT, first)
        is_streamed = isinstance(runner.pipeline, HostPipeline)
        streamed = ", with the features streamed" if is_streamed else ""
        _LOG.info("%s, on %s%s", start, runner.layout.describe(), streamed)
        if jax.device_count() > 1:
            _LOG.info("%s", runner.layout.explain(runner.settings))
        errors = _Loop(list(members), runner, logs).run()
    for workdir, member in members.items():
        if job.is_first and not member.fault:
            _warn_of_idle_losses(member.spec.settings, read_records(workdir, member.epoch))
    return errors


class _Loop:
    """Advances a runner until its epochs are done, all its runs diverge, or a signal comes."""

    def __init__(self, workdirs: list[epath.Path], runner: Runner, logs: list[Log]) -> None:
        self._workdirs, self._runner, self._logs = workdirs, runner, logs
        self._settings, self._job, self._next_save = runner.settings, hosts.everyone(), 0.0
        self._saved = [(runner.epoch, runner.steps)] * len(workdirs)
        self._status = ""

    def run(self) -> dict[epath.Path, DivergedError]:
        runner = self._runner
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
                position = _position(*max(self._saved))
                _LOG.warning("Stopped after %s. The same command resumes.", position)
        errors, also = {}, " or finetune.rates" if runner.backbone else ""
        for workdir, member, saved in zip(self._workdirs, runner.members, self._saved, strict=True):
            if member.fault:
                kept = f"{_position(*saved).capitalize()} is kept as the checkpoint"
                errors[workdir] = DivergedError(
                    f"{member.fault}. {kept if any(saved) else 'Nothing was saved'}.\n"
                    f"Try a lower config.optimizer.learning_rate{also} in a new workdir."
                )
        return errors

    def _advance_until_stopped(self, signals: list[int]) -> None:
        runner, train = self._runner, self._settings.train
        # The first call compiles, so the second is traced if there is one.
        traced = min(runner.epoch + train.validate_every, train.epochs - 1) if train.profile else -1
        unit, was_long = "step" if runner.backbone else "epoch", False
        with progress_bar(self._work(train.epochs), self._work_done(), unit) as bar:
            while runner.is_running:
                is_traced = runner.epoch // train.validate_every == traced // train.validate_every
                # Of a fine-tuned epoch, only the first steps are traced.
                is_traced, began = is_traced and not runner.steps, time.monotonic()
                with self._logs[0].tracing(is_traced):
                    runner.advance()
                    if is_traced or was_long or not runner.is_running:
                        runner.wait()
                now = time.monotonic()
                self._write_logs()
                bar.set_postfix_str(self._status, refresh=False)
                bar.update(self._work_done() - bar.n)
                # The processes' clocks differ, so the first one's decides.
                times = now - began > _LONG_CALL_SECONDS, now >= self._next_save
                was_long, is_due = self._job.gather(times)[0]
                if is_due:
                    self._save()
                if agree_to_stop(self._job, signals):
                    return

    def _work(self, epochs: int) -> int:
        """Returns the progress bar's count. Beside a tuned epoch, a frozen one takes no time."""
        if not self._runner.backbone:
            return epochs
        tuned_epochs = max(epochs - self._settings.finetune.frozen_epochs, 0)
        return tuned_epochs * self._runner.examples[0].steps_per_epoch

    def _work_done(self) -> int:
        return self._work(self._runner.epoch) + self._runner.steps

    def _write_logs(self) -> None:
        members = self._runner.members
        if records := [record for member in members for record in member.records]:
            self._status = _status(records, self._runner.validator.select_by)
        with self._job.in_step():
            for member, log in zip(members, self._logs, strict=True):
                if records := member.records:
                    member.records = []
                    log.add(records)

    def _save(self) -> None:
        runner = self._runner
        runner.wait()
        self._write_logs()
        if [(member.epoch, member.steps) for member in runner.members] == self._saved:
            return
        due = {
            number: checkpoint
            for number, checkpoint in enumerate(runner.checkpoints())
            if checkpoint and (checkpoint.epoch, checkpoint.steps) != self._saved[number]
        }
        for number, checkpoint in due.items():  # A failed save is not tried again.
            self._saved[number] = checkpoint.epoch, checkpoint.steps
        with self._job.in_step():
            if self._job.is_first:
                for number, checkpoint in due.items():
                    self._write_checkpoint(number, checkpoint)
        # Saving then takes the same fraction of the time, however many runs there are.
        seconds = self._settings.train.checkpoint_seconds * len(self._workdirs)
        self._next_save = time.monotonic() + seconds

    def _write_checkpoint(self, number: int, checkpoint: Checkpoint) -> None:
        workdir = self._workdirs[number]
        self._logs[number].upload()
        digests = self._write_tuned_features(workdir, checkpoint)
        checkpoints.save(workdir, checkpoint, self._runner.examples[number].steps_per_epoch)
        if digests:
            folder.remove_other_tuned(workdir, digests)

    def _write_tuned_features(self, workdir: epath.Path, checkpoint: Checkpoint) -> set[str]:
        """Stores the features of each seed's best backbone, and returns the backbones' digests.

        The run can then be evaluated without its images.
        """
        backbone, digests, tuned = self._runner.backbone, set(), checkpoint.best_state.backbone
        for index, choice in enumerate(checkpoint.choices):
            if backbone and choice.epoch > self._settings.finetune.frozen_epochs:
                arrays = {path: array[index] for path, array in tuned.items()}
                digests.add(digest := digest_of(arrays))
                compute = functools.partial(backbone.features_by_split, arrays)
                folder.write_tuned(workdir, digest, compute)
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
