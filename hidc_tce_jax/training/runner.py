"""Takes a run from one checkpoint's worth of state to the next: a compiled call, and validation."""

import dataclasses
import logging
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from feature_extraction.errors import InputError
from hidc_tce_jax.data.dataset import Dataset
from hidc_tce_jax.evaluation.summary import NonFiniteScoresError
from hidc_tce_jax.training import checkpoints
from hidc_tce_jax.training.checkpoints import Checkpoint, Choice
from hidc_tce_jax.training.devices import Layout, room_for_features
from hidc_tce_jax.training.epoch import Trainer, TrainState
from hidc_tce_jax.training.feeding import HostData, Outcome, Resident, Streamed
from hidc_tce_jax.training.logs import Record
from hidc_tce_jax.training.models import Model
from hidc_tce_jax.training.run_folder import Run
from hidc_tce_jax.training.validation import Validator

_LOG = logging.getLogger(__name__)


class Runner:
    def __init__(self, run: Run, dataset: Dataset) -> None:
        self._settings = settings = run.settings
        model = Model.create(settings, run.task)
        self.layout = Layout.choose(settings)
        self._trainer = dataclasses.replace(Trainer.create(model, settings), layout=self.layout)
        self._seeds = jnp.array(settings.seeds)
        self._placed_seeds = self.layout.put(self._seeds, seeded=True)
        room = room_for_features(settings)
        self._validator = Validator(model, run, dataset, room)
        self.select_by = self._validator.select_by
        room -= self._validator.placed_bytes
        data = HostData(dataset.features["train"], run.seen_rows(dataset), run.scaled)
        self.is_streamed = data.features.nbytes > room
        self._feed = Streamed(data, room) if self.is_streamed else Resident(data, self.layout)
        self._current: Checkpoint | None = None
        self.epoch = 0
        self.fault = ""  # What became non-finite, and when.

    def start(self, fitted: dict[str, np.ndarray]) -> None:
        def fresh() -> Checkpoint:
            state = self._trainer.start(self._seeds, fitted)
            best = jax.tree.map(np.array, state.weights)  # A copy: the state will be donated.
            return Checkpoint(0, state, best, list(map(Choice, self._settings.seeds)))

        self._begin(fresh)

    def resume(self, workdir: epath.Path) -> None:
        self._begin(lambda: checkpoints.restore(workdir, self._trainer.outline(self._seeds)))

    def _begin(self, load: Callable[[], Checkpoint]) -> None:
        self._load, loaded = load, load()
        latest = self.layout.put(loaded.latest, seeded=True)
        self._current = dataclasses.replace(loaded, latest=latest)
        self.epoch = self._first_epoch = loaded.epoch

    def checkpoint(self) -> Checkpoint | None:
        """None if a call failed after it had taken the state. All processes must ask."""
        if self._current is None:
            return None
        return dataclasses.replace(self._current, latest=self.layout.collect(self._current.latest))

    def advance(self) -> list[Record]:
        """Trains up to the next validation, and gives a record for each epoch and seed."""
        train, first = self._settings.train, self.epoch
        count = min(train.validate_every - first % train.validate_every, train.epochs - first)
        before, (state, done, logs) = self._train(count)
        if done < count:
            what = "The weights" if np.isfinite(logs["loss"][done]).all() else "The loss"
            self.fault = f"{what} became non-finite in epoch {first + done + 1}"
        if not done:
            self._current = dataclasses.replace(before, latest=state)
            return []
        try:
            weights = self.layout.collect(state.weights)
            best, choices, scores = self._validator.advance(before, first + done, weights)
        except NonFiniteScoresError:
            self.fault = f"The validation scores became non-finite in epoch {first + done}"
            return []
        self.epoch += done
        self._current = Checkpoint(self.epoch, state, best, choices)
        return [
            {
                "epoch": first + row + 1,
                "seed": seed,
                "train": {name: float(values[row, position]) for name, values in logs.items()},
                "val": scores[position] if row == done - 1 else {},
            }
            for row in range(done)
            for position, seed in enumerate(self._settings.seeds)
        ]

    def _train(self, count: int) -> tuple[Checkpoint, Outcome]:
        before, self._current = self._current, None
        assert before is not None
        try:
            return before, self._call(before.latest, count)
        except jax.errors.JaxRuntimeError as error:
            if not any(sign in str(error) for sign in ("RESOURCE_EXHAUSTED", "Out of memory")):
                raise
            can_separate = self._trainer.together and len(self._seeds) > 1
            is_first_call = self.epoch == self._first_epoch
            if not (can_separate and is_first_call and self._settings.train.seed_mode == "auto"):
                cure = "Lower config.train.batch_size in a new workdir"
                if can_separate:
                    cure = "Set config.train.seed_mode=in_turn"
                raise InputError(
                    f"Training does not fit in the device's memory. {cure}."
                ) from error
        _LOG.info("The seeds do not fit in the device's memory together, so they take turns.")
        self._trainer = dataclasses.replace(self._trainer, together=False)
        self._begin(self._load)
        return self._train(count)

    def _call(self, state: TrainState, count: int) -> Outcome:
        return self._feed.run_epochs(self._trainer, state, self._placed_seeds, self.epoch, count)
