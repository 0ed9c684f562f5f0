"""Gets the training features to the devices: all at once, or a few steps' worth at a time."""

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from feature_extraction.common.compiling import jit_for_backend
from hidc_tce_jax.runs.checkpoints import Checkpoint, TrainState
from hidc_tce_jax.training.devices import Layout
from hidc_tce_jax.training.epoch import Logs, Steps, TrainData, Trainer, keep_if_finite
from hidc_tce_jax.training.tuning_data import TuningData, read_ahead

# What `Progress` holds, with all but the state on the host.
Outcome = tuple[TrainState, int, dict[str, Float[np.ndarray, "epochs seeds"]]]
# Larger parts are no faster.
_MOST_BYTES_PER_PART = 2**24
# In fine-tuning. A signal waits for as many, but on a CPU each call must claim its memory anew,
# which takes a quarter as long as a step.
STEPS_A_CALL = 8


@dataclasses.dataclass(frozen=True)
class HostData:
    """`scale` turns features into what the model takes, so no scaled copy of all is needed."""

    features: Float[np.ndarray, "images size"]
    seen_rows: Int[np.ndarray, " images"]
    scale: Callable[[np.ndarray], np.ndarray]


class DeviceLoader:
    """Every device holds all the features, and the host has no part in an epoch."""

    def __init__(self, data: HostData, layout: Layout) -> None:
        arrays = layout.put((data.scale(data.features), data.seen_rows), seeded=False)
        self.data = TrainData(*arrays)

    def run_epochs(
        self, trainer: Trainer, state: TrainState, seeds: Array, first: int, count: int
    ) -> Outcome:
        span = trainer.layout.put((np.int32(first), np.int32(count)), seeded=False)
        state, *report = trainer.run_epochs(state, seeds, *span, self.data)
        done, logs = jax.device_get(trainer.layout.collect(report))
        return state, int(done), logs


