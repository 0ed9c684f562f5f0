"""SymNet: Li, Xu, Mao and Lu, "Symmetry and Group in Attribute-Object Compositions", CVPR 2020.

One network adds an attribute to an image's embedding f (the paper's coupling, C) and another
removes it (decoupling, D). An image has the attribute if adding it moves f less than removing it.
a is the true attribute, and b another.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int
from optax import softmax_cross_entropy_with_integer_labels as cross_entropy

from hidc_tce_jax import sampling
from hidc_tce_jax.arrays import in_blocks
from hidc_tce_jax.layers import Constant, PairLinear, batch_norm, linear
from hidc_tce_jax.losses import distance, triplet
from hidc_tce_jax.methods.contract import Batch, Examples, Loss, Method, Sampler, Task
from hidc_tce_jax.settings import at_least

_MOMENTUM = 0.95
Probabilities = tuple[Float[Array, "n attributes"], Float[Array, "n objects"]]


@dataclasses.dataclass(frozen=True)
class SymNetSettings:
    """The defaults are the authors', for UT-Zappos's natural split."""

    size: int = at_least(1, default=300)
    hidden_size: int = at_least(1, default=512)
    transform_size: int = at_least(1, default=512)
    object_size: int = at_least(1, default=1024)
    attribute_inputs: Literal["one_hot", "word_vectors"] = "one_hot"
    margin: float = at_least(0, default=0.5)
    attribute_weight: float = at_least(0, default=1.0)
    object_weight: float = at_least(0, default=0.01)
    triplet_weight: float = at_least(0, default=1.0)
    symmetry_weight: float = at_least(0, default=0.02)
    axiom_weight: float = at_least(0, default=0.01)
    move_scale: float = at_least(0, default=1.0)


class _MLP(nnx.Module):
    """Every linear layer, the last too, is followed by BatchNorm, which stands in for its bias."""

    def __init__(self, sizes: Sequence[int], rngs: nnx.Rngs) -> None:
        self.layers = nnx.List(linear(*two, rngs, bias=False) for two in itertools.pairwise(sizes))
        self.norms = nnx.List(batch_norm(size, rngs, _MOMENTUM) for size in sizes[1:])

    def __call__(self, x: Float[Array, "*rows inputs"]) -> Float[Array, "*rows outputs"]:
        for position, (layer, norm) in enumerate(zip(self.layers, self.norms, strict=True)):
            x = norm(layer(jax.nn.relu(x) if position else x))
        return x


class _Transform(nnx.Module):
    """The network C or D: MLP([f * (1 + sigmoid(MLP(e))); e]), for an attribute's vector e."""

    def __init__(self, settings: SymNetSettings, inputs: int, rngs: nnx.Rngs) -> None:
        self.gate = _MLP([inputs, settings.hidden_size, settings.size], rngs)
        self.hidden = PairLinear(inputs, settings.size, settings.transform_size, rngs, bias=False)
        self.norm = batch_norm(settings.transform_size, rngs, _MOMENTUM)
        self.output = _MLP([settings.transform_size, settings.size], rngs)

    def __call__(
        self,
        f: Float[Array, "#k n size"],
        attributes: Int[Array, "k #n"],
        vectors: Float[Array, "attributes inputs"],
    ) -> Float[Array, "k n size"]:
        gated = f * (1 + jax.nn.sigmoid(self.gate(vectors)))[attributes]
        hidden = self.hidden.attribute(vectors)[attributes] + self.hidden.object(gated)
        return self.output(jax.nn.relu(self.norm(hidden)))


