"""Epochs as one compiled program: shuffle, sample, compose and update, for every seed."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from feature_extraction.common.compiling import jit_for_backend
from feature_extraction.soft_prompts import PromptReader
from hidc_tce_jax import sampling
from hidc_tce_jax.layers import BFLOAT16
from hidc_tce_jax.methods.contract import Batch
from hidc_tce_jax.runs.checkpoints import TrainState
from hidc_tce_jax.scoring.scorer import Scorer, Weights, weights_of
from hidc_tce_jax.settings import RunSettings
from hidc_tce_jax.training import devices
from hidc_tce_jax.training.devices import Layout
from hidc_tce_jax.training.optimizer import Optimizer
from hidc_tce_jax.training.tuner import Tuner

Logs = dict[str, Array]

# Each use of randomness folds its own number, and then the epoch or step, into the seed's key.
# No key is carried along, so a resumed run draws what an unbroken one does.
_INITIAL_WEIGHTS, _SHUFFLE, _STEP, _EPOCH, _ADAPTERS, _BACKBONE_STEP = range(6)
_STATIC = {"static": True}
_PRECISIONS = {"float32": "highest", "tensorfloat32": "high", "bfloat16": BFLOAT16}


class TrainData(NamedTuple):
    features: Float[Array, "*seeds images size"]
    seen_rows: Int[Array, "*seeds images"]
    # For a `Tuner`: pixels, or the frozen blocks' output. The features are then not yet scaled.
    inputs: Any = None


class Steps(NamedTuple):
    rows: Int[Array, "*steps batch"]  # In the `TrainData` that goes with them.
    mask: Bool[Array, "*steps batch"]
    number: Int[Array, "*steps"]  # Counted from the start of the run.


class Progress(NamedTuple):
    state: TrainState  # After the last epoch that was finite.
    epochs: Int[Array, ""]  # How many were. If fewer than asked for, the next one was not.
    logs: dict[str, Float[Array, "most_epochs seeds"]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Trainer:
    """Its compiled methods take and give arrays with a leading axis of seeds.

    Trainers that differ only in numbers share their compiled programs.
    """

    model: Scorer
    optimizer: Optimizer
    batch_size: int = dataclasses.field(metadata=_STATIC)
    most_epochs: int = dataclasses.field(metadata=_STATIC)  # In one call.
    precision: str = dataclasses.field(metadata=_STATIC)
    together: bool = dataclasses.field(metadata=_STATIC)
    layout: Layout = dataclasses.field(metadata=_STATIC, default_factory=Layout)
    pair_weights: Float[np.ndarray | Array, " seen"] | None = None  # Of their images' losses.
    # Frozen weights: all seeds share them, and no checkpoint has them.
    texts: PromptReader | None = None
    tuner: Tuner | None = None

    @classmethod
    def create(cls, model: Scorer, settings: RunSettings) -> "Trainer":
        train, groups = settings.train, weights_of(model.network.abstract).params
        optimizer = Optimizer.create(settings.optimizer, groups)
        # One seed keeps a CPU busy; an accelerator has room for many at once.
        mode = train.seed_mode
        together = devices.has_accelerator() if mode == "auto" else mode == "together"
        return cls(
            model, optimizer, train.batch_size, train.validate_every, train.precision, together
        )

    def balanced(self, seen_rows: Int[np.ndarray, " images"], power: float) -> "Trainer":
        """Weighs an image by its pair's count to the power of -`power`, and by 1 on average."""
        if not power:
            return self
        counts = np.bincount(seen_rows, minlength=len(self.model.network.task.seen_pairs))
        weights = np.maximum(counts / counts[counts > 0].min(), 1) ** -power
        weights /= weights[seen_rows].mean()
        return dataclasses.replace(self, pair_weights=weights.astype(np.float32))

    @jax.jit
    def start(self, seeds: Int[Array, " seeds"], fitted: dict[str, Any]) -> TrainState:
        """`fitted` is what the method's `fit` gave."""

        def start_one(seed: Int[Array, ""]) -> TrainState:
            drawn = self.model.initial_weights(_key(seed, _INITIAL_WEIGHTS, 0))
            weights = Weights(*({k: fitted.get(k, v) for k, v in own.items()} for own in drawn))
            state = TrainState(weights, self.optimizer.init(weights.params))
            if not self.tuner:
                return state
            tuned = self.tuner.first_arrays(_key(seed, _ADAPTERS, 0))
            return state._replace(tuned=tuned, tuned_optimizer=self.tuner.optimizer.init(tuned))

        return _in_turn(start_one, seeds)

    def abstract(self, seeds: Int[Array, " seeds"]) -> TrainState:
        """A state with shapes in place of arrays."""
        return jax.eval_shape(self.start, seeds, {})

    def has_large_products(self) -> bool:
        return bool(self.texts or self.tuner) or self.model.network.kind.has_large_products

    @jit_for_backend(large_products=has_large_products, donate_argnames="state")
    def run_epochs(
        self,
        state: TrainState,
        seeds: Int[Array, " seeds"],
        first: Int[Array, ""],
        count: Int[Array, ""],
        data: TrainData,
    ) -> Progress:
        """Up to `most_epochs` epochs. The state is donated, so the caller cannot use it again."""

        def advance(carry: tuple[Progress, Array]) -> tuple[Progress, Array]:
            (before, done, table), _ = carry
            after, logs = self._run_epoch(before, seeds, first + done, data)
            after, finite = keep_if_finite(before, after, logs)
            table = {name: table[name].at[done].set(logs[name]) for name in logs}
            return Progress(after, done + finite, table), finite

        _, logs = jax.eval_shape(Trainer._run_epoch, self, state, seeds, first, data)
        table = {name: jnp.zeros((self.most_epochs, len(seeds))) for name in logs}
        progress, _ = jax.lax.while_loop(
            lambda carry: carry[1] & (carry[0].epochs < count),
            advance,
            (Progress(state, jnp.int32(0), table), jnp.bool(True)),
        )
        return progress

    @jax.jit  # So that it is traced once, for its shapes and for the loop.
    def _run_epoch(
        self, state: TrainState, seeds: Int[Array, " seeds"], epoch: Int[Array, ""], data: TrainData
    ) -> tuple[TrainState, Logs]:
        def one_seed(state: TrainState, seed: Array, data: TrainData) -> tuple[TrainState, Logs]:
            state, steps = self.begin_epoch(state, seed, epoch, len(data.features))
            state, sums = self.take_steps(state, seed, epoch, steps, data)
            return state, {name: total / len(data.features) for name, total in sums.items()}

        return self.each_seed(one_seed, state, seeds, data=data)

    @jit_for_backend(large_products=True, donate_argnames="state")
    def before_scoring(self, state: TrainState) -> TrainState:
        def one_seed(state: TrainState) -> TrainState:
            method = self.model.bind(state.weights, self.texts)
            method.before_scoring()
            return state._replace(weights=weights_of(method))

        return dataclasses.replace(self, precision="float32").each_seed(one_seed, state)

    def each_seed(self, function: Callable[..., Any], *seeded: Any, **shared: Any) -> Any:
        """Maps a function of one seed over all, on their devices and at the run's precision."""

        def mapped(*seeded: Any, **shared: Any) -> Any:
            one_seed = functools.partial(function, **shared)
            return jax.vmap(one_seed)(*seeded) if self.together else _in_turn(one_seed, *seeded)

        with jax.default_matmul_precision(_PRECISIONS[self.precision]):
            return self.layout.over_seeds(mapped, *seeded, **shared)

    def begin_epoch(
        self, state: TrainState, seed: Int[Array, ""], epoch: Int[Array, ""], images: int
    ) -> tuple[TrainState, Steps]:
        """For one seed: the method's own update, and the epoch's shuffled batches."""
        method = self.model.bind(state.weights)
        method.begin_epoch(epoch, _key(seed, _EPOCH, epoch))
        rows, masks = sampling.shuffled_batches(
            _key(seed, _SHUFFLE, epoch), images, min(self.batch_size, images)
        )
        steps = Steps(rows, masks, epoch * len(rows) + jnp.arange(len(rows)))
        return state._replace(weights=weights_of(method)), steps

    def take_steps(
        self,
        state: TrainState,
        seed: Int[Array, ""],
        epoch: Int[Array, ""],
        steps: Steps,
        data: TrainData,
    ) -> tuple[TrainState, Logs]:
        """For one seed: the state after the steps, and the logs summed over their examples."""
        task = self.model.network.task
        sample = self.model.bind(state.weights).sampler(task)

        def take(state: TrainState, step: Steps) -> tuple[TrainState, Logs]:
            rows, mask = self.layout.over_batch((step.rows, step.mask))
            seen_rows = data.seen_rows[rows]
            cells = jnp.asarray(task.seen_pairs)[seen_rows]
            batch = Batch(data.features[rows], cells[:, 0], cells[:, -1], seen_rows, mask, cells)
            batch = self.layout.over_batch(batch)
            draws = sample(_key(seed, _STEP, step.number), batch)
            if data.inputs is None:
                return self._update(state, batch, draws, epoch)
            inputs = self.layout.over_batch(data.inputs[rows])
            return self._tune(state, batch, draws, epoch, inputs, seed, step.number)

        state, logs = jax.lax.scan(take, state, steps)
        sizes = steps.mask.sum(axis=1)
        return state, {name: jnp.sum(values * sizes) for name, values in logs.items()}

    def _update(
        self, state: TrainState, batch: Batch, draws: Any, epoch: Int[Array, ""]
    ) -> tuple[TrainState, Logs]:
        params, buffers = state.weights
        gradients, (logs, buffers) = jax.grad(self._loss, has_aux=True)(
            params, buffers, batch, draws
        )
        params, optimizer = self.optimizer.step(params, gradients, state.optimizer, epoch)
        return state._replace(weights=Weights(params, buffers), optimizer=optimizer), logs

    def _tune(
        self,
        state: TrainState,
        batch: Batch,
        draws: Any,
        epoch: Int[Array, ""],
        inputs: Array,
        seed: Int[Array, ""],
        step: Int[Array, ""],
    ) -> tuple[TrainState, Logs]:
        """`_update`, with the backbone in the step."""
        assert self.tuner
        (params, buffers), tuner = state.weights, self.tuner

        def objective(params: Any, tuned: Any) -> Any:
            found = tuner.features(tuned, inputs, batch.features, _key(seed, _BACKBONE_STEP, step))
            return self._loss(params, buffers, batch._replace(features=tuner.scaled(found)), draws)

        gradients, (logs, buffers) = jax.grad(objective, (0, 1), has_aux=True)(params, state.tuned)
        factor = tuner.rate_factor(step)
        params, optimizer = self.optimizer.step(
            params, gradients[0], state.optimizer, epoch, factor
        )
        backbone = tuner.optimizer.step(
            state.tuned, gradients[1], state.tuned_optimizer, epoch - tuner.first_epoch, factor
        )
        return TrainState(Weights(params, buffers), optimizer, *backbone), logs

    def _loss(
        self, params: dict[Any, Any], buffers: dict[Any, Any], batch: Batch, draws: Any
    ) -> tuple[Array, tuple[Logs, dict[Any, Any]]]:
        """With the logs, and the buffers as the method left them."""
        weights = (
            1 if self.pair_weights is None else jnp.asarray(self.pair_weights)[batch.seen_rows]
        )
        method = self.model.bind(Weights(params, buffers), self.texts)
        loss = method.loss(batch, draws)
        terms = {
            # A scalar term belongs to no image.
            f"loss.{name}": _mean(term * weights if term.ndim else term, batch.mask)
            for name, term in loss.terms.items()
        }
        total = jnp.stack(list(terms.values())).sum()
        statistics = {name: _mean(value, batch.mask) for name, value in loss.statistics.items()}
        return total, ({"loss": total, **terms, **statistics}, weights_of(method).buffers)


@jax.jit
def all_finite(tree: Any) -> Bool[Array, ""]:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


def keep_if_finite(
    before: TrainState, after: TrainState, logs: Logs
) -> tuple[TrainState, Bool[Array, ""]]:
    """Undoes an epoch for all seeds if it left a NaN or an infinity in any."""
    finite = all_finite((after, logs))
    return jax.tree.map(functools.partial(jnp.where, finite), after, before), finite


def _in_turn(function: Callable[..., Any], *seeded: Any) -> Any:
    return jax.lax.map(lambda one_seed: function(*one_seed), seeded)


def _key(seed: Int[Array, ""], use: int, number: int | Int[Array, ""]) -> PRNGKeyArray:
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), use), number)


def _mean(values: Array, mask: Bool[Array, " batch"]) -> Float[Array, ""]:
    return jnp.broadcast_to(values, mask.shape).astype(jnp.float32).mean(where=mask)
