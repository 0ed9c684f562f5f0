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
from jaxtyping import Array, Float, Int, PRNGKeyArray
from optax import softmax_cross_entropy_with_integer_labels as cross_entropy

from hidc_tce_jax import sampling
from hidc_tce_jax.layers import ACTIVATIONS, MLP, Activation, Constant, PairLinear, linear
from hidc_tce_jax.losses import (
    RECONSTRUCTIONS,
    distance,
    distances_to_rows,
    pairwise_distances,
    quintuplet,
    semi_positive,
    triplet,
)
from hidc_tce_jax.methods._negatives import MethodWithNegatives
from hidc_tce_jax.methods.contract import Batch, Loss, Negatives, Sampler, Task, part_sampler
from hidc_tce_jax.settings import at_least

# The leading axes are the batch; with `every_negative` they broadcast to (batch, a', o').
Points = Float[Array, "... size"]
Values = Float[Array, "..."]
# Each pair's probability of being drawn as an example's negative.
NegativeWeights = Float[Array, "batch attributes objects"]
CompositionLoss = Literal["semi_positive", "as_printed", "quintuplet", "seen_quintuplet"]


@dataclasses.dataclass(frozen=True)
class HiDCSettings:
    """The defaults follow the paper's prose. docs/methods.md explains each key."""

    size: int = at_least(1, default=300)
    subspace_activation: Activation = "none"
    composition_activation: Activation = "none"
    anchor_activation: Activation = "none"
    negatives: Literal["any", "seen", "root_frequency"] = "any"
    frequency_root: float = at_least(1, default=2.0)
    unseen_odds: float = at_least(0, default=0.0)
    every_negative: bool = False
    margin: float = at_least(0, default=2.0)
    adaptive_margins: bool = True
    margin_lambda: float = at_least(0, default=2.0)
    detach_margins: bool = True
    composition_loss: CompositionLoss = "semi_positive"
    quintuplet_margin: float = at_least(0, default=0.5)
    quintuplet_pull: float = at_least(0, default=0.0)
    reconstruction: Literal["distance", "mean_square"] = "distance"
    detach_anchor: bool = False
    cls_weight: float = at_least(0, default=1.0)
    conc_weight: float = at_least(0, default=1.0)
    rec_weight: float = at_least(0, default=1.0)
    comp_weight: float = at_least(0, default=1.0)
    score_with: Literal["compositions", "classifiers"] = "compositions"
    embedding_start: Literal["normal", "linear"] = "normal"


class _Halves(NamedTuple):
    """One subspace's points after its half of g's weights, ready to be composed."""

    visual: Points
    word: Points
    negative: Points


class _Distances(NamedTuple):
    """The distances from the anchor to the four word compositions."""

    positive: Values
    other_attribute: Values
    other_object: Values
    negative: Values