class SymNet(Method):
    Settings = SymNetSettings

    @classmethod
    def needs_word_vectors(cls, settings: SymNetSettings) -> bool:
        return settings.attribute_inputs == "word_vectors"

    def __init__(self, settings: SymNetSettings, task: Task, rngs: nnx.Rngs) -> None:
        self.settings, size, hidden = settings, settings.size, settings.hidden_size
        one_hot = settings.attribute_inputs == "one_hot"
        vectors = jnp.eye(task.num_attributes) if one_hot else jnp.asarray(task.attribute_vectors)
        self.attribute_vectors = Constant(vectors)
        self.class_weights = Constant(jnp.ones(task.num_objects))
        self.image_encoder = _MLP([task.feature_size, size], rngs)
        self.add = _Transform(settings, vectors.shape[1], rngs)
        self.remove = _Transform(settings, vectors.shape[1], rngs)
        self.attribute_classifier = _MLP([size, hidden, task.num_attributes], rngs)
        self.object_classifier = _MLP([size, hidden, task.num_objects], rngs)
        # It gives P(o) for scoring, and shares no weight with the rest.
        self.object_scorer = _MLP([task.feature_size, settings.object_size, task.num_objects], rngs)

    @classmethod
    def fit(cls, settings: SymNetSettings, task: Task, examples: Examples) -> dict[str, np.ndarray]:
        counts = np.bincount(examples.objects, minlength=task.num_objects).clip(min=1)
        return {"class_weights": -np.log(counts / counts.sum(), dtype=np.float32)}

    def sampler(self, task: Task) -> Sampler:
        return lambda key, batch: sampling.other_than(key, batch.attributes, task.num_attributes)

    def loss(self, batch: Batch, draws: Int[Array, " batch"]) -> Loss:
        settings, a, b, o = self.settings, batch.attributes, draws, batch.objects
        f, each = self.image_encoder(batch.features), jnp.arange(len(a))
        added, removed = self._every_attribute(f)
        moved_by_adding = distance(added, f[None]).T
        moved_by_removing = distance(removed, f[None]).T
        c_a, c_b, d_a, d_b = added[a, each], added[b, each], removed[a, each], removed[b, each]

        # These are copies, so that only the transforms that are scored update their statistics.
        add, remove, vectors = nnx.clone(self.add), nnx.clone(self.remove), self.attribute_vectors
        c_b_d_b, c_a_d_a, c_a_d_b = add(
            jnp.stack([d_b, d_a, d_b]), jnp.stack([b, a, a]), vectors[...]
        )
        d_a_c_a, d_b_c_b, d_b_c_a = remove(
            jnp.stack([c_a, c_b, c_a]), jnp.stack([a, b, b]), vectors[...]
        )

        symmetry = distance(c_a, f) + distance(d_b, f)
        closure = distance(d_a_c_a, d_a) + distance(c_b_d_b, c_b)
        invertibility = distance(c_a_d_a, f) + distance(d_b_c_b, f)
        commutativity = distance(d_b_c_a, c_a_d_b)
        moves = triplet(distance(f, c_a), distance(f, d_a), settings.margin)
        moves += triplet(distance(f, d_b), distance(f, c_b), settings.margin)

        attribute = cross_entropy(self.attribute_classifier(f), a)
        attribute += _log_loss_of_absence(self.attribute_classifier(d_a), a)
        attribute += cross_entropy(-moved_by_adding, a) + cross_entropy(moved_by_removing, a)
        object_ = sum(cross_entropy(self.object_classifier(x), o) for x in (f, d_a, c_b))
        scorer = cross_entropy(self.object_scorer(batch.features), o)
        terms = {
            "attribute": settings.attribute_weight * attribute,
            "object": settings.object_weight * self.class_weights[o] * object_,
            "triplet": settings.triplet_weight * moves,
            "symmetry": settings.symmetry_weight * symmetry,
            "axioms": settings.axiom_weight * (closure + invertibility + commutativity),
            "object_scorer": self.class_weights[o] * scorer,
        }
        return Loss(terms, {})

    def _every_attribute(
        self, f: Float[Array, "n size"]
    ) -> tuple[Float[Array, "attributes n size"], Float[Array, "attributes n size"]]:
        vectors = self.attribute_vectors[...]
        every = jnp.arange(len(vectors))[:, None]
        return self.add(f[None], every, vectors), self.remove(f[None], every, vectors)

    def embed_images(self, features: Float[Array, "n feature_size"]) -> Probabilities:
        def relative_moves(f: Float[Array, "block size"]) -> Float[Array, "block attributes"]:
            added, removed = self._every_attribute(f)
            return (distance(removed, f[None]) - distance(added, f[None])).T

        width = len(self.attribute_vectors) * self.settings.transform_size
        moves = in_blocks(relative_moves, self.image_encoder(features), width)
        attributes = jax.nn.softmax(self.settings.move_scale * moves)
        return attributes, jax.nn.softmax(self.object_scorer(features))

    def embed_pairs(self, pairs: Int[Array, "pairs 2"]) -> Int[Array, "pairs 2"]:
        return pairs

    def score(self, images: Probabilities, pairs: Int[Array, "pairs 2"]) -> Float[Array, "n pairs"]:
        attributes, objects = images
        return attributes[:, pairs[:, 0]] * objects[:, pairs[:, 1]]


def _log_loss_of_absence(
    logits: Float[Array, "n classes"], labels: Int[Array, " n"]
) -> Float[Array, " n"]:
    """Returns -log(1 - p(label)), which is finite even where p rounds to 1."""
    others = jnp.arange(logits.shape[1])[None] != labels[:, None]
    return jax.nn.logsumexp(logits, axis=1) - jax.nn.logsumexp(logits, axis=1, where=others)
