"""TaskMod (TMN): Purushwalkam et al., "Task-Driven Modular Networks for Zero-Shot Compositional
Learning", ICCV 2019.

Layers of small modules turn an image into one score. The pair sets the gates between the modules,
so every image goes through the network once for each candidate.
"""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray
from optax import softmax_cross_entropy_with_integer_labels as cross_entropy

from hidc_tce_jax import sampling
from hidc_tce_jax.arrays import in_blocks
from hidc_tce_jax.layers import Constant, batch_norm, linear
from hidc_tce_jax.methods.contract import Batch, Loss, Method, Sampler, Task
from hidc_tce_jax.settings import at_least

# "#n" is 1 where all images share their candidates, and "#pairs" before any gate has acted.
Gates = Float[Array, "pairs #n targets modules"]
Outputs = Float[Array, "#pairs n modules size"]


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
        if draws is None:
            scores, labels = self._run(images, gates[:, None]), batch.seen_rows
        else:
            rows = jnp.concatenate([batch.seen_rows[None], draws])
            scores, labels = self._run(images, gates[rows]), jnp.zeros_like(batch.seen_rows)
        return Loss({"pair": cross_entropy(scores.T, labels)}, {})

    def _run(self, images: Float[Array, "n modules size"], gates: Gates) -> Float[Array, "pairs n"]:
        x, modules = images[None], self.settings.modules
        for depth, layer in enumerate(self.body):
            x = layer(_mix(gates[:, :, depth * modules : (depth + 1) * modules], x))
        return self.head(self.head_norm(_mix(gates[:, :, -1:], x)))[..., 0, 0]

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
