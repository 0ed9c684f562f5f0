"""Takes a run from one checkpoint's worth of state to the next: a compiled call, and validation."""

import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from feature_extraction.common.accelerators import is_out_of_memory
from feature_extraction.common.errors import InputError
from feature_extraction.tuning import digest_of
from hidc_tce_jax.data.dataset import Dataset
from hidc_tce_jax.evaluation.summary import NonFiniteScoresError
from hidc_tce_jax.runs import checkpoints
from hidc_tce_jax.runs.checkpoints import Checkpoint, TrainState
from hidc_tce_jax.runs.folder import write_tuned
from hidc_tce_jax.runs.logs import Record
from hidc_tce_jax.scoring.scorer import Scorer, of_seed
from hidc_tce_jax.scoring.spec import ModelSpec
from hidc_tce_jax.scoring.trained_model import BestEpoch
from hidc_tce_jax.training.devices import Layout, room_for_features
from hidc_tce_jax.training.epoch import Trainer, all_finite
from hidc_tce_jax.training.layout_trial import LayoutTrial
from hidc_tce_jax.training.loaders import (
    STEPS_A_CALL,
    DeviceLoader,
    HostData,
    HostLoader,
    Outcome,
    TuningLoader,
)
from hidc_tce_jax.training.tuning_data import TuningData
from hidc_tce_jax.training.validation import Scores, Validator

_LOG = logging.getLogger(__name__)


