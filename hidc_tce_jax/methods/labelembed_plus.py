"""LabelEmbed+: Nagarajan and Grauman, "Attributes as Operators", ECCV 2018.

Images and pairs are embedded in one space with a triplet loss. The word vectors are trained too.
"""

import dataclasses

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from hidc_tce_jax.arrays import embed_rows
from hidc_tce_jax.layers import MLP, Constant, PairMLP, PartClassifiers
from hidc_tce_jax.losses import distance, triplet
from hidc_tce_jax.methods.contract import Batch, Loss, Method, Sampler, Task, pair_sampler
from hidc_tce_jax.settings import at_least


@dataclasses.dataclass(frozen=True)
class LabelEmbedPlusSettings:
    size: int = at_least(1, default=300)
    margin: float = at_least(0, default=0.5)
    aux_weight: float = at_least(0, default=0.0)


class LabelEmbedPlus(Method):
    Settings = LabelEmbedPlusSettings
    uses_word_vectors = True

    def __init__(self, settings: LabelEmbedPlusSettings, task: Task, rngs: nnx.Rngs) -> None:
        self.settings, size = settings, settings.size
        self.seen_pairs = Constant(jnp.asarray(task.seen_pairs))
        self.attribute_embeddings = nnx.Param(jnp.asarray(task.attribute_vectors))
        self.object_embeddings = nnx.Param(jnp.asarray(task.object_vectors))
        self.image_encoder = MLP([task.feature_size, size], "relu", rngs)
        self.composer = PairMLP([task.word_size, 2 * size, size], "relu", "relu", rngs)
        self.classifiers = PartClassifiers(size, task.num_attributes, task.num_objects, rngs)

    def sampler(self, task: Task) -> Sampler:
        return pair_sampler(task)

    def loss(self, batch: Batch, draws: Int[Array, " batch"]) -> Loss:
        image, rows = self.image_encoder(batch.features), jnp.stack([batch.seen_rows, draws])
        positive, negative = embed_rows(self.embed_pairs, self.seen_pairs[...], rows)
        near, far = distance(image, positive), distance(image, negative)
        aux = self.classifiers.loss(positive, batch.attributes, batch.objects)
        terms = {
            "triplet": triplet(near, far, self.settings.margin),
            "aux": self.settings.aux_weight * aux,
        }
        return Loss(terms, {})

    def embed_images(self, features: Float[Array, "n feature_size"]) -> Float[Array, "n size"]:
        return self.image_encoder(features)

    def embed_pairs(self, pairs: Int[Array, "pairs 2"]) -> Float[Array, "pairs size"]:
        return self.composer(self.attribute_embeddings[...], self.object_embeddings[...], pairs)
