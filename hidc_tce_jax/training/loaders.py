"""Gets the training features to the devices: all at once, or a few steps' worth at a time."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from feature_extraction.common.compiling import tuned_jit
from hidc_tce_jax.runs.checkpoints import TrainState
from hidc_tce_jax.training.devices import Layout
from hidc_tce_jax.training.epoch import Logs, Steps, TrainData, Trainer, keep_if_finite

# What `Progress` holds, with all but the state on the host.
Outcome = tuple[TrainState, int, dict[str, Float[np.ndarray, "epochs seeds"]]]
# Larger parts are no faster.
_MOST_BYTES_PER_PART = 2**24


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
            arrays = features, data.seen_rows[wanted], masks[part], numbers[part]
            placed = layout.put(arrays, seeded=True)
            jax.block_until_ready(sums)  # Or the host would queue the whole epoch's features.
            state, part_sums = _take_steps(trainer, state, seeds, epoch, *placed)
            sums = part_sums if sums is None else _add(sums, part_sums)
        return _finish(before, state, sums, len(data.features))


@functools.partial(jax.jit, static_argnames="images")
def _begin(
    trainer: Trainer, state: TrainState, seeds: Array, epoch: Int[Array, ""], images: int
) -> tuple[TrainState, Steps]:
    begin = functools.partial(trainer.begin_epoch, epoch=epoch, images=images)
    return trainer.each_seed(begin, state, seeds)


@tuned_jit(large_products=Trainer.has_large_products, donate_argnames="state")
def _take_steps(
    trainer: Trainer,
    state: TrainState,
    seeds: Int[Array, " seeds"],
    epoch: Int[Array, ""],
    features: Float[Array, "seeds rows size"],
    seen_rows: Int[Array, "seeds rows"],
    masks: Bool[Array, "seeds steps batch"],
    numbers: Int[Array, "seeds steps"],
) -> tuple[TrainState, Logs]:
    def one_seed(
        state: TrainState, seed: Array, data: TrainData, mask: Array, number: Array
    ) -> tuple[TrainState, Logs]:
        in_order = jnp.arange(mask.size).reshape(mask.shape)
        return trainer.take_steps(state, seed, epoch, Steps(in_order, mask, number), data)

    return trainer.each_seed(one_seed, state, seeds, TrainData(features, seen_rows), masks, numbers)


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
