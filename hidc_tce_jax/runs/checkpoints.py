"""Checkpoints, through Orbax.

One checkpoint holds the latest state and each seed's best weights, so the two are saved together
or not at all. Arrays are saved from the host, so any number of devices can restore them.
The first process of a job saves what all have gathered, and each process restores by itself.

Orbax only ever sees local folders.
"""

import contextlib
import dataclasses
import logging
import os
import pathlib
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from feature_extraction.common.buckets import BucketPath
from feature_extraction.common.errors import InputError, first_line
from hidc_tce_jax.runs.bucket_checkpoints import MARKER, local_copy, upload, whole_epochs
from hidc_tce_jax.scoring.scorer import Weights, by_name, from_names
from hidc_tce_jax.scoring.trained_model import BestEpoch

_FOLDER = "checkpoints"
_MOST_STEPS = 10**9  # In an epoch.
_BYTES_BESIDE_AN_ARRAY = 2**14  # For its metadata, in whole blocks.


class TrainState(NamedTuple):
    weights: Weights
    optimizer: Any
    tuned: Any = None  # If the backbone is fine-tuned: its arrays that learn, by path,
    tuned_optimizer: Any = None  # and their optimiser's state.


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """Every array has a leading axis of seeds."""

    epoch: int
    latest: TrainState
    best: Weights
    choices: list[BestEpoch]
    best_tuned: Any = None
    # Fine-tuning is saved within epochs too: the next one's steps so far, and their logs' sums.
    steps: int = 0
    sums: dict[str, list[float]] = dataclasses.field(default_factory=dict)

    @property
    def number(self) -> int:
        """Its folder's name, which must grow."""
        is_tuned = self.best_tuned is not None
        return (self.epoch + 1) * _MOST_STEPS + self.steps if is_tuned else self.epoch


def latest_epoch(workdir: epath.Path) -> int:
    """How many epochs the newest whole checkpoint has finished; 0 without one."""
    return _epoch_and_steps(latest_number(workdir))[0]


def _epoch_and_steps(number: int) -> tuple[int, int]:
    return divmod(number - _MOST_STEPS, _MOST_STEPS) if number >= _MOST_STEPS else (number, 0)


def latest_number(workdir: epath.Path) -> int:
    folder = workdir / _FOLDER
    if isinstance(folder, BucketPath):
        return max(whole_epochs(folder), default=0)
    return max(
        (int(step.name) for step in _numbered(folder) if (step / MARKER).exists()), default=0
    )


def _numbered(folder: epath.Path) -> list[epath.Path]:
    """Orbax takes all of these for whole, but a copy of a bucket's run may hold a broken upload."""
    return (
        [entry for entry in folder.iterdir() if entry.name.isdecimal()] if folder.exists() else []
    )


def save(workdir: epath.Path, checkpoint: Checkpoint) -> None:
    """Saves, and only then deletes the checkpoint before. The caller holds the folder's lock."""
    folder = workdir / _FOLDER
    try:
        if isinstance(folder, BucketPath):
            with tempfile.TemporaryDirectory() as staging:
                _save_locally(epath.Path(staging), checkpoint)
                upload(pathlib.Path(staging, str(checkpoint.number)), folder)
        else:
            _save_locally(folder, checkpoint)
    except ValueError as error:  # How TensorStore reports a full disk.
        code = re.search(r"os_error_code='(\d+)'", str(error))
        reason = os.strerror(int(code[1])) if code else first_line(error)
        raise OSError(
            f"Could not save a checkpoint in {workdir}: {reason}. Mend that, and the same command "
            "resumes."
        ) from error


@contextlib.contextmanager
def _without_tracebacks() -> Iterator[None]:
    """Orbax raises a failed write, but first each of its threads and open writes prints it."""
    usual = sys.unraisablehook

    def unless_orphaned(fault: Any) -> None:
        if str(fault.exc_value) != "Event loop is closed":
            usual(fault)

    def unless_traced(record: logging.LogRecord) -> bool:
        return record.levelno < logging.ERROR or "orbax" not in record.pathname

    sys.unraisablehook = unless_orphaned
    logging.getLogger("absl").addFilter(unless_traced)
    yield
    # After a failure both stay, because the other writes fail later.
    logging.getLogger("absl").removeFilter(unless_traced)
    sys.unraisablehook = usual