class Runner:
    def __init__(self, run: ModelSpec, dataset: Dataset, last_epochs: Sequence[int] = ()) -> None:
        seen_rows, train = run.seen_rows(dataset), run.settings.train
        train = dataclasses.replace(train, batch_size=train.batch_size_for(len(seen_rows)))
        self._settings = settings = dataclasses.replace(run.settings, train=train)
        run = dataclasses.replace(run, settings=settings)
        model = Scorer.create(settings, run.task)
        self._trainer = Trainer.create(model, settings).balanced(seen_rows, settings.train.balance)
        self._texts = (
            run.prompter().encoder.reader() if model.network.kind.uses_text_tower else None
        )
        self._tuning = TuningData(run, dataset) if settings.finetune.rates else None
        self._tuner = self._tuning.tuner if self._tuning else None
        self._local_trainer = dataclasses.replace(self._trainer, tuner=self._tuner)
        self.steps_an_epoch = -(-len(seen_rows) // settings.train.batch_size)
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
        self.epoch = self.steps = 0  # The epochs that are done, and the steps of the next.
        self.fault = ""  # What became non-finite, and when.
        self.seconds = 0.0  # Of the latest call, without its validation.

    def _take(self, layout: Layout) -> None:
        self.layout, self._feed = layout, None  # Freed first: the features may fit only once.
        texts, self._placed_tuner = layout.put((self._texts, self._tuner), seeded=False)
        self._trainer = dataclasses.replace(self._trainer, layout=layout, texts=texts)
        self._placed_seeds = layout.put_seeds(self._seeds)
        data = self._data
        self._feed = (
            HostLoader(data, self._room) if self.is_streamed else DeviceLoader(data, layout)
        )
        self._tuning_feed = TuningLoader(data, self._tuning) if self._tuning else None

    def start(self, fitted: dict[str, np.ndarray]) -> None:
        def fresh() -> Checkpoint:
            state = self._local_trainer.start(self._seeds, fitted)
            # A copy: the state will be donated.
            best, tuned = jax.tree.map(np.array, (state.weights, state.tuned))
            return Checkpoint(0, state, best, list(map(BestEpoch, self._settings.seeds)), tuned)

        self._begin(fresh)

    def resume(self, workdir: epath.Path) -> None:
        self._begin(lambda: checkpoints.restore(workdir, self.abstract()))

    def _begin(self, load: Callable[[], Checkpoint]) -> None:
        self._load, loaded = load, load()
        latest = self.layout.put_seeds(loaded.latest)
        self._current = dataclasses.replace(loaded, latest=latest)
        self.epoch, self.steps = self._first = loaded.epoch, loaded.steps

    def checkpoint(self) -> Checkpoint | None:
        """None if a call failed after it had taken the state. All processes must ask."""
        if self._current is None:
            return None
        latest = self.layout.collect_seeds(self._current.latest, len(self._seeds))
        return dataclasses.replace(self._current, latest=latest)

    def write_tuned_features(self, workdir: epath.Path, checkpoint: Checkpoint) -> set[str]:
        """Those of each seed's best backbone, so that the run can be evaluated alone."""
        digests = set()
        for index, choice in enumerate(checkpoint.choices):
            if self._tuning and choice.epoch > self._settings.finetune.frozen_epochs:
                arrays = jax.device_get(of_seed(checkpoint.best_tuned, index))
                digests.add(digest := digest_of(arrays))
                write_tuned(workdir, digest, functools.partial(self._tuning.by_split, arrays))
        return digests

    def abstract(self) -> TrainState:
        return self._local_trainer.abstract(self._seeds)

    @property
    def _is_tuning(self) -> bool:
        return bool(self._tuning) and self.epoch >= self._settings.finetune.frozen_epochs

    def advance(self) -> list[Record]:
        """Trains up to the next validation, and gives a record for each epoch and seed.

        In fine-tuning it takes a few steps, and gives records only if they end an epoch.
        """
        train, first, frozen = (
            self._settings.train,
            self.epoch,
            self._settings.finetune.frozen_epochs,
        )
        last = min(frozen, train.epochs) if self._tuning else train.epochs
        count = (
            1
            if self._is_tuning
            else min(train.validate_every - first % train.validate_every, last - first)
        )
        began = time.perf_counter()
        before, (state, done, logs) = self._train(count)
        self.seconds = time.perf_counter() - began
        if self._is_tuning and not logs:
            self._current, self.steps = before, before.steps
            return []
        if done < count:
            what = "The weights" if np.isfinite(logs["loss"][done]).all() else "The loss"
            self.fault = f"{what} became non-finite in epoch {first + done + 1}"
        if not done:
            # Fine-tuning cannot undo its steps, so the last checkpoint stays.
            self._current = None if self._is_tuning else dataclasses.replace(before, latest=state)
            return []
        try:
            current, scores = self._validate(before, first + done, state)
        except NonFiniteScoresError:
            self.fault = f"The validation scores became non-finite in epoch {first + done}"
            return []
        self._current, self.epoch, self.steps = current, current.epoch, 0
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

    def _validate(
        self, before: Checkpoint, epoch: int, state: TrainState
    ) -> tuple[Checkpoint, list[Scores]]:
        weights, tuned = self.layout.collect_seeds((state.weights, state.tuned), len(self._seeds))
        before, features = dataclasses.replace(before, latest=state), None
        if self._tuning and self._is_tuning:
            features = functools.partial(self._tuning.features, split="val")
            if before.epoch == self._settings.finetune.frozen_epochs:
                # Those were only a start. The best of many would win by luck.
                unscored = [dataclasses.replace(one, score=None) for one in before.choices]
                before = dataclasses.replace(before, choices=unscored)
        return self._validator.advance(before, epoch, weights, tuned, features)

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
            return (
                self._tune(before)
                if self._is_tuning
                else (before, self._call(before.latest, count))
            )
        except jax.errors.JaxRuntimeError as error:
            if not is_out_of_memory(error):
                raise
            can_separate = self._trainer.together and len(self._seeds) > 1
            is_first_call = (self.epoch, self.steps) == self._first
            if not (can_separate and is_first_call and self._settings.train.seed_mode == "auto"):
                hint = "Lower config.train.batch_size in a new workdir"
                if can_separate:
                    hint = "Set config.train.seed_mode=in_turn"
                elif self._is_tuning:
                    hint = "Set config.finetune.remat, or finetune.micro_batches in a new workdir"
                raise InputError(
                    f"Training does not fit in the device's memory. {hint}."
                ) from error
        _LOG.info("The seeds do not fit in the device's memory together, so they take turns.")
        self._trainer = dataclasses.replace(self._trainer, together=False)
        self._take(self.layout)
        self._begin(self._load)
        return self._train(count)

    def _call(self, state: TrainState, count: int) -> Outcome:
        assert self._feed is not None
        trainer, seeds = self._trainer, self._placed_seeds
        # The backbone rests, so its arrays need not go through the compiled epochs.
        head, done, logs = self._feed.run_epochs(
            trainer, TrainState(*state[:2]), seeds, self.epoch, count
        )
        return self._settled(TrainState(*head[:2], *state[2:])), done, logs

    def _tune(self, before: Checkpoint) -> tuple[Checkpoint, Outcome]:
        """There are no logs while the epoch goes on."""
        assert self._tuning_feed
        trainer = dataclasses.replace(self._trainer, tuner=self._placed_tuner)
        count = min(STEPS_A_CALL, self.steps_an_epoch - before.steps)
        after = self._tuning_feed.take_steps(trainer, before, self._placed_seeds, count)
        is_sound = (
            bool(jax.device_get(all_finite((after.latest.weights, after.latest.tuned))))
            and np.isfinite(after.sums["loss"]).all()
        )
        if is_sound and after.steps < self.steps_an_epoch:
            return after, (after.latest, 0, {})
        images = len(self._data.features)
        logs = {name: np.array([sums]) / images for name, sums in after.sums.items()}
        return after, (self._settled(after.latest), int(is_sound), logs)

    def _settled(self, state: TrainState) -> TrainState:
        return self._trainer.before_scoring(state) if self._texts else state
