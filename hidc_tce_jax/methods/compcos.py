"""CompCos: Mancini et al., "Open World Compositional Zero-Shot Learning", CVPR 2021.

A cosine classifier whose classes are composed from word vectors. In the open world it also trains
against the unseen pairs, and pushes the less feasible ones further away.
"""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray
from optax import softmax_cross_entropy_with_integer_labels as cross_entropy

from hidc_tce_jax.layers import Constant, DropoutMLP, PairLinear
from hidc_tce_jax.losses import unit
from hidc_tce_jax.methods.contract import Batch, Loss, Method, Task
from hidc_tce_jax.settings import at_least

Table = Float[Array, "attributes objects"]


@dataclasses.dataclass(frozen=True)
class CompCosSettings:
    """The defaults are the authors', for UT-Zappos."""

    size: int = at_least(1, default=300)
    hidden_size: int = at_least(1, default=768)
    dropout: float = at_least(0, below=1, default=0.5)
    scale: float = at_least(0, default=50.0)
    open_world: bool = False
    feasibility_margin: float = at_least(0, default=1.0)
    warmup_epochs: float = at_least(1, default=100.0)
    feasibility_threshold: float = at_least(-1, default=-1.0)


class Pairs(NamedTuple):
    embeddings: Float[Array, "pairs size"]
    is_feasible: Bool[Array, " pairs"]


class CompCos(Method):
    Settings = CompCosSettings
    uses_word_vectors = True
    # Whoever searches for a pair takes it to be feasible.
    for_retrieval: ClassVar[Mapping[str, float]] = {"feasibility_threshold": -1.0}

    def __init__(self, settings: CompCosSettings, task: Task, rngs: nnx.Rngs) -> None:
        self.settings = settings
        self.seen_pairs = Constant(jnp.asarray(task.seen_pairs))
        self.attribute_embeddings = nnx.Param(jnp.asarray(task.attribute_vectors))
        self.object_embeddings = nnx.Param(jnp.asarray(task.object_vectors))
        sizes = [task.feature_size, settings.hidden_size, settings.size]
        self.image_encoder = DropoutMLP(sizes, rngs)
        self.composer = PairLinear(task.word_size, task.word_size, settings.size, rngs)
        # What the open-world loss takes off each pair's cosine.
        self.margins = Constant(jnp.zeros((task.num_attributes, task.num_objects)))

    def begin_epoch(self, epoch: Int[Array, ""], key: PRNGKeyArray) -> None:
        settings = self.settings
        margin = settings.feasibility_margin * jnp.minimum(epoch / settings.warmup_epochs, 1)
        # The first epoch shuts the unseen pairs out.
        margins = jnp.where(epoch == 0, 1e6, margin * self.feasibility())
        self.margins[...] = margins.at[*self.seen_pairs[...].T].set(0)

    def feasibility(self) -> Table:
        """Returns each pair's feasibility, which is the mean of two cosines.

        One is from the object to the nearest one seen with the attribute, and the other from the
        attribute to the nearest one seen with the object. Either is -1 if there is none.
        """
        a, o = self.seen_pairs[...].T
        attributes = unit(self.attribute_embeddings[...])
        objects = unit(self.object_embeddings[...])
        by_object = jax.ops.segment_max((objects @ objects.T)[o], a, len(attributes))
        by_attribute = jax.ops.segment_max((attributes @ attributes.T)[a], o, len(objects)).T
        return (by_object.clip(-1) + by_attribute.clip(-1)) / 2

    def loss(self, batch: Batch, draws: PRNGKeyArray) -> Loss:
        image = unit(self.image_encoder(batch.features, self.settings.dropout, draws))
        if self.settings.open_world:
            cosines = self._all_cosines(image) - self.margins[...][None]
            labels = batch.attributes * cosines.shape[2] + batch.objects
            cosines = cosines.reshape(len(image), -1)
        else:
            cosines, labels = image @ self._compose(self.seen_pairs[...]).T, batch.seen_rows
        return Loss({"pair": cross_entropy(self.settings.scale * cosines, labels)}, {})

    def _halves(self) -> tuple[Float[Array, "attributes size"], Float[Array, "objects size"]]:
        return (
            self.composer.attribute(self.attribute_embeddings[...]),
            self.composer.object(self.object_embeddings[...]),
        )

    def _compose(self, pairs: Int[Array, "pairs 2"]) -> Float[Array, "pairs size"]:
        u, v = self._halves()
        return unit(u[pairs[:, 0]] + v[pairs[:, 1]])

    def _all_cosines(self, image: Float[Array, "n size"]) -> Float[Array, "n attributes objects"]:
        """Returns x . (u + v) / ||u + v|| for all halves u and v, without forming the sums."""
        u, v = self._halves()
        squares = jnp.sum(u * u, axis=1)[:, None] + jnp.sum(v * v, axis=1)[None] + 2 * u @ v.T
        products = (image @ u.T)[:, :, None] + (image @ v.T)[:, None]
        return products * jax.lax.rsqrt(squares.clip(1e-12))[None]

    def embed_images(self, features: Float[Array, "n feature_size"]) -> Float[Array, "n size"]:
        return unit(self.image_encoder(features))

    def embed_pairs(self, pairs: Int[Array, "pairs 2"]) -> Pairs:
        is_feasible = self.feasibility() >= self.settings.feasibility_threshold
        is_feasible = is_feasible.at[*self.seen_pairs[...].T].set(True)
        return Pairs(self._compose(pairs), is_feasible[*pairs.T])

    def score(self, images: Float[Array, "n size"], pairs: Pairs) -> Float[Array, "n pairs"]:
        return jnp.where(pairs.is_feasible[None], images @ pairs.embeddings.T, -jnp.inf)
