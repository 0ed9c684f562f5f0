"""TCE: Huang, Tang, Zhang and Yu, "Translational Concept Embedding for Generalized Compositional
Zero-shot Learning", 2021. Equation numbers are the paper's.

A concept is an (attribute, object) pair, numbered attribute * num_objects + object.
"""

import dataclasses
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray
from optax import softmax_cross_entropy_with_integer_labels as cross_entropy

from hidc_tce_jax import losses, sampling
from hidc_tce_jax.arrays import Number
from hidc_tce_jax.layers import ACTIVATIONS, MLP, Activation, Constant, PairLinear, linear
from hidc_tce_jax.losses import RECONSTRUCTIONS, distance, distances_to_rows, triplet
from hidc_tce_jax.methods._negatives import MethodWithNegatives
from hidc_tce_jax.methods.contract import Batch, Loss, Sampler, Task
from hidc_tce_jax.settings import at_least


@dataclasses.dataclass(frozen=True)
class TCESettings:
    """The defaults are the paper's, for UT-Zappos. docs/methods.md explains each key."""

    size: int = at_least(1, default=256)
    image_activation: Activation = "none"
    prototype_activation: Activation = "none"
    negatives: Literal["uniform", "root_frequency"] = "uniform"
    every_negative: bool = False
    object_margin: float = at_least(0, default=0.0)
    concept_margin: float = at_least(0, default=0.5)
    reconstruction: Literal["distance", "mean_square"] = "distance"
    rvc: Literal["sampled", "exact"] = "sampled"
    rvc_pairs: int = at_least(2, default=100)
    rvc_margin: float = at_least(0, default=5.0)
    cls_weight: float = at_least(0, default=1.0)
    tri_weight: float = at_least(0, default=1.0)
    rec_weight: float = at_least(0, default=1.0)
    op_weight: float = at_least(0, default=1.0)
    rvc_weight: float = at_least(0, default=0.01)
    translation_activation: Activation = "none"
    frequency_root: float = at_least(1, default=2.0)
    rvc_relative: bool = False
    rvc_words: Literal["pretrained", "unit", "trained"] = "pretrained"


class Draws(NamedTuple):
    """With `every_negative`, the first two list all objects and all seen concepts."""

    negative_objects: Int[Array, " _"]
    negative_concepts: Int[Array, " _"]
    rvc_concepts: Int[Array, "2 rvc_pairs"]


