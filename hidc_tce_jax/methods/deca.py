"""DeCa: Yang, Xu, Wu and Deng, "A Decomposable Causal View of Compositional Zero-Shot Learning",
IEEE Transactions on Multimedia, 2022.

Three cosine classifiers, for the attribute, the object and the pair, whose votes are mixed.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray
from optax import softmax_cross_entropy_with_integer_labels as cross_entropy

from hidc_tce_jax.layers import Constant, DropoutMLP, PairMLP, keys
from hidc_tce_jax.losses import unit
from hidc_tce_jax.methods.contract import Batch, Loss, Method, Task
from hidc_tce_jax.settings import at_least

Pairs = tuple[Int[Array, "pairs 2"], Float[Array, "pairs size"]]


@dataclasses.dataclass(frozen=True)
class DeCaSettings:
    """The defaults are the authors', for UT-Zappos."""

    hidden_size: int = at_least(1, default=768)
    dropout: float = at_least(0, below=1, default=0.5)
    scale: float = at_least(0, default=50.0)
    part_weight: float = at_least(0, default=0.5)
    part_share: float = at_least(0, default=0.4)


class Images(NamedTuple):
    attribute_cosines: Float[Array, "n attributes"]
    object_cosines: Float[Array, "n objects"]
    embeddings: Float[Array, "n size"]


class DeCa(Method):
    Settings = DeCaSettings
    uses_word_vectors = True

    def __init__(self, settings: DeCaSettings, task: Task, rngs: nnx.Rngs) -> None:
        self.settings, size = settings, task.word_size
        self.seen_pairs = Constant(jnp.asarray(task.seen_pairs))
        self.attribute_embeddings = nnx.Param(jnp.asarray(task.attribute_vectors))
        self.object_embeddings = nnx.Param(jnp.asarray(task.object_vectors))
        sizes = [task.feature_size, settings.hidden_size, size]
        self.attribute_encoder = DropoutMLP(sizes, rngs)
        self.object_encoder = DropoutMLP(sizes, rngs)
        self.pair_encoder = DropoutMLP(sizes, rngs)
        self.composer = PairMLP([size, settings.hidden_size, size], "relu", "none", rngs)

    def loss(self, batch: Batch, draws: PRNGKeyArray) -> Loss:
        scale, weight = self.settings.scale, self.settings.part_weight
        images = self.embed_images(batch.features, draws)
        _, pairs = self.embed_pairs(self.seen_pairs[...])
        terms = {
            "attribute": weight * cross_entropy(scale * images.attribute_cosines, batch.attributes),
            "object": weight * cross_entropy(scale * images.object_cosines, batch.objects),
            "pair": cross_entropy(scale * images.embeddings @ pairs.T, batch.seen_rows),
        }
        return Loss(terms, {})

    def embed_images(
        self, features: Float[Array, "n feature_size"], key: PRNGKeyArray | None = None
    ) -> Images:
        encoders = self.attribute_encoder, self.object_encoder, self.pair_encoder
        attribute, object_, pair = (
            unit(encoder(features, self.settings.dropout, encoder_key))
            for encoder, encoder_key in zip(encoders, keys(key, 3), strict=True)
        )
        return Images(
            attribute @ unit(self.attribute_embeddings[...]).T,
            object_ @ unit(self.object_embeddings[...]).T,
            pair,
        )

    def embed_pairs(self, pairs: Int[Array, "pairs 2"]) -> Pairs:
        words = self.attribute_embeddings[...], self.object_embeddings[...]
        return pairs, unit(self.composer(*words, pairs))

    def score(self, images: Images, pairs: Pairs) -> Float[Array, "n pairs"]:
        (a, o), blend = pairs[0].T, self.settings.part_share
        parts = images.attribute_cosines[:, a] + images.object_cosines[:, o]
        return blend * parts + (1 - blend) * images.embeddings @ pairs[1].T
