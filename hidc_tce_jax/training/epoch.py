"""One epoch as one compiled program: shuffle, sample, compose and update, for every seed."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from hidc_tce_jax import sampling
from hidc_tce_jax.methods.contract import Batch
from hidc_tce_jax.settings import RunSettings
from hidc_tce_jax.training.models import Model, Weights, weights_of
from hidc_tce_jax.training.optimizer import make_optimizer

Logs = dict[str, Array]

# Each use of randomness folds its own number, and then the epoch or step, into the seed's key.
# No key is carried along, so a resumed run draws what an unbroken one does.
_INITIAL_WEIGHTS, _SHUFFLE, _STEP = range(3)


class TrainState(NamedTuple):
    weights: Weights
    optimizer: Any


class TrainData(NamedTuple):
    features: Float[Array, "images size"]
    seen_rows: Int[Array, " images"]


class Trainer:
    """`start` and `run_epoch` take and give arrays with a leading axis of seeds."""

    def __init__(self, model: Model, settings: RunSettings, vectorise: bool | None = None) -> None:
        self._model = model
        self._batch_size = settings.train.batch_size
        self._optimizer = make_optimizer(settings.optimizer)
        self._sample = model.outline.sampler(model.task)
        # One seed keeps a CPU busy; an accelerator has room for all of them at once.
        self._vectorise = jax.default_backend() != "cpu" if vectorise is None else vectorise
        self.start = jax.jit(functools.partial(self._over_seeds, self._start))
        self.run_epoch = jax.jit(self._run_epoch)

    def _over_seeds(self, function: Callable[..., Any], *seeded: Any) -> Any:
        if self._vectorise:
            return jax.vmap(function)(*seeded)
        return jax.lax.map(lambda own: function(*own), seeded)

    def _start(self, seed: Int[Array, ""]) -> TrainState:
        weights = self._model.initial_weights(_key(seed, _INITIAL_WEIGHTS, 0))
        return TrainState(weights, self._optimizer.init(weights.params))

    def _run_epoch(
        self, state: TrainState, seeds: Int[Array, " seeds"], epoch: Int[Array, ""], data: TrainData
    ) -> tuple[TrainState, Logs, Bool[Array, " seeds"]]:
        """The new state, the epoch's mean logs, and whether all of both is finite."""
        return self._over_seeds(
            functools.partial(self._epoch, epoch=epoch, data=data), state, seeds
        )

    def _epoch(
        self, state: TrainState, seed: Int[Array, ""], epoch: Int[Array, ""], data: TrainData
    ) -> tuple[TrainState, Logs, Bool[Array, ""]]:
        count = len(data.features)
        rows, masks = sampling.shuffled_batches(
            _key(seed, _SHUFFLE, epoch), count, min(self._batch_size, count)
        )
        steps = epoch * len(rows) + jnp.arange(len(rows))

        def step(state: TrainState, inputs: tuple[Array, Array, Array]) -> tuple[TrainState, Logs]:
            own_rows, mask, number = inputs
            seen_rows = data.seen_rows[own_rows]
            attributes, objects = jnp.asarray(self._model.task.seen_pairs)[seen_rows].T
            batch = Batch(data.features[own_rows], attributes, objects, seen_rows, mask)
            return self._update(state, batch, _key(seed, _STEP, number))

        state, logs = jax.lax.scan(step, state, (rows, masks, steps))
        logs = {name: jnp.sum(values * masks.sum(axis=1)) / count for name, values in logs.items()}
        finite = [jnp.isfinite(leaf).all() for leaf in jax.tree.leaves((state, logs))]
        return state, logs, jnp.stack(finite).all()

    def _update(
        self, state: TrainState, batch: Batch, key: PRNGKeyArray
    ) -> tuple[TrainState, Logs]:
        draws = self._sample(key, batch)

        def objective(params: dict[Any, Any]) -> tuple[Array, tuple[Logs, dict[Any, Any]]]:
            method = self._model.bind(state.weights._replace(params=params))
            loss = method.loss(batch, draws)
            terms = {f"loss.{name}": _mean(term, batch.mask) for name, term in loss.terms.items()}
            total = jnp.stack(list(terms.values())).sum()
            statistics = {name: _mean(value, batch.mask) for name, value in loss.statistics.items()}
            return total, ({"loss": total, **terms, **statistics}, weights_of(method).buffers)

        params = state.weights.params
        gradients, (logs, buffers) = jax.grad(objective, has_aux=True)(params)
        updates, optimizer = self._optimizer.update(gradients, state.optimizer, params)
        return TrainState(Weights(optax.apply_updates(params, updates), buffers), optimizer), logs


def _key(seed: Int[Array, ""], use: int, number: int | Int[Array, ""]) -> PRNGKeyArray:
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), use), number)


def _mean(values: Array, mask: Bool[Array, " batch"]) -> Float[Array, ""]:
    return jnp.broadcast_to(values, mask.shape).astype(jnp.float32).mean(where=mask)
