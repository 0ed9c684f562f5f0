"""TaskMod (TMN): Purushwalkam et al., "Task-Driven Modular Networks for Zero-Shot Compositional
Learning", ICCV 2019.

Layers of small modules turn an image into one score. The pair sets the gates between the modules,
so every image goes through the network once for each candidate.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray
from optax import softmax_cross_entropy_with_integer_labels as cross_entropy

from hidc_tce_jax import sampling
from hidc_tce_jax.arrays import in_blocks
from hidc_tce_jax.layers import Constant, batch_norm, linear
from hidc_tce_jax.methods.contract import Batch, Loss, Method, Sampler, Task
from hidc_tce_jax.settings import at_least

# "#n" is 1 where all images share their candidates, and "#pairs" before any gate has acted.
Gates = Float[Array, "pairs #n targets modules"]
Outputs = Float[Array, "#pairs n modules size"]
# A step needs about 60 bytes for each float of a layer. Blocks need less, but slow a small step.
_MOST_FLOATS_AT_ONCE, _FLOATS_PER_BLOCK = 2**24, 2**21


@dataclasses.dataclass(frozen=True)
class TaskModSettings:
    size: int = at_least(1, default=16)
    modules: int = at_least(1, default=24)
    layers: int = at_least(1, default=3)
    gate_size: int = at_least(1, default=64)
    negatives: int | Literal["all"] = at_least(1, default=600)


class _Gate(nnx.Module):
    """Weighs each edge, given a pair's word vectors. The edges that enter a module sum to 1."""

    def __init__(self, settings: TaskModSettings, word_size: int, rngs: nnx.Rngs) -> None:
        self.modules = settings.modules
        edges = ((settings.layers - 1) * settings.modules + 1) * settings.modules
        self.hidden = nnx.Param(0.1 * rngs.normal((2 * word_size, settings.gate_size)))
        self.norm = batch_norm(settings.gate_size, rngs)
        # Nearly even gates. Exactly even ones give every pair one score, and the modules a first
        # gradient of pure rounding noise, which Adam scales up to a full step.
        self.output = nnx.Param(0.01 * rngs.normal((settings.gate_size, edges)))

    def __call__(
        self, words: Float[Array, "pairs joined"]
    ) -> Float[Array, "pairs targets modules"]:
        logits = jax.nn.relu(self.norm(words @ self.hidden[...])) @ self.output[...]
        return jax.nn.softmax(logits.reshape(len(words), -1, self.modules))


class _Layer(nnx.Module):
    """Modules side by side. Each is BatchNorm, linear, BatchNorm and ReLU."""

    def __init__(self, modules: int, size: int, rngs: nnx.Rngs) -> None:
        bound = size**-0.5
        # A bias ahead of a BatchNorm has no effect, so Adam would move it by rounding noise alone.
        self.before = batch_norm(modules * size, rngs, bias=False)
        self.after = batch_norm(modules * size, rngs)
        self.kernels = nnx.Param(rngs.uniform((modules, size, size), minval=-bound, maxval=bound))

    def __call__(self, x: Outputs) -> Outputs:
        flat = (*x.shape[:2], -1)
        x = self.before(x.reshape(flat)).reshape(x.shape)
        x = jnp.einsum("pnmi,mio->pnmo", x, self.kernels[...])
        return jax.nn.relu(self.after(x.reshape(flat))).reshape(x.shape)

    def for_batch(
        self, mean: Float[Array, "modules size"], covariance: Float[Array, "modules size size"]
    ) -> "_Layer":
        """Returns a copy that treats any part of a batch as this layer would treat all of it.

        The running statistics take in the batch's, as they would in a call.
        """
        if self.before.use_running_average:
            return self
        assert self.before.scale is not None
        variance = jnp.diagonal(covariance, axis1=1, axis2=2)
        gains = self.before.scale[...].reshape(mean.shape) / jnp.sqrt(
            variance + self.before.epsilon
        )
        kernels = gains[..., None] * self.kernels[...]
        # The second norm sees a linear map of centred values, so its statistics follow from these.
        after = jnp.einsum("mio,mij,mjo->mo", kernels, covariance, kernels, precision="highest")
        fixed = nnx.view(nnx.clone(self), use_running_average=True)
        for running, given, values in (
            (self.before.mean, fixed.before.mean, mean),
            (self.before.var, fixed.before.var, variance),
            (self.after.mean, fixed.after.mean, jnp.zeros_like(mean)),
            (self.after.var, fixed.after.var, after),
        ):
            given[...] = values.ravel()
            running[...] += (1 - self.before.momentum) * (given[...] - running[...])
        return fixed