class HostLoader:
    """The host gathers the next steps' rows while the devices work. The batches are the same."""

    def __init__(self, data: HostData, room: int) -> None:
        self._data = data
        self._part_bytes = room // 2  # One part is in use while the next arrives.

    def run_epochs(
        self, trainer: Trainer, state: TrainState, seeds: Array, first: int, count: int
    ) -> Outcome:
        done, table = 0, []
        while done < count:
            epoch = trainer.layout.put(np.int32(first + done), seeded=False)
            state, *report = self._run_epoch(trainer, state, seeds, epoch)
            logs, finite = jax.device_get(trainer.layout.collect(report))
            table.append(logs)
            if not finite:
                break
            done += 1
        return state, done, jax.tree.map(lambda *rows: np.stack(rows), *table)

    def _run_epoch(
        self, trainer: Trainer, before: TrainState, seeds: Array, epoch: Int[Array, ""]
    ) -> tuple[TrainState, Logs, Bool[Array, ""]]:
        data, layout = self._data, trainer.layout
        state, planned = _begin(trainer, before, seeds, epoch, len(data.features))
        rows, masks, numbers = jax.device_get(layout.collect(tuple(planned)))
        seeds_held = len(rows) // (len(layout.devices) if layout.split == "seeds" else 1)
        batch_bytes = rows.shape[2] * data.features[0].nbytes
        length = max(1, min(self._part_bytes // seeds_held, _MOST_BYTES_PER_PART) // batch_bytes)
        sums = None
        for start in range(0, rows.shape[1], length):
            part = np.s_[:, start : start + length]
            wanted = rows[part].reshape(len(rows), -1)
            features = data.scale(data.features[wanted.ravel()]).reshape(*wanted.shape, -1)
            arrays: Any = features, data.seen_rows[wanted], masks[part], numbers[part]
            placed = layout.put((TrainData(*arrays[:2]), *arrays[2:]), seeded=True)
            jax.block_until_ready(sums)  # Or the host would queue the whole epoch's features.
            state, part_sums = _take_steps(trainer, state, seeds, epoch, *placed)
            sums = part_sums if sums is None else _add(sums, part_sums)
        return _finish(before, state, sums, len(data.features))


class TuningLoader:
    """Feeds a fine-tuned epoch a few steps at a time, so that it can be saved within one."""

    def __init__(self, data: HostData, tuning: TuningData) -> None:
        self._data, self._tuning = data, tuning
        self._batches: Iterator[Any] = iter(())
        self._next: tuple[int, int] | None = None  # The epoch and step that it will give.

    def take_steps(
        self, trainer: Trainer, before: Checkpoint, seeds: Array, count: int
    ) -> Checkpoint:
        """The result's `sums` are not yet divided by the number of images."""
        state, layout = before.latest, trainer.layout
        epoch = layout.put(np.int32(before.epoch), seeded=False)
        if self._next != (before.epoch, before.steps):
            begun, planned = _begin(trainer, state, seeds, epoch, len(self._data.features))
            state = state if before.steps else begun
            own_seeds, planned = jax.device_get(layout.collect((seeds, planned)))
            self._batches = self._read(own_seeds, planned, before.steps)
        sums = {name: np.array(values, np.float32) for name, values in before.sums.items()}
        batches = list(itertools.islice(self._batches, count))
        batches += batches[-1:] * (STEPS_A_CALL - count)  # Not taken: one shape, one program.
        stacked = jax.tree.map(lambda *steps: np.stack(steps, axis=1), *batches)
        taken = layout.put(np.int32(count), seeded=False)
        state, logs = _tune(trainer, state, seeds, epoch, taken, *layout.put(stacked, seeded=True))
        for name, values in jax.device_get(layout.collect(logs)).items():
            sums[name] = sums.get(name, 0) + values[: len(before.choices)]
        self._next = before.epoch, before.steps + count
        listed = {name: values.tolist() for name, values in sums.items()}
        return dataclasses.replace(before, latest=state, steps=self._next[1], sums=listed)

    def _read(self, seeds: Int[np.ndarray, " seeds"], planned: Any, done: int) -> Iterator[Any]:
        rows, masks, numbers = planned

        def load(ahead: int) -> Any:
            step, data = done + ahead, self._data
            inputs = [
                self._tuning.inputs("train", own, (seed, number))
                for seed, own, number in zip(
                    seeds.tolist(), rows[:, step], numbers[:, step].tolist(), strict=True
                )
            ]
            batch = TrainData(
                data.features[rows[:, step]], data.seen_rows[rows[:, step]], np.stack(inputs)
            )
            return batch, masks[:, step, None], numbers[:, step, None]

        return read_ahead(rows.shape[1] - done, load)


@functools.partial(jax.jit, static_argnames="images")
def _begin(
    trainer: Trainer, state: TrainState, seeds: Array, epoch: Int[Array, ""], images: int
) -> tuple[TrainState, Steps]:
    begin = functools.partial(trainer.begin_epoch, epoch=epoch, images=images)
    return trainer.each_seed(begin, state, seeds)


@jit_for_backend(large_products=Trainer.has_large_products, donate_argnames="state")
def _take_steps(
    trainer: Trainer,
    state: TrainState,
    seeds: Int[Array, " seeds"],
    epoch: Int[Array, ""],
    data: TrainData,
    masks: Bool[Array, "seeds steps batch"],
    numbers: Int[Array, "seeds steps"],
) -> tuple[TrainState, Logs]:
    def one_seed(
        state: TrainState, seed: Array, data: TrainData, mask: Array, number: Array
    ) -> tuple[TrainState, Logs]:
        in_order = jnp.arange(mask.size).reshape(mask.shape)
        return trainer.take_steps(state, seed, epoch, Steps(in_order, mask, number), data)

    return trainer.each_seed(one_seed, state, seeds, data, masks, numbers)


@jit_for_backend(large_products=True, donate_argnames="state")
def _tune(
    trainer: Trainer,
    state: TrainState,
    seeds: Int[Array, " seeds"],
    epoch: Int[Array, ""],
    count: Int[Array, ""],
    *batches: Any,
) -> tuple[TrainState, Logs]:
    """The first `count` of the batches, which have an axis of steps after that of the seeds."""

    @jax.jit  # So that it is traced once, for its shapes and for the loop.
    def take(step: Array, state: TrainState) -> tuple[TrainState, Logs]:
        batch = jax.tree.map(lambda x: x[:, step], batches)
        return inspect.unwrap(_take_steps)(trainer, state, seeds, epoch, *batch)

    def add_step(step: Array, so_far: tuple[TrainState, Logs]) -> tuple[TrainState, Logs]:
        state, logs = take(step, so_far[0])
        return state, _add(so_far[1], logs)

    sums = jax.tree.map(jnp.zeros_like, jax.eval_shape(take, count, state)[1])
    return jax.lax.fori_loop(0, count, add_step, (state, sums))


@jax.jit
def _add(first: Logs, second: Logs) -> Logs:
    return jax.tree.map(jnp.add, first, second)


@functools.partial(jax.jit, static_argnames="images", donate_argnames="after")
def _finish(
    before: TrainState, after: TrainState, sums: Logs, images: int
) -> tuple[TrainState, Logs, Bool[Array, ""]]:
    logs = {name: total / images for name, total in sums.items()}
    state, finite = keep_if_finite(before, after, logs)
    return state, logs, finite
