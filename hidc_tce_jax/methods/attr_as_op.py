"""AttrAsOp: Nagarajan and Grauman, "Attributes as Operators", ECCV 2018.

An attribute is a matrix that acts on an object's vector: A(v) = ReLU(M_a v). The space has the
size of the word vectors.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from feature_extraction.common.errors import InputError, suggest
from hidc_tce_jax import sampling
from hidc_tce_jax.arrays import Number, apply_by_group
from hidc_tce_jax.layers import MLP, Constant, PartClassifiers
from hidc_tce_jax.losses import distance, triplet
from hidc_tce_jax.methods.contract import Batch, Loss, Method, Sampler, Task, pair_sampler
from hidc_tce_jax.settings import at_least

Points = Float[Array, "n size"]
Values = Float[Array, " batch"]


@dataclasses.dataclass(frozen=True)
class AttrAsOpSettings:
    """The defaults are the authors', for UT-Zappos."""

    margin: float = at_least(0, default=0.5)
    aux_weight: float = at_least(0, default=1.0)
    inverse_weight: float = at_least(0, default=0.0)
    commutative_weight: float = at_least(0, default=1.0)
    antonym_weight: float = at_least(0, default=0.0)
    antonyms: tuple[tuple[str, str], ...] = ()

    def __post_init__(self) -> None:
        if self.antonym_weight and not self.antonyms:
            raise InputError(
                "config.model.antonym_weight needs pairs of attributes, such as "
                "--config.model.antonyms=\"[('wet', 'dry')]\"."
            )


class Draws(NamedTuple):
    negative_pairs: Int[Array, "batch 2"]
    # Both are other attributes that were seen with the same object.
    inverse_attributes: Int[Array, " batch"]
    commuting_attributes: Int[Array, " batch"]


class AttrAsOp(Method):
    Settings = AttrAsOpSettings
    uses_word_vectors = True

    def __init__(self, settings: AttrAsOpSettings, task: Task, rngs: nnx.Rngs) -> None:
        self.settings, size = settings, task.word_size
        self.operators = nnx.Param(jnp.tile(jnp.eye(size), (task.num_attributes, 1, 1)))
        self.object_embeddings = nnx.Param(jnp.asarray(task.object_vectors))
        self.image_encoder = MLP([task.feature_size, size], "relu", rngs)
        self.classifiers = PartClassifiers(size, task.num_attributes, task.num_objects, rngs)
        self.antonyms = Constant(jnp.asarray(_antonym_table(settings, task.attribute_names)))

    def sampler(self, task: Task) -> Sampler:
        draw_attribute = sampling.other_attribute_sampler(task.seen_pairs, task.num_attributes)

        def draw(key: PRNGKeyArray, batch: Batch) -> Draws:
            pair_key, *attribute_keys = jax.random.split(key, 3)
            negatives = jnp.asarray(task.seen_pairs)[pair_sampler(task)(pair_key, batch)]
            return Draws(negatives, *(draw_attribute(k, batch.seen_rows) for k in attribute_keys))

        return draw

    def loss(self, batch: Batch, draws: Draws) -> Loss:
        settings, a, o = self.settings, batch.attributes, batch.objects
        b, c = draws.inverse_attributes, draws.commuting_attributes
        not_a, not_o = draws.negative_pairs.T
        image = self.image_encoder(batch.features)
        wanted = jnp.stack([jnp.concatenate([a, not_a]), jnp.concatenate([o, not_o])], axis=1)
        positive, negative = jnp.split(self.embed_pairs(wanted), 2)

        def undone() -> Points:
            """Returns the image without its attribute. Each matrix is inverted only once."""
            return jax.nn.relu(apply_by_group(jnp.linalg.inv(self.operators[...]), a, image))

        def inverse() -> Values:
            """With b in place of a, the image should be nearer to (b, o) than to (a, o)."""
            swapped, target = self._apply(b, undone()), self._apply(b, self.object_embeddings[o])
            return triplet(distance(swapped, target), distance(swapped, positive), settings.margin)

        def antonym() -> Values:
            """Applying the antonym should undo the attribute. The mean is over those with one."""
            opposite = self.antonyms[a]
            counts = (opposite >= 0) & batch.mask
            errors = jnp.sum((self._apply(opposite.clip(0), image) - undone()) ** 2, axis=1)
            return counts * errors * batch.mask.sum() / jnp.maximum(counts.sum(), 1)

        def weighted(weight: Number, term: Callable[[], Values]) -> Values:
            """Skips the costly inversion where the term is switched off."""
            # Without the checkpoint, the idle branch fills the other's saved values with zeros.
            return weight * jax.lax.cond(
                weight > 0, jax.checkpoint(term), lambda: jnp.zeros(len(a))
            )

        # A(C(o)) and C(A(o)) should meet.
        first, second = self._both_orders(a, c, o, positive)
        commutative = jnp.sum((first - second) ** 2, axis=1)
        near, far = distance(image, positive), distance(image, negative)
        terms = {
            "triplet": triplet(near, far, settings.margin),
            "aux": settings.aux_weight * self.classifiers.loss(positive, a, o),
            "inverse": weighted(settings.inverse_weight, inverse),
            "commutative": settings.commutative_weight * commutative,
        }
        if settings.antonyms:
            terms["antonym"] = weighted(settings.antonym_weight, antonym)
        return Loss(terms, {})

    def _apply(self, attributes: Int[Array, " n"], x: Points) -> Points:
        return jax.nn.relu(apply_by_group(self.operators[...], attributes, x))

    def _apply_all(self, x: Points) -> Float[Array, "n attributes size"]:
        """Applies every attribute to every point, as one matrix product."""
        stacked = self.operators[...].reshape(-1, x.shape[1])
        return jax.nn.relu(x @ stacked.T).reshape(len(x), -1, x.shape[1])

    def _both_orders(
        self, a: Int[Array, " n"], c: Int[Array, " n"], o: Int[Array, " n"], positive: Points
    ) -> list[Points]:
        """Returns A(C(o)) and C(A(o)), given A(o)."""
        count, objects = len(self.operators[...]), self.object_embeddings[...]
        outer, inner = jnp.concatenate([a, c]), jnp.concatenate([c, a])
        if count * count * len(objects) > 8 * len(o):
            once = jnp.concatenate([self.embed_pairs(jnp.stack([c, o], axis=1)), positive])
            return jnp.split(self._apply(outer, once), 2)
        # For a small vocabulary, working out every case is the cheaper way.
        once = self._apply_all(objects).reshape(count * len(objects), -1)
        return jnp.split(self._apply_all(once)[jnp.tile(o, 2) * count + inner, outer], 2)

    def embed_images(self, features: Float[Array, "n feature_size"]) -> Points:
        return self.image_encoder(features)

    def embed_pairs(self, pairs: Int[Array, "n 2"]) -> Points:
        a, o = pairs.T
        operators, objects = self.operators[...], self.object_embeddings[...]
        if len(operators) * len(objects) > len(pairs):
            return self._apply(a, objects[o])
        return self._apply_all(objects)[o, a]


def _antonym_table(settings: AttrAsOpSettings, names: tuple[str, ...]) -> Int[np.ndarray, " names"]:
    """Returns each attribute's antonym, or -1. A listed pair holds both ways; a later one wins."""
    table = np.full(len(names), -1, np.int32)
    for pair in settings.antonyms:
        for name in pair:
            if name not in names:
                raise InputError(
                    f"config.model.antonyms names {name!r}, which is no attribute. "
                    f"{suggest(name, names)}"
                )
        first, second = map(names.index, pair)
        table[first], table[second] = second, first
    return table