class TaskMod(Method):
    Settings = TaskModSettings
    has_large_products = True
    uses_word_vectors = True

    def __init__(self, settings: TaskModSettings, task: Task, rngs: nnx.Rngs) -> None:
        self.settings = settings
        modules, size = settings.modules, settings.size
        self.seen_pairs = Constant(jnp.asarray(task.seen_pairs))
        self.attribute_embeddings = nnx.Param(jnp.asarray(task.attribute_vectors))
        self.object_embeddings = nnx.Param(jnp.asarray(task.object_vectors))
        self.gate = _Gate(settings, task.word_size, rngs)
        self.first_layer = linear(task.feature_size, modules * size, rngs, bias=False)
        self.first_norm = batch_norm(modules * size, rngs)
        self.body = nnx.List(_Layer(modules, size, rngs) for _ in range(settings.layers - 1))
        self.head_norm = batch_norm(size, rngs, bias=False)
        self.head = linear(size, 1, rngs, bias=False)

    def sampler(self, task: Task) -> Sampler:
        count, seen = self.settings.negatives, len(task.seen_pairs)

        def draw(key: PRNGKeyArray, batch: Batch) -> Int[Array, "negatives batch"] | None:
            if count == "all" or count >= seen - 1:
                return None  # Every other seen pair is a negative.
            rows = sampling.other_than(key, jnp.tile(batch.seen_rows, count), seen)
            return rows.reshape(count, -1)

        return draw

    def loss(self, batch: Batch, draws: Int[Array, "negatives batch"] | None) -> Loss:
        images, gates = self.embed_images(batch.features), self.embed_pairs(self.seen_pairs[...])
        rows, labels = jnp.arange(len(gates))[:, None], batch.seen_rows
        if draws is not None:
            rows, labels = jnp.concatenate([labels[None], draws]), jnp.zeros_like(labels)
        if len(rows) * images.size > _MOST_FLOATS_AT_ONCE:
            scores = self._run_in_blocks(images, gates, rows)
        else:
            scores = self._run(images, gates[:, None] if draws is None else gates[rows])
        return Loss({"pair": cross_entropy(scores.T, labels)}, {})

    def _run(self, images: Float[Array, "n modules size"], gates: Gates) -> Float[Array, "pairs n"]:
        x, modules = images[None], self.settings.modules
        for depth, layer in enumerate(self.body):
            x = layer(_mix(gates[:, :, depth * modules : (depth + 1) * modules], x))
        return self.head(self.head_norm(_mix(gates[:, :, -1:], x)))[..., 0, 0]

    def _run_in_blocks(
        self,
        images: Float[Array, "n modules size"],
        gates: Float[Array, "seen targets modules"],
        rows: Int[Array, "pairs #n"],
    ) -> Float[Array, "pairs n"]:
        """Returns `_run(images, gates[rows])`, and keeps one array a layer for its gradient."""
        count, modules = len(rows), self.settings.modules
        blocks = math.ceil(count / max(1, _FLOATS_PER_BLOCK // images.size))
        places = np.arange(blocks * math.ceil(count / blocks)).reshape(blocks, -1)
        # The first candidates fill up the last block, and count in no statistic.
        mix = functools.partial(_mix_blocks, rows[places % count], places < count)
        x, previous = None, lambda _: images[None]
        for depth, layer in enumerate(self.body):
            x, *statistics = mix(gates[:, depth * modules : (depth + 1) * modules], previous, x)
            previous = layer.for_batch(*statistics)
        x, *_ = mix(gates[:, -1:], previous, x)
        return self.head(self.head_norm(jax.lax.collapse(x, 0, 2)[:count]))[..., 0, 0]

    def embed_images(self, features: Float[Array, "n inputs"]) -> Float[Array, "n modules size"]:
        """Applies the first layer, which does not depend on the pair."""
        x = jax.nn.relu(self.first_norm(self.first_layer(features)))
        return x.reshape(len(features), self.settings.modules, -1)

    def embed_pairs(self, pairs: Int[Array, "pairs 2"]) -> Float[Array, "pairs targets modules"]:
        words = self.attribute_embeddings[pairs[:, 0]], self.object_embeddings[pairs[:, 1]]
        return self.gate(jnp.concatenate(words, axis=1))

    def score(
        self, images: Float[Array, "n modules size"], pairs: Float[Array, "pairs targets modules"]
    ) -> Float[Array, "n pairs"]:
        return in_blocks(lambda gates: self._run(images, gates[:, None]), pairs, images.size).T


def _mix(gates: Gates, x: Outputs) -> Float[Array, "pairs n targets size"]:
    """Returns each target's gate-weighted sum of the layer before."""
    return jnp.einsum("pntm,pnms->pnts", gates, x)


def _mix_blocks(
    rows: Int[Array, "blocks pairs #n"],
    is_real: Bool[np.ndarray, "blocks pairs"],
    gates: Float[Array, "seen targets modules"],
    previous: Callable[[Any], Outputs],
    inputs: Float[Array, "blocks pairs n modules size"] | None,
) -> tuple[
    Float[Array, "blocks pairs n targets size"],
    Float[Array, "targets size"],
    Float[Array, "targets size size"],
]:
    """Returns `_mix(gates[rows], previous(inputs))`, and each target's mean and covariance.

    The gradient computes each block again, so that it keeps nothing but `inputs`.
    """

    @jax.checkpoint
    def mix(block: tuple[Array, Array, Array | None]) -> tuple[Array, Array, Array]:
        rows, is_real, inputs = block
        x, mask = _mix(gates[rows], previous(inputs)), is_real[:, None, None, None]
        mean = x.mean(axis=(0, 1), where=mask)
        return x, mean, _sum_of_squares(mask * (x - mean[None, None]))

    x, means, within = jax.lax.map(mix, (rows, is_real, inputs))
    counts = x.shape[2] * is_real.sum(axis=1, dtype=np.float32).reshape(-1, 1, 1)
    mean = (counts * means).sum(axis=0) / counts.sum()
    between = _sum_of_squares((np.sqrt(counts) * (means - mean[None]))[None])
    return x, mean, (within.sum(axis=0) + between) / counts.sum()


def _sum_of_squares(x: Float[Array, "_ _ targets size"]) -> Float[Array, "targets size size"]:
    return jnp.einsum("pnti,pntj->tij", x, x, precision="highest")
