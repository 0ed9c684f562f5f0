"""The compiled part of training: one step, and whole epochs of steps for every seed."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from feature_extraction.common.compilation import jit_for_backend
from feature_extraction.soft_prompts import PromptReader
from hidc_tce_jax import sampling
from hidc_tce_jax.layers import multiply_in_bfloat16
from hidc_tce_jax.methods.contract import Batch, Sampler
from hidc_tce_jax.runs.train_state import BACKBONE, METHOD, TrainState
from hidc_tce_jax.scoring.scorer import Scorer, Weights, weights_of
from hidc_tce_jax.settings import RunSettings
from hidc_tce_jax.training import devices
from hidc_tce_jax.training.devices import Layout
from hidc_tce_jax.training.optimizer import Optimizer
from hidc_tce_jax.training.trainable_blocks import TrainableBlocks

Logs = dict[str, Any]  # Arrays, by the name of a loss term or a statistic.

# Each use of randomness folds its own number, and then the epoch or step, into the seed's key.
# No key is carried along, so a resumed run draws what an unbroken one does.
_INITIAL_WEIGHTS, _SHUFFLE, _STEP, _EPOCH, _ADAPTERS, _BACKBONE_STEP = range(6)
_STATIC = {"static": True}
# On an accelerator these reach every matrix product, but no convolution. A CPU ignores them.
_PRECISIONS = {"float32": "highest", "tensorfloat32": "high", "bfloat16": "BF16_BF16_F32"}


class TrainData(NamedTuple):
    """Training examples: all of them, or those of some batches."""

    features: Float[Array, "*examples size"]
    seen_rows: Int[Array, "*examples"]
    # Pixels or the frozen blocks' output, if the backbone trains. The features are then unscaled.
    backbone_inputs: Any = None


class Steps(NamedTuple):
    """The batches of an epoch, in their order."""

    rows: Int[Array, "*steps batch"]
    mask: Bool[Array, "*steps batch"]
    number: Int[Array, "*steps"]  # It counts from the start of the run.


class Progress(NamedTuple):
    """What a call of several epochs has done."""

    state: TrainState  # After the last epoch that was finite.
    epochs: Any  # How many were finite. If that is fewer than were asked for, the next was not.
    logs: Logs  # The means, with a row for each epoch and a column for each seed.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Trainer:
    """Trains several seeds. Its public methods take and return arrays with a first axis of seeds.

    Trainers that differ only in numbers share their compiled programs.
    """

    model: Scorer
    optimizer: Optimizer
    batch_size: int = dataclasses.field(metadata=_STATIC)
    most_epochs: int = dataclasses.field(metadata=_STATIC)  # In one call.
    precision: str = dataclasses.field(metadata=_STATIC)
    together: bool = dataclasses.field(metadata=_STATIC)  # Whether the seeds run under vmap.
    layout: Layout = dataclasses.field(metadata=_STATIC, default_factory=Layout)
    pair_weights: Float[np.ndarray | Array, " seen"] | None = None  # For their images' losses.
    # These hold pretrained weights, which all seeds share and no checkpoint has.
    texts: PromptReader | None = None
    blocks: TrainableBlocks | None = None

    @classmethod
    def create(cls, model: Scorer, settings: RunSettings) -> "Trainer":
        train = settings.train
        optimizer = Optimizer.create(settings.optimizer, model.abstract_weights().params)
        # One seed keeps a CPU busy; an accelerator has room for many at once.
        mode = train.seed_mode
        together = devices.has_accelerator() if mode == "auto" else mode == "together"
        return cls(
            model, optimizer, train.batch_size, train.validate_every, train.precision, together
        )

    def balanced(self, seen_rows: Int[np.ndarray, " images"], power: float) -> "Trainer":
        """Returns a trainer that weighs an image by its pair's count to the power of -`power`."""
        if not power:
            return self
        counts = np.bincount(seen_rows, minlength=len(self.model.network.task.seen_pairs))
        weights = np.maximum(counts / counts[counts > 0].min(), 1) ** -power
        weights /= weights[seen_rows].mean()
        return dataclasses.replace(self, pair_weights=weights.astype(np.float32))

    def placed(self, layout: Layout) -> "Trainer":
        """Returns a trainer that runs on the layout's devices, which get its pretrained weights."""
        texts, blocks = layout.put((self.texts, self.blocks), seeded=False)
        return dataclasses.replace(self, layout=layout, texts=texts, blocks=blocks)

    def has_large_products(self) -> bool:
        return bool(self.texts) or self.model.network.kind.has_large_products

    @jax.jit
    def start(self, seeds: Int[Array, " seeds"], fitted: dict[str, Any]) -> TrainState:
        """Returns the first state. `fitted`, from the method's `fit`, replaces random values."""

        def one_seed(seed: Int[Array, ""]) -> TrainState:
            drawn = self.model.initial_weights(_key(seed, _INITIAL_WEIGHTS, 0))
            weights = Weights(*({k: fitted.get(k, v) for k, v in tree.items()} for tree in drawn))
            backbone = self.blocks.first_arrays(_key(seed, _ADAPTERS, 0)) if self.blocks else None
            state = TrainState.create(weights, backbone)
            return state._replace(opt_state=self.optimizer.init(state.params))

        return _in_turn(one_seed, seeds)

    def abstract(self, seeds: Int[Array, " seeds"]) -> TrainState:
        """Returns a state with shapes in place of arrays."""
        return jax.eval_shape(self.start, seeds, {})

    @jit_for_backend(large_products=has_large_products, donate_argnames="state")
    def run_epochs(
        self,
        state: TrainState,
        seeds: Int[Array, " seeds"],
        first: Int[Array, ""],
        count: Int[Array, ""],
        data: TrainData,
    ) -> Progress:
        """Runs up to `most_epochs` epochs on data that is on the device. It uses `state` up."""

        def advance(carry: tuple[Progress, Array]) -> tuple[Progress, Array]:
            (before, done, table), _ = carry
            after, logs = self._run_epoch(before, seeds, first + done, data)
            # An epoch that left a NaN or an infinity in any seed is undone for all.
            finite = all_finite((after, logs))
            after = jax.tree.map(functools.partial(jnp.where, finite), after, before)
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

    @functools.partial(jax.jit, static_argnames="images")
    def begin_epoch(
        self, state: TrainState, seeds: Int[Array, " seeds"], epoch: Int[Array, ""], images: int
    ) -> tuple[TrainState, Steps]:
        """Starts an epoch whose batches the host will gather, and returns their rows."""
        begin = functools.partial(self._begin_epoch, epoch=epoch, images=images)
        return self._each_seed(begin, state, seeds)

    @jit_for_backend(
        large_products=lambda trainer: bool(trainer.blocks) or trainer.has_large_products(),
        donate_argnames="state",
    )
    def take_steps(
        self,
        state: TrainState,
        seeds: Int[Array, " seeds"],
        epoch: Int[Array, ""],
        count: Int[Array, ""],
        batches: tuple[TrainData, Steps],
    ) -> tuple[TrainState, Logs]:
        """Trains on the first `count` batches, and returns the logs summed over their examples.

        The batches have an axis of steps after that of the seeds. It uses `state` up.
        """

        def one_seed(state: TrainState, seed: Array, batches: Any) -> tuple[TrainState, Logs]:
            sample = self._sampler(state)

            @jax.jit  # So that it is traced once, for its shapes and for the loop.
            def take(index: Array, state: TrainState) -> tuple[TrainState, Logs]:
                examples, step = jax.tree.map(lambda x: x[index], batches)
                state, logs = self._step(state, seed, epoch, sample, step, examples)
                return state, optax.tree.scale(step.mask.sum(), logs)

            def add_step(index: Array, carry: tuple[TrainState, Logs]) -> tuple[TrainState, Logs]:
                state, logs = take(index, carry[0])
                return state, optax.tree.add(carry[1], logs)

            zeros = optax.tree.zeros_like(jax.eval_shape(take, count, state)[1])
            return jax.lax.fori_loop(0, count, add_step, (state, zeros))

        return self._each_seed(one_seed, state, seeds, batches)

    @jit_for_backend(large_products=True, donate_argnames="state")
    def before_scoring(self, state: TrainState) -> TrainState:
        """Lets a method that reads prompts store what scoring needs of the text tower."""

        def one_seed(state: TrainState) -> TrainState:
            method = self.model.bind(state.weights, self.texts)
            method.before_scoring()
            return state.with_weights(weights_of(method))

        return dataclasses.replace(self, precision="float32")._each_seed(one_seed, state)

    @jax.jit  # So that it is traced once, for its shapes and for the loop.
    def _run_epoch(
        self, state: TrainState, seeds: Int[Array, " seeds"], epoch: Int[Array, ""], data: TrainData
    ) -> tuple[TrainState, Logs]:
        def one_seed(state: TrainState, seed: Array, data: TrainData) -> tuple[TrainState, Logs]:
            images = len(data.features)
            state, steps = self._begin_epoch(state, seed, epoch, images)
            sample = self._sampler(state)

            def take(state: TrainState, step: Steps) -> tuple[TrainState, Logs]:
                rows = self.layout.over_batch(step.rows)
                examples = jax.tree.map(lambda x: x[rows], data)
                return self._step(state, seed, epoch, sample, step, examples)

            state, logs = jax.lax.scan(take, state, steps)
            sizes = steps.mask.sum(axis=1)
            return state, {name: jnp.sum(means * sizes) / images for name, means in logs.items()}

        return self._each_seed(one_seed, state, seeds, data=data)

    def _each_seed(self, function: Callable[..., Any], *seeded: Any, **shared: Any) -> Any:
        """Maps a function of one seed over all, on their devices and at the run's precision."""

        def mapped(*seeded: Any, **shared: Any) -> Any:
            one_seed = functools.partial(function, **shared)
            return jax.vmap(one_seed)(*seeded) if self.together else _in_turn(one_seed, *seeded)

        with jax.default_matmul_precision(_PRECISIONS[self.precision]):
            return self.layout.over_seeds(mapped, *seeded, **shared)

    # The methods from here on work on one seed.

    def _begin_epoch(
        self, state: TrainState, seed: Int[Array, ""], epoch: Int[Array, ""], images: int
    ) -> tuple[TrainState, Steps]:
        """Returns the state after the method's own update, and the epoch's shuffled batches."""
        method = self.model.bind(state.weights)
        method.begin_epoch(epoch, _key(seed, _EPOCH, epoch))
        rows, masks = sampling.shuffled_batches(
            _key(seed, _SHUFFLE, epoch), images, min(self.batch_size, images)
        )
        steps = Steps(rows, masks, epoch * len(rows) + jnp.arange(len(rows)))
        return state.with_weights(weights_of(method)), steps

    def _sampler(self, state: TrainState) -> Sampler:
        return self.model.bind(state.weights).sampler(self.model.network.task)

    def _step(
        self,
        state: TrainState,
        seed: Int[Array, ""],
        epoch: Int[Array, ""],
        sample: Sampler,
        step: Steps,
        examples: TrainData,
    ) -> tuple[TrainState, Logs]:
        """Updates the method, and the backbone too if the examples have inputs for it."""
        (features, seen_rows, inputs), mask = self.layout.over_batch((examples, step.mask))
        cells = jnp.asarray(self.model.network.task.seen_pairs)[seen_rows]
        batch = Batch(features, cells[:, 0], cells[:, -1], seen_rows, mask, cells)
        draws = sample(_key(seed, _STEP, step.number), batch)

        def loss(params: dict[str, Any]) -> tuple[Array, tuple[Logs, Any]]:
            weights = state.weights._replace(params=params[METHOD])
            if not self.blocks or inputs is None:
                return self._loss(weights, batch, draws)
            key = _key(seed, _BACKBONE_STEP, step.number)
            tuned = self.blocks.features(params[BACKBONE], inputs, features, key)
            return self._loss(weights, batch._replace(features=self.blocks.scaled(tuned)), draws)

        trained = {METHOD: state.params[METHOD]} if inputs is None else state.params
        gradients, (logs, buffers) = jax.grad(loss, has_aux=True)(trained)
        params, opt_state = self.optimizer.step(
            state.params, gradients, state.opt_state, epoch, step.number
        )
        return TrainState(params, state.buffers | {METHOD: buffers}, opt_state), logs

    def _loss(self, weights: Weights, batch: Batch, draws: Any) -> tuple[Array, tuple[Logs, Any]]:
        """Returns the loss, with the logs and the buffers as the method left them."""
        method = self.model.bind(weights, self.texts)
        if self.precision == "bfloat16":
            multiply_in_bfloat16(method)
        loss = method.loss(batch, draws)
        factors = (
            1 if self.pair_weights is None else jnp.asarray(self.pair_weights)[batch.seen_rows]
        )
        terms = {
            # A scalar term belongs to no image, so it is not balanced.
            f"loss.{name}": _mean(term * factors if term.ndim else term, batch.mask)
            for name, term in loss.terms.items()
        }
        total = jnp.array(list(terms.values())).sum()
        statistics = {name: _mean(value, batch.mask) for name, value in loss.statistics.items()}
        return total, ({"loss": total, **terms, **statistics}, weights_of(method).buffers)


@jax.jit
def all_finite(tree: Any) -> Bool[Array, ""]:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


def _in_turn(function: Callable[..., Any], *seeded: Any) -> Any:
    return jax.lax.map(lambda arguments: function(*arguments), seeded)


def _key(seed: Int[Array, ""], use: int, number: int | Int[Array, ""]) -> PRNGKeyArray:
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), use), number)


def _mean(values: Array, mask: Bool[Array, " batch"]) -> Float[Array, ""]:
    return jnp.broadcast_to(values, mask.shape).astype(jnp.float32).mean(where=mask)