class TCE(MethodWithNegatives):
    Settings = TCESettings
    uses_word_vectors = True

    def __init__(self, settings: TCESettings, task: Task, rngs: nnx.Rngs) -> None:
        super().__init__(settings, task)
        self.num_objects = task.num_objects
        self.num_concepts = task.num_attributes * task.num_objects
        size, word_size = settings.size, task.attribute_vectors.shape[1]
        self.attribute_embeddings = nnx.Param(jnp.asarray(task.attribute_vectors))  # e_a
        self.object_embeddings = nnx.Param(jnp.asarray(task.object_vectors))  # e_o
        self.pretrained_attributes = Constant(jnp.asarray(task.attribute_vectors))
        self.pretrained_objects = Constant(jnp.asarray(task.object_vectors))
        self.image_encoder = MLP([task.feature_size, size], settings.image_activation, rngs)
        self.prototype = MLP([word_size, size], settings.prototype_activation, rngs)  # g_o
        self.translation_hidden = PairLinear(word_size, size, size, rngs)  # g_a, first layer
        self.translation_output = linear(size, size, rngs)  # g_a, second layer
        self.prototype_classifier = linear(size, task.num_objects, rngs)  # h_o^o
        self.attribute_classifier = linear(size, task.num_attributes, rngs)  # h_a^c
        self.object_classifier = linear(size, task.num_objects, rngs)  # h_o^c

    def sampler(self, task: Task) -> Sampler:
        seen = jnp.asarray(task.seen_pairs[:, 0] * task.num_objects + task.seen_pairs[:, 1])

        def draw(key: PRNGKeyArray, batch: Batch) -> Draws:
            object_key, concept_key, rvc_key = jax.random.split(key, 3)
            rvc = sampling.distinct_pairs(rvc_key, self.settings.rvc_pairs, self.num_concepts)
            if self.settings.every_negative:
                return Draws(jnp.arange(task.num_objects), seen, rvc)
            rows = self.draw_negative_rows(concept_key, batch)
            objects = sampling.other_than(object_key, batch.objects, task.num_objects)
            return Draws(objects, seen[rows], rvc)

        return draw

    def loss(self, batch: Batch, draws: Draws) -> Loss:
        settings = self.settings
        a, o = batch.attributes, batch.objects
        image = self.image_encoder(batch.features)
        prototypes = self._prototypes()

        wanted = [a * self.num_objects + o, draws.negative_concepts, *draws.rvc_concepts]
        # With a small vocabulary, composing every concept once is the cheaper way.
        composes_all = settings.rvc == "exact" or self.num_concepts <= sum(map(len, wanted))
        if composes_all:
            every = self._compose(prototypes, jnp.arange(self.num_concepts))
            positive, negative, *sampled = (every[concepts] for concepts in wanted)
        else:
            composed = self._compose(prototypes, jnp.concatenate(wanted))
            ends = np.cumsum([len(concepts) for concepts in wanted[:-1]])
            positive, negative, *sampled = jnp.split(composed, ends)

        # Eqs. 3 and 8: a triplet among the prototypes, and one among the concepts.
        if settings.every_negative:
            odds = self.seen_odds()
            op = _mean_triplet(
                image, prototypes, o, jnp.ones(len(prototypes)), settings.object_margin
            )
            tri = _mean_triplet(image, negative, batch.seen_rows, odds, settings.concept_margin)
        else:
            near, far = distances_to_rows(image, prototypes, o, draws.negative_objects)
            op = triplet(near, far, settings.object_margin)
            if composes_all:
                near, far = distances_to_rows(image, every, *wanted[:2])
            else:
                near, far = distance(image, positive), distance(image, negative)
            tri = triplet(near, far, settings.concept_margin)

        # Eqs. 2 and 4: the rest of the object prototype loss.
        op += cross_entropy(self.prototype_classifier(prototypes)[o], o)
        # Eq. 7: the concept is classified, not the image.
        cls = cross_entropy(self.attribute_classifier(positive), a)
        cls += cross_entropy(self.object_classifier(positive), o)
        # Eq. 9
        rec = RECONSTRUCTIONS[settings.reconstruction](image, positive)

        # Eqs. 11 and 12: the ratio variance constraint.
        if settings.rvc == "exact":
            words = self._words(jnp.arange(len(every)))
            variance = losses.exact_ratio_variance(every, words, relative=settings.rvc_relative)
        else:
            words = self._words(draws.rvc_concepts)
            variance = losses.ratio_variance(jnp.stack(sampled), words, settings.rvc_relative)
        rvc = jax.nn.relu(variance - settings.rvc_margin)

        # Eqs. 10 and 13
        terms = {
            "cls": settings.cls_weight * cls,
            "tri": settings.tri_weight * tri,
            "rec": settings.rec_weight * rec,
            "op": settings.op_weight * op,
            "rvc": settings.rvc_weight * rvc,
        }
        return Loss(terms, {"rvc_variance": variance, "rvc_active": rvc > 0})

    def _prototypes(self) -> Float[Array, "objects size"]:
        """Returns each object's prototype (Eq. 1)."""
        return self.prototype(self.object_embeddings[...])

    def _compose(
        self, prototypes: Float[Array, "objects size"], concepts: Int[Array, " n"]
    ) -> Float[Array, "n size"]:
        """Returns the prototype, moved by a translation that depends on it (Eqs. 5 and 6)."""
        a, o = jnp.divmod(concepts, self.num_objects)
        hidden = self.translation_hidden.attribute(self.attribute_embeddings[...])[a]
        hidden += self.translation_hidden.object(prototypes)[o]
        translation = self.translation_output(jax.nn.relu(hidden))
        return prototypes[o] + ACTIVATIONS[self.settings.translation_activation](translation)

    def _words(self, concepts: Int[Array, "*shape"]) -> Float[Array, "*shape word_size"]:
        """Returns Eq. 11's e_c. Only trained vectors can adapt to the constraint."""
        a, o = jnp.divmod(concepts, self.num_objects)
        if self.settings.rvc_words == "trained":
            return self.attribute_embeddings[...][a] + self.object_embeddings[...][o]
        attributes, objects = self.pretrained_attributes[...], self.pretrained_objects[...]
        if self.settings.rvc_words == "unit":
            attributes, objects = losses.unit(attributes), losses.unit(objects)
        return attributes[a] + objects[o]

    def embed_images(self, features: Float[Array, "n feature_size"]) -> Float[Array, "n size"]:
        return self.image_encoder(features)

    def embed_pairs(self, pairs: Int[Array, "pairs 2"]) -> Float[Array, "pairs size"]:
        return self._compose(self._prototypes(), pairs[:, 0] * self.num_objects + pairs[:, 1])


def _mean_triplet(
    images: Float[Array, "batch size"],
    table: Float[Array, "rows size"],
    true_rows: Int[Array, " batch"],
    odds: Float[Array, " rows"],
    margin: Number,
) -> Float[Array, " batch"]:
    """Returns the triplet's mean over every other row of the table as the negative."""
    far = losses.pairwise_distances(images, table)
    near = jnp.take_along_axis(far, true_rows[:, None], axis=1)
    probabilities = sampling.probabilities_of_others(true_rows, odds)
    return jnp.sum(probabilities * triplet(near, far, margin), axis=1)
