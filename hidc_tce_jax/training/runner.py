"""Takes a run from one checkpoint's worth of state to the next: a compiled call, and validation."""

import dataclasses
import logging
import time
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from feature_extraction.common.accelerators import is_out_of_memory
from feature_extraction.common.errors import InputError
from hidc_tce_jax.data.dataset import Dataset
from hidc_tce_jax.evaluation.summary import NonFiniteScoresError
from hidc_tce_jax.runs import checkpoints
from hidc_tce_jax.runs.checkpoints import Checkpoint, TrainState
from hidc_tce_jax.runs.logs import Record
from hidc_tce_jax.scoring.fitted import BestEpoch
from hidc_tce_jax.scoring.scorer import Scorer
from hidc_tce_jax.scoring.spec import ModelSpec
from hidc_tce_jax.training.devices import Layout, room_for_features
from hidc_tce_jax.training.epoch import Trainer
from hidc_tce_jax.training.layout_trial import LayoutTrial
from hidc_tce_jax.training.loaders import DeviceLoader, HostData, HostLoader, Outcome
from hidc_tce_jax.training.validation import Validator

_LOG = logging.getLogger(__name__)


class Runner:
    def __init__(self, run: ModelSpec, dataset: Dataset, last_epochs: Sequence[int] = ()) -> None:
        self._settings = settings = run.settings
        model = Scorer.create(settings, run.task)
        seen_rows = run.seen_rows(dataset)
        self._trainer = Trainer.create(model, settings).balanced(seen_rows, settings.train.balance)
        self._texts = (
            run.prompter().encoder.reader() if model.network.kind.uses_text_tower else None
        )
        self._seeds = jnp.array(settings.seeds)
        room = room_for_features(settings)
        self._validator = Validator(model, run, dataset, room, last_epochs)
        self.select_by = self._validator.select_by
        self._room = room - self._validator.placed_bytes
        self._data = HostData(dataset.features["train"], seen_rows, run.scaled)
        self.is_streamed = self._data.features.nbytes > self._room
        self._feed: DeviceLoader | HostLoader | None = None
        self._take(Layout.choose(settings))
        self._trial = None
        if self.layout.has_rival(settings):
            self._trial = LayoutTrial(self.layout, settings.num_seeds, tuple(jax.devices()))
        self._current: Checkpoint | None = None
        self.epoch = 0
        self.fault = ""  # What became non-finite, and when.
        self.seconds = 0.0  # Of the latest call, without its validation.

    def _take(self, layout: Layout) -> None:
        self.layout, self._feed = layout, None  # Freed first: the features may fit only once.
        texts = layout.put(self._texts, seeded=False)
        self._trainer = dataclasses.replace(self._trainer, layout=layout, texts=texts)
        self._placed_seeds = layout.put_seeds(self._seeds)
        data = self._data
        self._feed = (
            HostLoader(data, self._room) if self.is_streamed else DeviceLoader(data, layout)
        )

    def start(self, fitted: dict[str, np.ndarray]) -> None:
        def fresh() -> Checkpoint:
            state = self._trainer.start(self._seeds, fitted)
            best = jax.tree.map(np.array, state.weights)  # A copy: the state will be donated.
            return Checkpoint(0, state, best, list(map(BestEpoch, self._settings.seeds)))

        self._begin(fresh)

    def resume(self, workdir: epath.Path) -> None:
        self._begin(lambda: checkpoints.restore(workdir, self._trainer.abstract(self._seeds)))

    def _begin(self, load: Callable[[], Checkpoint]) -> None:
        self._load, loaded = load, load()
        latest = self.layout.put_seeds(loaded.latest)
        self._current = dataclasses.replace(loaded, latest=latest)
        self.epoch = self._first_epoch = loaded.epoch

    def checkpoint(self) -> Checkpoint | None:
        """None if a call failed after it had taken the state. All processes must ask."""
        if self._current is None:
            return None
        latest = self.layout.collect_seeds(self._current.latest, len(self._seeds))
        return dataclasses.replace(self._current, latest=latest)

    def advance(self) -> list[Record]:
        """Trains up to the next validation, and gives a record for each epoch and seed."""
        train, first = self._settings.train, self.epoch
        count = min(train.validate_every - first % train.validate_every, train.epochs - first)
        began = time.perf_counter()
        before, (state, done, logs) = self._train(count)
        self.seconds = time.perf_counter() - began
        if done < count:
            what = "The weights" if np.isfinite(logs["loss"][done]).all() else "The loss"
            self.fault = f"{what} became non-finite in epoch {first + done + 1}"
        if not done:
            self._current = dataclasses.replace(before, latest=state)
            return []
        try:
            weights = self.layout.collect_seeds(state.weights, len(self._seeds))
            best, choices, scores = self._validator.advance(before, first + done, weights)
        except NonFiniteScoresError:
            self.fault = f"The validation scores became non-finite in epoch {first + done}"
            return []
        self.epoch += done
        self._current = Checkpoint(self.epoch, state, best, choices)
        if self._trial and not self._trial.is_over and self.epoch < train.epochs:
            self._move_to(self._trial.next_layout(self.seconds, done, train.epochs - self.epoch))
        return [
            {
                "epoch": first + row + 1,
                "seed": seed,
                "train": {name: float(values[row, seed_index]) for name, values in logs.items()},
                "val": scores[seed_index] if row == done - 1 else {},
            }
            for row in range(done)
            for seed_index, seed in enumerate(self._settings.seeds)
        ]

    def _move_to(self, layout: Layout) -> None:
        if layout != self.layout and (current := self.checkpoint()):
            # On the host, so that it outlasts a call that takes the state and then fails.
            saved = dataclasses.replace(current, latest=jax.tree.map(np.array, current.latest))
            self._take(layout)
            self._begin(lambda: saved)

    def _train(self, count: int) -> tuple[Checkpoint, Outcome]:
        before, self._current = self._current, None
        assert before is not None
        try:
            return before, self._call(before.latest, count)
        except jax.errors.JaxRuntimeError as error:
            if not is_out_of_memory(error):
                raise
            can_separate = self._trainer.together and len(self._seeds) > 1
            is_first_call = self.epoch == self._first_epoch
            if not (can_separate and is_first_call and self._settings.train.seed_mode == "auto"):
                hint = "Lower config.train.batch_size in a new workdir"
                if can_separate:
                    hint = "Set config.train.seed_mode=in_turn"
                raise InputError(
                    f"Training does not fit in the device's memory. {hint}."
                ) from error
        _LOG.info("The seeds do not fit in the device's memory together, so they take turns.")
        self._trainer = dataclasses.replace(self._trainer, together=False)
        self._begin(self._load)
        return self._train(count)

    def _call(self, state: TrainState, count: int) -> Outcome:
        assert self._feed is not None
        trainer, seeds = self._trainer, self._placed_seeds
        state, done, logs = self._feed.run_epochs(trainer, state, seeds, self.epoch, count)
        return trainer.before_scoring(state) if trainer.texts else state, done, logs
