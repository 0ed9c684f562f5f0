"""PairAE (GenModel): Nan et al., "Recognizing Unseen Attribute-Object Pair with Generative Model",
AAAI 2019. A reconstruction: it follows what later papers say of it.

Images and pairs are encoded into one space, from which a decoder must recover the image's feature.
"""

import dataclasses
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from hidc_tce_jax.arrays import embed_rows
from hidc_tce_jax.layers import MLP, Constant, PairMLP, PartClassifiers, dropout, linear
from hidc_tce_jax.losses import distance, mean_square, triplet
from hidc_tce_jax.methods._negatives import MethodWithNegatives
from hidc_tce_jax.methods.contract import Batch, Loss, Sampler, Task
from hidc_tce_jax.settings import at_least


@dataclasses.dataclass(frozen=True)
class PairAESettings:
    size: int = at_least(1, default=1024)
    dropout: float = at_least(0, below=1, default=0.3)
    margin: float = at_least(0, default=0.5)
    match_weight: float = at_least(0, default=1.0)
    triplet_weight: float = at_least(0, default=1.0)
    cls_weight: float = at_least(0, default=1.0)
    rec_weight: float = at_least(0, default=1.0)
    negatives: Literal["uniform", "root_frequency"] = "uniform"
    frequency_root: float = at_least(1, default=2.0)


class Draws(NamedTuple):
    negative_rows: Int[Array, " batch"]
    dropout_key: PRNGKeyArray


class PairAE(MethodWithNegatives):
    Settings = PairAESettings
    uses_word_vectors = True

    def __init__(self, settings: PairAESettings, task: Task, rngs: nnx.Rngs) -> None:
        super().__init__(settings, task)
        size = settings.size
        self.seen_pairs = Constant(jnp.asarray(task.seen_pairs))
        self.attribute_embeddings = nnx.Param(jnp.asarray(task.attribute_vectors))
        self.object_embeddings = nnx.Param(jnp.asarray(task.object_vectors))
        self.image_encoder = MLP([task.feature_size, size], "relu", rngs)
        self.pair_encoder = PairMLP([task.word_size, size], "none", "none", rngs)
        self.decoder = linear(size, task.feature_size, rngs)
        self.classifiers = PartClassifiers(size, task.num_attributes, task.num_objects, rngs)

    def sampler(self, task: Task) -> Sampler:
        def draw(key: PRNGKeyArray, batch: Batch) -> Draws:
            pair_key, dropout_key = jax.random.split(key)
            return Draws(self.draw_negative_rows(pair_key, batch), dropout_key)

        return draw

    def loss(self, batch: Batch, draws: Draws) -> Loss:
        settings, x = self.settings, batch.features
        image = self.image_encoder(dropout(x, settings.dropout, draws.dropout_key))
        rows = jnp.stack([batch.seen_rows, draws.negative_rows])
        positive, negative = embed_rows(self.embed_pairs, self.seen_pairs[...], rows)
        near, far = distance(image, positive), distance(image, negative)
        cls = self.classifiers.loss(image, batch.attributes, batch.objects)
        rec = mean_square(self.decoder(image), x) + mean_square(self.decoder(positive), x)
        terms = {
            "match": settings.match_weight * mean_square(image, positive),
            "triplet": settings.triplet_weight * triplet(near, far, settings.margin),
            "cls": settings.cls_weight * cls,
            "rec": settings.rec_weight * rec,
        }
        return Loss(terms, {})

    def embed_images(self, features: Float[Array, "n feature_size"]) -> Float[Array, "n size"]:
        return self.image_encoder(features)

    def embed_pairs(self, pairs: Int[Array, "pairs 2"]) -> Float[Array, "pairs size"]:
        """Returns the sum of a projection of each word."""
        return self.pair_encoder(self.attribute_embeddings[...], self.object_embeddings[...], pairs)
