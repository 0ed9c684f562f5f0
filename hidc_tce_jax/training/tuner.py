"""The part of the backbone that runs inside a training step, so that a method sees features."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray, Shaped

from feature_extraction.backbones.tower import ImageTower
from feature_extraction.encoder import normalised
from feature_extraction.images import Preprocessing
from feature_extraction.pooling import pool
from feature_extraction.tuning import Arrays, TrainablePaths, first_arrays, with_arrays
from hidc_tce_jax.training.optimizer import Optimizer

_STATIC = {"static": True}


class Top(NamedTuple):
    """All of a `Tuner` that its compiled programs depend on."""

    graph: Any
    plan: TrainablePaths
    start: int | None  # The block that the inputs are for. None if they are pixels.
    preprocessing: Preprocessing
    poolings: tuple[str, ...]
    arrays: tuple[tuple[str, int], ...]  # The first columns of the features: names and widths.
    micro_batches: int
    remat: bool


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tuner:
    top: Top = dataclasses.field(metadata=_STATIC)
    frozen: Any  # The backbone's own weights. All seeds share them, and no checkpoint has them.
    optimizer: Optimizer  # With a group for each array.
    first_epoch: Any
    steps_an_epoch: Any
    smooth_decay: Any
    feature_mean: Any
    feature_scale: Any

    @property
    def _tower(self) -> ImageTower:
        return nnx.merge(self.top.graph, self.frozen)

    def first_arrays(self, key: PRNGKeyArray) -> dict[str, Array]:
        return first_arrays(self._tower, self.top.plan, key)

    def rate_factor(self, step: Int[Array, ""]) -> Float[Array, ""]:
        return self.smooth_decay ** (step / self.steps_an_epoch - self.first_epoch)

    def features(
        self,
        arrays: Arrays,
        inputs: Shaped[Array, "batch ..."],
        stored: Float[Array, "batch size"],
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "batch size"]:
        """The stored features, with new values for the columns that the inputs lead to."""
        live, parts = self._pooled(arrays, inputs, key), []
        ends = list(itertools.accumulate(width for _, width in self.top.arrays))
        for (name, width), end in zip(self.top.arrays, ends, strict=True):
            parts.append(live.get(name, stored[:, end - width : end]))
        return jnp.concatenate([*parts, stored[:, ends[-1] :]], axis=1)

    def scaled(self, features: Float[Array, "batch size"]) -> Float[Array, "batch size"]:
        return (features - self.feature_mean[None]) / self.feature_scale[None]

    def _pooled(
        self, arrays: Arrays, inputs: Shaped[Array, "batch ..."], key: PRNGKeyArray | None
    ) -> Mapping[str, Array]:
        top, count = self.top, min(self.top.micro_batches, len(inputs))

        def run(own: Array, number: int | Array) -> Mapping[str, Array]:
            x = normalised(own, top.preprocessing) if top.start is None else own.astype(jnp.float32)
            own_key = None if key is None else jax.random.fold_in(key, number)
            tower = with_arrays(self._tower, arrays)
            return pool(tower(x, top.start, own_key, top.remat), top.poolings)

        if count == 1:
            return run(inputs, 0)
        # The loss sees the whole batch, so the gradient is exact whatever the method compares.
        rows = jnp.arange(count * -(-len(inputs) // count)).reshape(count, -1) % len(inputs)
        parts = jax.lax.map(jax.checkpoint(lambda x: run(*x)), (inputs[rows], jnp.arange(count)))
        return jax.tree.map(functools.partial(_joined, rows=len(inputs)), parts)


def _joined(parts: Float[Array, "parts each size"], rows: int) -> Float[Array, "rows size"]:
    return parts.reshape(-1, parts.shape[2])[:rows]
