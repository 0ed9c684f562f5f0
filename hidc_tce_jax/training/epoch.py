"""One epoch as one compiled program: shuffle, sample, compose and update, for every seed."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from hidc_tce_jax import sampling
from hidc_tce_jax.methods.contract import Batch
from hidc_tce_jax.settings import RunSettings
from hidc_tce_jax.training.models import Model, Weights, weights_of
from hidc_tce_jax.training.optimizer import Optimizer

Logs = dict[str, Array]

# Each use of randomness folds its own number, and then the epoch or step, into the seed's key.
# No key is carried along, so a resumed run draws what an unbroken one does.
_INITIAL_WEIGHTS, _SHUFFLE, _STEP, _EPOCH = range(4)


class TrainState(NamedTuple):
    weights: Weights
    optimizer: Any


class TrainData(NamedTuple):
    features: Float[Array, "images size"]
    seen_rows: Int[Array, " images"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Trainer:
    """`start` and `run_epoch` take and give arrays with a leading axis of seeds.

    Trainers that differ only in numbers share their compiled programs.
    """

    model: Model
    optimizer: Optimizer
    batch_size: int = dataclasses.field(metadata={"static": True})
    together: bool = dataclasses.field(metadata={"static": True})

    @classmethod
    def create(cls, model: Model, settings: RunSettings) -> "Trainer":
        groups = weights_of(model.network.outline).params
        optimizer = Optimizer.create(settings.optimizer, groups)
        # One seed keeps a CPU busy; an accelerator has room for many at once.
        mode = settings.train.seed_mode
        together = _has_accelerator() if mode == "auto" else mode == "together"
        return cls(model, optimizer, settings.train.batch_size, together)

    @jax.jit
    def start(self, seeds: Int[Array, " seeds"], fitted: dict[str, Any]) -> TrainState:
        """`fitted` is what the method's `fit` gave."""

        def start_one(seed: Int[Array, ""]) -> TrainState:
            params, buffers = self.model.initial_weights(_key(seed, _INITIAL_WEIGHTS, 0))
            return TrainState(Weights(params, buffers | fitted), self.optimizer.init(params))

        return _in_turn(start_one, seeds)

    def outline(self, seeds: Int[Array, " seeds"]) -> TrainState:
        """A state with shapes in place of arrays."""
        return jax.eval_shape(self.start, seeds, {})

    @jax.jit
    def run_epoch(
        self, state: TrainState, seeds: Int[Array, " seeds"], epoch: Int[Array, ""], data: TrainData
    ) -> tuple[TrainState, Logs, Bool[Array, " seeds"]]:
        """The new state, the epoch's mean logs, and whether all of both is finite."""
        one_seed = functools.partial(self._epoch, epoch=epoch, data=data)
        if self.together:
            return jax.vmap(one_seed)(state, seeds)
        return _in_turn(one_seed, state, seeds)

    def _epoch(
        self, state: TrainState, seed: Int[Array, ""], epoch: Int[Array, ""], data: TrainData
    ) -> tuple[TrainState, Logs, Bool[Array, ""]]:
        task, method = self.model.network.task, self.model.bind(state.weights)
        method.begin_epoch(epoch, _key(seed, _EPOCH, epoch))
        state = state._replace(weights=weights_of(method))
        sample = method.sampler(task)

        count = len(data.features)
        rows, masks = sampling.shuffled_batches(
            _key(seed, _SHUFFLE, epoch), count, min(self.batch_size, count)
        )
        steps = epoch * len(rows) + jnp.arange(len(rows))

        def step(state: TrainState, inputs: tuple[Array, Array, Array]) -> tuple[TrainState, Logs]:
            own_rows, mask, number = inputs
            seen_rows = data.seen_rows[own_rows]
            attributes, objects = jnp.asarray(task.seen_pairs)[seen_rows].T
            batch = Batch(data.features[own_rows], attributes, objects, seen_rows, mask)
            return self._update(state, batch, sample(_key(seed, _STEP, number), batch), epoch)

        state, logs = jax.lax.scan(step, state, (rows, masks, steps))
        logs = {name: jnp.sum(values * masks.sum(axis=1)) / count for name, values in logs.items()}
        finite = [jnp.isfinite(leaf).all() for leaf in jax.tree.leaves((state, logs))]
        return state, logs, jnp.stack(finite).all()

    def _update(
        self, state: TrainState, batch: Batch, draws: Any, epoch: Int[Array, ""]
    ) -> tuple[TrainState, Logs]:
        def objective(params: dict[Any, Any]) -> tuple[Array, tuple[Logs, dict[Any, Any]]]:
            method = self.model.bind(state.weights._replace(params=params))
            loss = method.loss(batch, draws)
            terms = {f"loss.{name}": _mean(term, batch.mask) for name, term in loss.terms.items()}
            total = jnp.stack(list(terms.values())).sum()
            statistics = {name: _mean(value, batch.mask) for name, value in loss.statistics.items()}
            return total, ({"loss": total, **terms, **statistics}, weights_of(method).buffers)

        gradients, (logs, buffers) = jax.grad(objective, has_aux=True)(state.weights.params)
        params, optimizer = self.optimizer.step(
            state.weights.params, gradients, state.optimizer, epoch
        )
        return TrainState(Weights(params, buffers), optimizer), logs


def _has_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def _in_turn(function: Callable[..., Any], *seeded: Any) -> Any:
    return jax.lax.map(lambda own: function(*own), seeded)


def _key(seed: Int[Array, ""], use: int, number: int | Int[Array, ""]) -> PRNGKeyArray:
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), use), number)


def _mean(values: Array, mask: Bool[Array, " batch"]) -> Float[Array, ""]:
    return jnp.broadcast_to(values, mask.shape).astype(jnp.float32).mean(where=mask)