class HiDC(MethodWithNegatives):
    Settings = HiDCSettings

    def __init__(self, settings: HiDCSettings, task: Task, rngs: nnx.Rngs) -> None:
        super().__init__(settings, task)
        size, subspace = settings.size, settings.subspace_activation

        def embeddings(words: int) -> Float[Array, "words size"]:
            if settings.embedding_start == "normal":
                return rngs.normal((words, size))
            layer = linear(words, size, rngs)
            return layer(jnp.eye(words))

        self.attribute_decomposer = MLP([task.feature_size, size], "relu", rngs)  # f_a
        self.object_decomposer = MLP([task.feature_size, size], "relu", rngs)  # f_o
        self.attribute_classifier = linear(size, task.num_attributes, rngs)  # h_a
        self.object_classifier = linear(size, task.num_objects, rngs)  # h_o
        self.attribute_visual_projection = MLP([size, size], subspace, rngs)  # p_a^v
        self.object_visual_projection = MLP([size, size], subspace, rngs)  # p_o^v
        self.attribute_embeddings = nnx.Param(embeddings(task.num_attributes))  # e_a
        self.object_embeddings = nnx.Param(embeddings(task.num_objects))  # e_o
        self.attribute_word_projection = MLP([size, size], subspace, rngs)  # p_a^w
        self.object_word_projection = MLP([size, size], subspace, rngs)  # p_o^w
        self.composer = PairLinear(size, size, size, rngs)  # g
        self.anchor = MLP([task.feature_size, size], settings.anchor_activation, rngs)  # p_{a,o}
        if settings.composition_loss == "seen_quintuplet":
            unseen = jnp.zeros((task.num_attributes, task.num_objects))
            self.is_seen = Constant(unseen.at[*task.seen_pairs.T].set(1))

    def sampler(self, task: Task) -> Sampler:
        if self.settings.negatives == "root_frequency":
            return lambda key, batch: self._by_frequency(task, key, batch)
        if self.settings.every_negative:
            return lambda key, batch: _negative_weights(
                task, batch, self.settings.negatives == "seen"
            )
        if self.settings.negatives == "any":
            return part_sampler(task)
        draw_row = sampling.disjoint_pair_sampler(task.seen_pairs)
        return lambda key, batch: Negatives(
            *jnp.asarray(task.seen_pairs)[draw_row(key, batch.seen_rows)].T
        )

    def _by_frequency(
        self, task: Task, key: PRNGKeyArray, batch: Batch
    ) -> Negatives | NegativeWeights:
        """Returns negatives among all other pairs, the half-right ones included."""
        shape = task.num_attributes, task.num_objects
        odds = jnp.full(shape, self.settings.unseen_odds)
        odds = odds.at[*task.seen_pairs.T].set(self.seen_odds()).ravel()
        true = batch.attributes * shape[1] + batch.objects
        if self.settings.every_negative:
            return sampling.probabilities_of_others(true, odds).reshape(-1, *shape)
        return Negatives(*jnp.divmod(sampling.other_by_odds(key, true, odds), shape[1]))

    def loss(self, batch: Batch, draws: Negatives | NegativeWeights) -> Loss:
        settings = self.settings
        a, o = batch.attributes, batch.objects

        # Eq. 1: decompose the image, and classify each part.
        v_a = self.attribute_decomposer(batch.features)
        v_o = self.object_decomposer(batch.features)
        cls = cross_entropy(self.attribute_classifier(v_a), a)
        cls += cross_entropy(self.object_classifier(v_o), o)

        x_a, x_o = self.attribute_visual_projection(v_a), self.object_visual_projection(v_o)
        w_a, w_o = self._words()
        visual_a, visual_o = self.composer.attribute(x_a), self.composer.object(x_o)
        words_a, words_o = self.composer.attribute(w_a), self.composer.object(w_o)
        anchor = self.anchor(batch.features)

        if isinstance(draws, Negatives):
            near_a, far_a = distances_to_rows(x_a, w_a, a, draws.attributes)
            near_o, far_o = distances_to_rows(x_o, w_o, o, draws.objects)
            attribute = _Halves(visual_a, words_a[a], words_a[draws.attributes])
            object_ = _Halves(visual_o, words_o[o], words_o[draws.objects])
            distances = self._distances_to_drawn(anchor, attribute, object_)
        else:
            rows, lift = jnp.arange(len(a)), jnp.s_[:, None, None]
            far_a = pairwise_distances(x_a, w_a)[:, :, None]
            far_o = pairwise_distances(x_o, w_o)[:, None, :]
            near_a, near_o = far_a[rows, a, 0][lift], far_o[rows, 0, o][lift]
            attribute = _Halves(visual_a[lift], words_a[a][lift], words_a[None, :, None])
            object_ = _Halves(visual_o[lift], words_o[o][lift], words_o[None, None, :])
            distances = self._distances_to_every(anchor, attribute, object_, batch)

        def over_negatives(values: Values) -> Float[Array, " batch"]:
            return values if isinstance(draws, Negatives) else (draws * values).sum(axis=(1, 2))

        # Eq. 2: a triplet in each subspace.
        conc = triplet(near_a, far_a, settings.margin) + triplet(near_o, far_o, settings.margin)

        # Eq. 3: the visual composition reconstructs the anchor.
        target = jax.lax.stop_gradient(anchor) if settings.detach_anchor else anchor
        visual = self._compose(visual_a, visual_o)
        rec = RECONSTRUCTIONS[settings.reconstruction](visual, target)

        alpha, beta = self._margin_factors(attribute, object_)
        if settings.composition_loss.endswith("quintuplet"):
            comp = self._quintuplet_loss(distances, batch, draws)
        else:
            comp = self._composition_loss(distances, alpha, beta)
        conc, comp, alpha, beta = map(over_negatives, (conc, comp, alpha, beta))

        terms = {
            "cls": settings.cls_weight * cls,
            "conc": settings.conc_weight * conc,
            "rec": settings.rec_weight * rec,
            "comp": settings.comp_weight * comp,
        }
        spreads = {"alpha_std": alpha.std(where=batch.mask), "beta_std": beta.std(where=batch.mask)}
        return Loss(terms, {"alpha": alpha, "beta": beta, **spreads})

    def _distances_to_drawn(
        self, anchor: Points, attribute: _Halves, object_: _Halves
    ) -> _Distances:
        return _Distances(
            distance(anchor, self._compose(attribute.word, object_.word)),
            distance(anchor, self._compose(attribute.negative, object_.word)),
            distance(anchor, self._compose(attribute.word, object_.negative)),
            distance(anchor, self._compose(attribute.negative, object_.negative)),
        )

    def _distances_to_every(
        self, anchor: Points, attribute: _Halves, object_: _Halves, batch: Batch
    ) -> _Distances:
        """Returns all four distances as parts of one table, which one matrix product gives."""
        (every,) = self._compose(attribute.negative, object_.negative)
        table = pairwise_distances(anchor, jax.lax.collapse(every, 0, 2))
        table = table.reshape(len(anchor), *every.shape[:2])
        rows, a, o = jnp.arange(len(anchor)), batch.attributes, batch.objects
        return _Distances(
            table[rows, a, o][:, None, None],
            table[rows, :, o][:, :, None],
            table[rows, a, :][:, None, :],
            table,
        )

    def _quintuplet_loss(
        self, distances: _Distances, batch: Batch, draws: Negatives | NegativeWeights
    ) -> Values:
        """Returns Table 3's L_quin."""
        positive, other_attribute, other_object, negative = distances
        m, a, o = self.settings.quintuplet_margin, batch.attributes, batch.objects
        pull = semi_positive(other_attribute, other_object, negative, m)
        if self.settings.composition_loss == "seen_quintuplet":
            seen = self.is_seen[...] > 0
            if isinstance(draws, Negatives):
                seen_a, seen_o = seen[draws.attributes, o], seen[a, draws.objects]
            else:
                seen_a, seen_o = seen.T[o][:, :, None], seen[a][:, None, :]
            # The unseen half-right pairs are put out of reach, so that no image pushes them away.
            other_attribute = jnp.where(seen_a, other_attribute, jnp.inf)
            other_object = jnp.where(seen_o, other_object, jnp.inf)
        push = quintuplet(positive, other_attribute, other_object, negative, m)
        return push + self.settings.quintuplet_pull * pull

    def _composition_loss(self, distances: _Distances, alpha: Values, beta: Values) -> Values:
        """Returns Eq. 4."""
        positive, other_attribute, other_object, negative = distances
        # The printed second term has (a, o') where the prose and the third term have (a', o').
        as_printed = self.settings.composition_loss == "as_printed"
        m = self.settings.margin
        return (
            triplet(positive, negative, m)
            + triplet(other_attribute, other_object if as_printed else negative, alpha * m)
            + triplet(other_object, negative, beta * m)
        )

    def _margin_factors(self, attribute: _Halves, object_: _Halves) -> tuple[Values, Values]:
        """Returns alpha and beta of Eqs. 5 and 6, from how far each hybrid lies from its words."""
        if not self.settings.adaptive_margins:
            half = jnp.full(attribute.word.shape[:-1], 0.5)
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
        """Applies g, given the outputs of its two halves."""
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
        """Scores by Eq. 7, or by log P(a) + log P(o) for Table 2's first rows."""
        if self.settings.score_with == "compositions":
            return super().score(images, pairs)
        attributes, objects = images
        return attributes[:, pairs[:, 0]] + objects[:, pairs[:, 1]]


def _negative_weights(task: Task, batch: Batch, seen_only: bool) -> NegativeWeights:
    """Returns the distribution that the samplers draw one negative from."""
    other_a = jnp.arange(task.num_attributes)[None, :, None] != batch.attributes[:, None, None]
    other_o = jnp.arange(task.num_objects)[None, None, :] != batch.objects[:, None, None]
    allowed = other_a & other_o
    if seen_only:
        seen = jnp.zeros_like(allowed[:1]).at[0, *task.seen_pairs.T].set(True)
        has_disjoint = (allowed & seen).any(axis=(1, 2), keepdims=True)
        allowed = seen & jnp.where(has_disjoint, allowed, other_a | other_o)
    return allowed / allowed.sum(axis=(1, 2), keepdims=True)
