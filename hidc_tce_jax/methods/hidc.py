"""HiDC: Yang, Deng, Yan, Liu and Tao, "Learning Unseen Concepts via Hierarchical Decomposition
and Composition", CVPR 2020. Equation numbers are the paper's.

x_a and x_o are an image's points in the attribute and object subspaces, w_a and w_o are the
words' points there (the paper's x-hat), and a', o' are the negative attribute and object.
"""

import dataclasses
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int
from optax import softmax_cross_entropy_with_integer_labels as cross_entropy

from hidc_tce_jax import sampling
from hidc_tce_jax.layers import ACTIVATIONS, MLP, Activation, PairLinear, linear
from hidc_tce_jax.losses import RECONSTRUCTIONS, distance, distances_to_rows, quintuplet, triplet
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

Points = Float[Array, "batch size"]
Values = Float[Array, " batch"]


@dataclasses.dataclass(frozen=True)
class HiDCSettings:
    """The defaults follow the paper's prose. docs/methods.md explains each key."""

    size: int = at_least(1, default=300)
    subspace_activation: Activation = "none"
    composition_activation: Activation = "none"
    anchor_activation: Activation = "none"
    negatives: Literal["any", "seen"] = "any"
    margin: float = at_least(0, default=2.0)
    adaptive_margins: bool = True
    margin_lambda: float = at_least(0, default=2.0)
    detach_margins: bool = True
    composition_loss: Literal["semi_positive", "as_printed", "quintuplet"] = "semi_positive"
    quintuplet_margin: float = at_least(0, default=0.5)
    reconstruction: Literal["distance", "mean_square"] = "distance"
    detach_anchor: bool = False
    cls_weight: float = at_least(0, default=1.0)
    conc_weight: float = at_least(0, default=1.0)
    rec_weight: float = at_least(0, default=1.0)
    comp_weight: float = at_least(0, default=1.0)
    score_with: Literal["compositions", "classifiers"] = "compositions"


class _Halves(NamedTuple):
    """One subspace's points after its half of g's weights, ready to be composed."""

    visual: Points
    word: Points
    negative: Points


