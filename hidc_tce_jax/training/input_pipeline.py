"""Gets the training examples to the devices: all at once, or a few batches at a time."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from feature_extraction.common.cores import usable_cores
from hidc_tce_jax.runs.train_state import TrainState
from hidc_tce_jax.training.devices import Layout
from hidc_tce_jax.training.trainer import Logs, Progress, Steps, TrainData, Trainer, all_finite

T = TypeVar("T")
# From the rows of some training images, and a seed for their augmentation, to a backbone's inputs.
InputReader = Callable[[np.ndarray, Sequence[int]], np.ndarray]

_MOST_BYTES_PER_CALL = 2**24  # Of streamed features. More is no faster.
# A signal waits for this many steps. But on a CPU each call must claim its memory anew, which
# takes a quarter as long as a step.
TUNING_STEPS_PER_CALL = 8


@dataclasses.dataclass(frozen=True)
class TrainingSet:
    """`scale` turns features into what the model takes, so no scaled copy of all is needed."""

    features: Float[np.ndarray, "images size"]
    seen_rows: Int[np.ndarray, " images"]
    scale: Callable[[np.ndarray], np.ndarray]
    batch_size: int

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.features) / self.batch_size)


class DevicePipeline:
    """Every device holds all the features, and the host has no part in an epoch."""

    def __init__(self, examples: TrainingSet, layout: Layout) -> None:
        data = examples.scale(examples.features), examples.seen_rows
        self.data = TrainData(*layout.put(data, seeded=False))

    def run_epochs(
        self, trainer: Trainer, state: TrainState, seeds: Array, first: int, count: int
    ) -> Progress:
        span = trainer.layout.put((np.int32(first), np.int32(count)), seeded=False)
        state, *report = trainer.run_epochs(state, seeds, *span, self.data)
        done, logs = jax.device_get(trainer.layout.collect(report))
        return Progress(state, int(done), logs)


class HostPipeline:
    """The host gathers the next batches while the devices work. They are the same batches.

    With `read_inputs`, they also have the backbone's inputs, so that it trains.
    """

    def __init__(
        self, examples: TrainingSet, steps_per_call: int, read_inputs: InputReader | None = None
    ) -> None:
        self._examples, self._read_inputs = examples, read_inputs
        self._steps_per_call = steps_per_call
        self._batches: Iterator[Any] = iter(())
        self._position: tuple[int, int] | None = None  # The epoch and step of the next batch.

    def run_epochs(
        self, trainer: Trainer, state: TrainState, seeds: Array, first: int, count: int
    ) -> Progress:
        steps, done, table = range(self._examples.steps_per_epoch), 0, []
        while done < count:
            after, sums = self.take_steps(trainer, state, seeds, first + done, steps)
            table.append(sums)
            if not all_finite((after, sums)):
                break
            state, done = after, done + 1
        images = len(self._examples.features)
        return Progress(state, done, jax.tree.map(lambda *rows: np.stack(rows) / images, *table))

    def take_steps(
        self, trainer: Trainer, state: TrainState, seeds: Array, epoch: int, steps: range
    ) -> tuple[TrainState, Logs]:
        """Takes some steps of an epoch, and returns the logs summed over their examples.

        It uses `state` up, unless the steps are the epoch's first.
        """
        layout = trainer.layout
        placed_epoch = layout.put(np.int32(epoch), seeded=False)
        if self._position != (epoch, steps.start):
            images = len(self._examples.features)
            begun, plan = trainer.begin_epoch(state, seeds, placed_epoch, images)
            host_seeds, plan = jax.device_get(layout.collect((seeds, plan)))
            self._batches = self._read(host_seeds, plan, steps.start)
            if steps.start == 0:  # Otherwise the run resumes, and the epoch had begun before.
                state = begun
        sums: Logs = {}
        for start in steps[:: self._steps_per_call]:
            count = layout.put(
                np.int32(min(self._steps_per_call, steps.stop - start)), seeded=False
            )
            batches = layout.put(next(self._batches), seeded=True)
            jax.block_until_ready(sums)  # Otherwise the host would queue the whole epoch.
            state, logs = trainer.take_steps(state, seeds, placed_epoch, count, batches)
            sums = optax.tree.add(sums, logs) if sums else logs
        self._position = epoch, steps.stop
        return state, jax.device_get(layout.collect(sums))

    def _read(self, seeds: Int[np.ndarray, " seeds"], plan: Steps, first: int) -> Iterator[Any]:
        """Yields each call's batches from step `first` on, with axes of seeds and of steps."""
        examples, size, end = self._examples, self._steps_per_call, self._examples.steps_per_epoch
        loaded = self._read_backbone_inputs(seeds, plan, first) if self._read_inputs else None
        for start in range(first, end, size):
            # The last batch repeats, unused, so that every call has one shape and one program.
            indices = np.arange(start, start + size).clip(max=end - 1)
            steps: Any = Steps(*(array[:, indices] for array in plan))
            features: Any = examples.features[steps.rows.ravel()]
            inputs = None
            if loaded is None:
                features = examples.scale(features)
            else:
                by_step = list(itertools.islice(loaded, size))
                inputs = np.stack([by_step[index - start] for index in indices], axis=1)
            features = features.reshape(*steps.rows.shape, -1)
            yield TrainData(features, examples.seen_rows[steps.rows], inputs), steps

    def _read_backbone_inputs(
        self, seeds: Int[np.ndarray, " seeds"], plan: Steps, first: int
    ) -> Iterator[np.ndarray]:
        def load(step: int) -> np.ndarray:
            assert self._read_inputs
            draws = zip(seeds.tolist(), plan.number[:, step].tolist(), strict=True)
            return np.stack(list(map(self._read_inputs, plan.rows[:, step], draws)))

        return read_ahead(load, range(first, self._examples.steps_per_epoch))


def feature_pipeline(
    examples: TrainingSet, layout: Layout, seeds: int, room: int
) -> DevicePipeline | HostPipeline:
    """Returns a pipeline that keeps at most `room` bytes of features on a device."""
    if examples.features.nbytes <= room:
        return DevicePipeline(examples, layout)
    # One call's batches are in use while the next call's arrive.
    room_per_seed = min(room // 2 // layout.seeds_per_device(seeds), _MOST_BYTES_PER_CALL)
    most_steps = max(room_per_seed // examples.features[: examples.batch_size].nbytes, 1)
    # Calls of even length leave the last one little to fill up.
    calls = math.ceil(examples.steps_per_epoch / most_steps)
    return HostPipeline(examples, math.ceil(examples.steps_per_epoch / calls))


def read_ahead(load: Callable[[int], T], indices: range) -> Iterator[T]:
    """Returns `map(load, indices)`, which Grain's threads work out ahead of its use."""
    import grain  # It is slow to import, and only fine-tuning needs it.

    threads = min(usable_cores(), 16)
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=threads)
    return iter(grain.MapDataset.source(indices).map(load).to_iter_dataset(options))
