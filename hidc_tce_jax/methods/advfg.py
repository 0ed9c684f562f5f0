"""AdvFG: Wei et al., "Adversarial Fine-Grained Composition Learning for Unseen Attribute-Object
Recognition", ICCV 2019. A reconstruction: it follows what HiDC's and TCE's papers say of it.

A generator composes pairs under a quintuplet loss, and a discriminator tells them from images.
"""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from hidc_tce_jax.arrays import embed_rows
from hidc_tce_jax.layers import MLP, PairMLP, PartClassifiers
from hidc_tce_jax.losses import distance, quintuplet
from hidc_tce_jax.methods.contract import (
    Batch,
    Loss,
    Method,
    Negatives,
    Sampler,
    Task,
    part_sampler,
)
from hidc_tce_jax.settings import at_least


@dataclasses.dataclass(frozen=True)
class AdvFGSettings:
    size: int = at_least(1, default=300)
    discriminator_size: int = at_least(1, default=128)
    margin: float = at_least(0, default=0.5)
    aux_weight: float = at_least(0, default=1.0)
    adversarial_weight: float = at_least(0, default=0.1)


class AdvFG(Method):
    Settings = AdvFGSettings
    uses_word_vectors = True

    def __init__(self, settings: AdvFGSettings, task: Task, rngs: nnx.Rngs) -> None:
        self.settings, size = settings, settings.size
        self.attribute_embeddings = nnx.Param(jnp.asarray(task.attribute_vectors))
        self.object_embeddings = nnx.Param(jnp.asarray(task.object_vectors))
        self.image_encoder = MLP([task.feature_size, size], "relu", rngs)
        self.generator = PairMLP([task.word_size, size, size], "relu", "relu", rngs)
        self.discriminator = MLP([size, settings.discriminator_size, 1], "none", rngs)
        self.classifiers = PartClassifiers(size, task.num_attributes, task.num_objects, rngs)

    def sampler(self, task: Task) -> Sampler:
        return part_sampler(task)

    def loss(self, batch: Batch, draws: Negatives) -> Loss:
        settings, a, o = self.settings, batch.attributes, batch.objects
        image = self.image_encoder(batch.features)
        shape = len(self.attribute_embeddings), len(self.object_embeddings)
        # The true pair, the two half-right ones, and the negative.
        attributes = jnp.stack([a, draws.attributes, a, draws.attributes])
        objects = jnp.stack([o, o, draws.objects, draws.objects])
        every = jnp.indices(shape).reshape(2, -1).T
        generated = embed_rows(self.embed_pairs, every, attributes * shape[1] + objects)
        positive, *wrong = (distance(image, pair) for pair in generated)

        # Each player's loss reaches its own weights only. Adam keeps its moments for each weight,
        # so one step on the sum is a simultaneous step of two optimisers.
        both = jax.lax.stop_gradient(jnp.concatenate([image, generated[0]]))
        real, fake = self.discriminator(both).reshape(2, -1)
        judged = jax.lax.stop_gradient(self.discriminator)(generated[0])[:, 0]
        terms = {
            "quintuplet": quintuplet(positive, wrong[0], wrong[1], wrong[2], settings.margin),
            "aux": settings.aux_weight * self.classifiers.loss(generated[0], a, o),
            "generator": settings.adversarial_weight * jax.nn.softplus(-judged),
            "discriminator": jax.nn.softplus(-real) + jax.nn.softplus(fake),
        }
        return Loss(terms, {"discriminator_accuracy": 0.5 * (real > 0) + 0.5 * (fake < 0)})

    def embed_images(self, features: Float[Array, "n feature_size"]) -> Float[Array, "n size"]:
        return self.image_encoder(features)

    def embed_pairs(self, pairs: Int[Array, "pairs 2"]) -> Float[Array, "pairs size"]:
        return self.generator(self.attribute_embeddings[...], self.object_embeddings[...], pairs)