class HiDC(Method):
    Settings = HiDCSettings

    def __init__(self, settings: HiDCSettings, task: Task, rngs: nnx.Rngs) -> None:
        self.settings = settings
        size, subspace = settings.size, settings.subspace_activation
        self.attribute_decomposer = MLP([task.feature_size, size], "relu", rngs)  # f_a
        self.object_decomposer = MLP([task.feature_size, size], "relu", rngs)  # f_o
        self.attribute_classifier = linear(size, task.num_attributes, rngs)  # h_a
        self.object_classifier = linear(size, task.num_objects, rngs)  # h_o
        self.attribute_visual_projection = MLP([size, size], subspace, rngs)  # p_a^v
        self.object_visual_projection = MLP([size, size], subspace, rngs)  # p_o^v
        self.attribute_embeddings = nnx.Param(rngs.normal((task.num_attributes, size)))  # e_a
        self.object_embeddings = nnx.Param(rngs.normal((task.num_objects, size)))  # e_o
        self.attribute_word_projection = MLP([size, size], subspace, rngs)  # p_a^w
        self.object_word_projection = MLP([size, size], subspace, rngs)  # p_o^w
        self.composer = PairLinear(size, size, size, rngs)  # g
        self.anchor = MLP([task.feature_size, size], settings.anchor_activation, rngs)  # p_{a,o}

    def sampler(self, task: Task) -> Sampler:
        if self.settings.negatives == "any":
            return part_sampler(task)
        draw_row = sampling.disjoint_pair_sampler(task.seen_pairs)
        return lambda key, batch: Negatives(
            *jnp.asarray(task.seen_pairs)[draw_row(key, batch.seen_rows)].T
        )

    def loss(self, batch: Batch, draws: Negatives) -> Loss:
        settings = self.settings
        a, o, not_a, not_o = batch.attributes, batch.objects, draws.attributes, draws.objects

        # Eq. 1: decompose the image, and classify each part.
        v_a = self.attribute_decomposer(batch.features)
        v_o = self.object_decomposer(batch.features)
        cls = cross_entropy(self.attribute_classifier(v_a), a)
        cls += cross_entropy(self.object_classifier(v_o), o)

        # Eq. 2: a triplet in each subspace.
        x_a, x_o = self.attribute_visual_projection(v_a), self.object_visual_projection(v_o)
        w_a, w_o = self._words()
        near_a, far_a = distances_to_rows(x_a, w_a, a, not_a)
        near_o, far_o = distances_to_rows(x_o, w_o, o, not_o)
        conc = triplet(near_a, far_a, settings.margin) + triplet(near_o, far_o, settings.margin)

        words_a, words_o = self.composer.attribute(w_a), self.composer.object(w_o)
        attribute = _Halves(self.composer.attribute(x_a), words_a[a], words_a[not_a])
        object_ = _Halves(self.composer.object(x_o), words_o[o], words_o[not_o])
        anchor = self.anchor(batch.features)

        # Eq. 3: the visual composition reconstructs the anchor.
        target = jax.lax.stop_gradient(anchor) if settings.detach_anchor else anchor
        visual = self._compose(attribute.visual, object_.visual)
        rec = RECONSTRUCTIONS[settings.reconstruction](visual, target)

        alpha, beta = self._margin_factors(attribute, object_)
        comp = self._composition_loss(anchor, attribute, object_, alpha, beta)

        terms = {
            "cls": settings.cls_weight * cls,
            "conc": settings.conc_weight * conc,
            "rec": settings.rec_weight * rec,
            "comp": settings.comp_weight * comp,
        }
        spreads = {"alpha_std": alpha.std(where=batch.mask), "beta_std": beta.std(where=batch.mask)}
        return Loss(terms, {"alpha": alpha, "beta": beta, **spreads})

    def _composition_loss(
        self, anchor: Points, attribute: _Halves, object_: _Halves, alpha: Values, beta: Values
    ) -> Values:
        """Eq. 4, over the four word compositions."""
        positive = distance(anchor, self._compose(attribute.word, object_.word))
        other_attribute = distance(anchor, self._compose(attribute.negative, object_.word))
        other_object = distance(anchor, self._compose(attribute.word, object_.negative))
        negative = distance(anchor, self._compose(attribute.negative, object_.negative))

        if self.settings.composition_loss == "quintuplet":
            m = self.settings.quintuplet_margin  # Table 3's L_quin
            return quintuplet(positive, other_attribute, other_object, negative, m)

        # The printed second term has (a, o') where the prose and the third term have (a', o').
        as_printed = self.settings.composition_loss == "as_printed"
        m = self.settings.margin
        return (
            triplet(positive, negative, m)
            + triplet(other_attribute, other_object if as_printed else negative, alpha * m)
            + triplet(other_object, negative, beta * m)
        )

    def _margin_factors(self, attribute: _Halves, object_: _Halves) -> tuple[Values, Values]:
        """Eqs. 5 and 6: how far each hybrid composition lies from its word composition."""
        if not self.settings.adaptive_margins:
            half = jnp.full(len(attribute.word), 0.5)
            return half, half

        def word_visual(word: Points) -> Values:
            return distance(self._compose(word, object_.visual), self._compose(word, object_.word))

        def visual_word(word: Points) -> Values:
            hybrid = self._compose(attribute.visual, word)
            return distance(hybrid, self._compose(attribute.word, word))

        scale = self.settings.margin_lambda
        alpha = jax.nn.sigmoid(
            scale * (word_visual(attribute.word) - word_visual(attribute.negative))
        )
        beta = jax.nn.sigmoid(scale * (visual_word(object_.word) - visual_word(object_.negative)))
        return (
            jax.lax.stop_gradient((alpha, beta)) if self.settings.detach_margins else (alpha, beta)
        )

    def _words(self) -> tuple[Float[Array, "attributes size"], Float[Array, "objects size"]]:
        return (
            self.attribute_word_projection(self.attribute_embeddings[...]),
            self.object_word_projection(self.object_embeddings[...]),
        )

    def _compose(self, attribute_half: Points, object_half: Points) -> Points:
        """g, given the outputs of its two halves."""
        return ACTIVATIONS[self.settings.composition_activation](attribute_half + object_half)

    def embed_images(self, features: Float[Array, "n feature_size"]) -> Any:
        if self.settings.score_with == "compositions":
            return self.anchor(features)
        return (
            jax.nn.log_softmax(self.attribute_classifier(self.attribute_decomposer(features))),
            jax.nn.log_softmax(self.object_classifier(self.object_decomposer(features))),
        )

    def embed_pairs(self, pairs: Int[Array, "pairs 2"]) -> Any:
        if self.settings.score_with == "classifiers":
            return pairs
        w_a, w_o = self._words()
        a, o = pairs.T
        return self._compose(self.composer.attribute(w_a)[a], self.composer.object(w_o)[o])

    def score(self, images: Any, pairs: Any) -> Float[Array, "n pairs"]:
        """Eq. 7, the nearest word composition; or log P(a) + log P(o), for Table 2's first rows."""
        if self.settings.score_with == "compositions":
            return super().score(images, pairs)
        attributes, objects = images
        return attributes[:, pairs[:, 0]] + objects[:, pairs[:, 1]]
