"""LabelEmbed: Elhoseiny et al., ICCV 2013, as Misra et al., CVPR 2017, adapt it.

A network turns two frozen word vectors into a linear classifier for the pair.
"""

import dataclasses
from typing import ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray
from optax import sigmoid_binary_cross_entropy

from hidc_tce_jax.arrays import embed_rows, in_blocks
from hidc_tce_jax.layers import Constant, PairMLP
from hidc_tce_jax.methods._negatives import MethodWithNegatives
from hidc_tce_jax.methods.contract import Batch, Loss, Sampler, Task
from hidc_tce_jax.settings import at_least


@dataclasses.dataclass(frozen=True)
class LabelEmbedSettings:
    positive_share: float = at_least(0, below=1, default=0.25)
    negatives: Literal["uniform", "root_frequency"] = "uniform"
    frequency_root: float = at_least(1, default=2.0)


class Draws(NamedTuple):
    is_positive: Bool[Array, " batch"]
    negative_rows: Int[Array, " batch"]


class LabelEmbed(MethodWithNegatives):
    Settings: ClassVar[type] = LabelEmbedSettings
    uses_word_vectors = True

    def __init__(self, settings: LabelEmbedSettings, task: Task, rngs: nnx.Rngs) -> None:
        super().__init__(settings, task)
        self.seen_pairs = Constant(jnp.asarray(task.seen_pairs))
        self.attribute_vectors = Constant(jnp.asarray(task.attribute_vectors))
        self.object_vectors = Constant(jnp.asarray(task.object_vectors))
        size = task.word_size
        sizes = [size, 3 * size, 3 * size // 2, task.feature_size]
        self.composer = PairMLP(sizes, "leaky_relu", "none", rngs)

    def sampler(self, task: Task) -> Sampler:
        def draw(key: PRNGKeyArray, batch: Batch) -> Draws:
            label_key, pair_key = jax.random.split(key)
            probability = self.settings.positive_share
            is_positive = jax.random.bernoulli(label_key, probability, batch.seen_rows.shape)
            return Draws(is_positive, self.draw_negative_rows(pair_key, batch))

        return draw

    def loss(self, batch: Batch, draws: Draws) -> Loss:
        # With label 0 it is the negative pair that is composed, not the true one.
        rows = jnp.where(draws.is_positive, batch.seen_rows, draws.negative_rows)
        classifiers = embed_rows(self._compose, self.seen_pairs[...], rows)
        logits = jnp.sum(classifiers * batch.features, axis=1)
        return Loss({"match": sigmoid_binary_cross_entropy(logits, draws.is_positive)}, {})

    def _compose(self, pairs: Int[Array, "n 2"]) -> Float[Array, "n size"]:
        return self.composer(self.attribute_vectors[...], self.object_vectors[...], pairs)

    def embed_images(self, features: Float[Array, "n size"]) -> Float[Array, "n size"]:
        return features

    def embed_pairs(self, pairs: Int[Array, "pairs 2"]) -> Float[Array, "pairs size"]:
        return in_blocks(self._compose, pairs, self.composer.first.attribute.out_features)

    def score(
        self, images: Float[Array, "n size"], pairs: Float[Array, "pairs size"]
    ) -> Float[Array, "n pairs"]:
        return jax.nn.sigmoid(images @ pairs.T)
