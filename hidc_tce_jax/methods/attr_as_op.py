"""AttrAsOp: Nagarajan and Grauman, "Attributes as Operators", ECCV 2018.

An attribute is a matrix that acts on an object's vector: A(v) = ReLU(M_a v). The space has the
size of the word vectors.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from feature_extraction.common.errors import InputError, suggest
from hidc_tce_jax import sampling
from hidc_tce_jax.layers import MLP, Constant, PartClassifiers
from hidc_tce_jax.losses import distance, triplet
from hidc_tce_jax.methods._grouped import apply_by_group
from hidc_tce_jax.methods.contract import Batch, Loss, Method, Sampler, Task, pair_sampler
from hidc_tce_jax.settings import at_least

Points = Float[Array, "_ size"]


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
    has_large_products = True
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
        # The attribute -1 costs nothing, which spares the work of a term that is switched off.
        b = jnp.where(settings.inverse_weight > 0, draws.inverse_attributes, -1)
        opposite = self.antonyms[a] if settings.antonyms else -1
        opposite = jnp.where(settings.antonym_weight > 0, opposite, -1)
        c, (not_a, not_o) = draws.commuting_attributes, draws.negative_pairs.T
        image, each = self.image_encoder(batch.features), jnp.arange(len(a))
        once, (with_a, wrong, with_b, with_c) = self._apply(
            self.object_embeddings[...], (a, o), (not_a, not_o), (b, o), (c, o)
        )
        # This is the image without its attribute.
        removed = jnp.where((b >= 0) | (opposite >= 0), a, -1)
        undone, (without_a,) = self._apply(image, (removed, each), invert=True)
        twice, (first, second, swapped) = self._apply(
            jnp.concatenate([once, undone]), (a, with_c), (c, with_a), (b, len(once) + without_a)
        )
        positive = once[with_a]
        near, far = distance(image, positive), distance(image, once[wrong])
        # With b in place of a, the image should be nearer to (b, o) than to (a, o).
        to_b, to_a = distance(twice[swapped], once[with_b]), distance(twice[swapped], positive)
        # A(C(o)) and C(A(o)) should meet.
        commutative = jnp.sum((twice[first] - twice[second]) ** 2, axis=1)
        terms = {
            "triplet": triplet(near, far, settings.margin),
            "aux": settings.aux_weight * self.classifiers.loss(positive, a, o),
            "inverse": settings.inverse_weight * triplet(to_b, to_a, settings.margin),
            "commutative": settings.commutative_weight * commutative,
        }
        if settings.antonyms:
            # Applying the antonym should undo the attribute. The mean is over those with one.
            applied, (rows,) = self._apply(image, (opposite, each))
            errors = jnp.sum((applied[rows] - undone[without_a]) ** 2, axis=1)
            counts = (opposite >= 0) & batch.mask
            factor = batch.mask.sum() / jnp.maximum(counts.sum(), 1)
            terms["antonym"] = settings.antonym_weight * factor * counts * errors
        return Loss(terms, {})

    def _apply(
        self, x: Points, *cases: tuple[Int[Array, " n"], Int[Array, " n"]], invert: bool = False
    ) -> tuple[Points, list[Int[Array, " n"]]]:
        """Takes attributes and rows of `x`. Returns a table of A(x), and each case's rows in it."""
        attributes, rows = map(jnp.concatenate, zip(*cases, strict=True))
        table, found = apply_by_group(self.operators[...], attributes, x, rows, invert=invert)
        return jax.nn.relu(table), jnp.split(found, len(cases))

    def embed_images(self, features: Float[Array, "n feature_size"]) -> Float[Array, "n size"]:
        return self.image_encoder(features)

    def embed_pairs(self, pairs: Int[Array, "n 2"]) -> Float[Array, "n size"]:
        table, (rows,) = self._apply(self.object_embeddings[...], (pairs[:, 0], pairs[:, 1]))
        return table[rows]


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