def _save_locally(folder: epath.Path, checkpoint: Checkpoint) -> None:
    options = ocp.CheckpointManagerOptions(
        preservation_policy=ocp.checkpoint_managers.LatestN(1),
        cleanup_tmp_directories=True,
        enable_async_checkpointing=False,
        multiprocessing_options=_alone(),
        create=False,
    )
    folder.mkdir(exist_ok=True)
    for step in _numbered(folder):
        if not (step / MARKER).exists():
            step.rmtree()
    _check_room(folder, checkpoint)
    choices = {"seeds": list(map(dataclasses.asdict, checkpoint.choices)), "sums": checkpoint.sums}
    items = ocp.args.Composite(
        latest=ocp.args.StandardSave(by_name(jax.device_get(checkpoint.latest))),
        best=ocp.args.StandardSave(
            by_name(jax.device_get(_best(checkpoint.best, checkpoint.best_tuned)))
        ),
        choices=ocp.args.JsonSave(choices),
    )
    # Orbax joins its packed format's parts with a glob. Under a path like `a[1]` that finds
    # nothing, and the checkpoint is silently empty; the plain format needs no joining.
    packed = "[" not in str(folder)
    handlers = {
        name: ocp.StandardCheckpointHandler(use_ocdbt=packed, multiprocessing_options=_alone())
        for name in ("latest", "best")
    }
    every = {**handlers, "choices": ocp.JsonCheckpointHandler()}
    with (
        _without_tracebacks(),
        ocp.CheckpointManager(folder, options=options, item_handlers=every) as manager,
    ):
        manager.save(checkpoint.number, args=items, force=True)


def _check_room(folder: epath.Path, checkpoint: Checkpoint) -> None:
    """Orbax would lose nothing on a full disk either, but it cannot say how much is needed."""
    arrays = jax.tree.leaves((checkpoint.latest, checkpoint.best, checkpoint.best_tuned))
    needed = sum(array.nbytes + _BYTES_BESIDE_AN_ARRAY for array in arrays)
    disk = shutil.disk_usage(folder)
    if disk.total and disk.free < needed:  # Some network file systems report no size at all.
        raise OSError(
            f"The disk of {folder} is full: a checkpoint needs {needed / 1e6:.1f} MB. "
            "Make room, and the same command resumes."
        )


def restore(workdir: epath.Path, abstract: TrainState) -> Checkpoint:
    """The newest checkpoint. `abstract` gives the shapes. Nothing in the folder is changed."""
    return _read(workdir, {"latest": abstract, "best": _best(abstract.weights, abstract.tuned)})


def restore_best(workdir: epath.Path, abstract: Weights, tuned: Any = None) -> Checkpoint:
    """The same without `latest`, which only training needs."""
    if not latest_epoch(workdir):
        raise InputError(f"{workdir} has no checkpoint yet. Train it for at least one epoch.")
    return _read(workdir, {"best": _best(abstract, tuned)})


def _best(weights: Weights, tuned: Any) -> dict[str, Any]:
    return weights._asdict() | {"tuned": tuned}


def _read(workdir: epath.Path, abstract: dict[str, Any]) -> Checkpoint:
    number = latest_number(workdir)
    arrays = {name: ocp.args.StandardRestore(_empty_like(tree)) for name, tree in abstract.items()}
    items = ocp.args.Composite(**arrays, choices=ocp.args.JsonRestore())
    path = workdir / _FOLDER / str(number)
    try:
        handler = ocp.CompositeCheckpointHandler()
        with (
            local_copy(path) as local,
            ocp.Checkpointer(handler, multiprocessing_options=_alone()) as reader,
        ):
            saved = reader.restore(local, args=items)
        choices = [BestEpoch(**choice) for choice in saved.choices["seeds"]]
    except Exception as error:  # TensorStore's faults arrive as plain Exception.
        if latest_number(workdir) > number:  # The run is still training, and has replaced it.
            return _read(workdir, abstract)
        raise InputError(f"The checkpoint {path} cannot be read: {first_line(error)}.") from error
    trees = {name: from_names(tree, saved[name]) for name, tree in abstract.items()}
    (epoch, steps), tuned = _epoch_and_steps(number), trees["best"].pop("tuned")
    best, sums = Weights(**trees["best"]), saved.choices.get("sums", {})
    return Checkpoint(
        epoch, trees.get("latest", TrainState(best, None)), best, choices, tuned, steps, sums
    )


def _alone() -> ocp.options.MultiprocessingOptions:
    """Keeps Orbax from waiting for the job's other processes."""
    process = jax.process_index()
    return ocp.options.MultiprocessingOptions(primary_host=process, active_processes={process})


def _empty_like(abstract: Any) -> dict[str, np.ndarray]:
    return {name: np.empty(leaf.shape, leaf.dtype) for name, leaf in by_name(abstract).items()}
