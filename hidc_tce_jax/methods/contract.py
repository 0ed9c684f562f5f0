"""What a method is given, and what it must provide."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from hidc_tce_jax import losses


@dataclasses.dataclass(frozen=True)
class Task:
    """What a method may know before it sees an image. A pair is (attribute, object) indices."""

    num_attributes: int
    num_objects: int
    feature_size: int
    seen_pairs: Int[np.ndarray, "seen 2"]
    # These have no columns unless the method sets `uses_word_vectors`.
    attribute_vectors: Float[np.ndarray, "attributes word_size"]
    object_vectors: Float[np.ndarray, "objects word_size"]


class Batch(NamedTuple):
    features: Float[Array, "batch feature_size"]
    attributes: Int[Array, " batch"]
    objects: Int[Array, " batch"]
    seen_rows: Int[Array, " batch"]  # The true pair's row in Task.seen_pairs.
    mask: Bool[Array, " batch"]  # False for the examples that fill up an epoch's last batch.


class Loss(NamedTuple):
    """Named values, each a scalar or one for each example. All are logged."""

    terms: dict[str, Array]  # Already weighted: the sum of their means is minimised.
    statistics: dict[str, Array]


Sampler = Callable[[PRNGKeyArray, Batch], Any]


class Method(nnx.Module, abc.ABC):
    """A network with its loss. Its top-level attributes are its parameter groups."""

    # A frozen dataclass: the keys of config.model.
    Settings: ClassVar[type]
    uses_word_vectors: ClassVar[bool] = False

    @abc.abstractmethod
    def __init__(self, settings: Any, task: Task, rngs: nnx.Rngs) -> None: ...

    @abc.abstractmethod
    def sampler(self, task: Task) -> Sampler:
        """A function that draws all that is random in one step: negatives, or a dropout key."""

    @abc.abstractmethod
    def loss(self, batch: Batch, draws: Any) -> Loss:
        """The loss for a batch and what the sampler drew. It may update running statistics."""

    @abc.abstractmethod
    def embed_images(self, features: Float[Array, "n feature_size"]) -> Any:
        """The part of scoring that depends on the images alone."""

    @abc.abstractmethod
    def embed_pairs(self, pairs: Int[Array, "pairs 2"]) -> Any:
        """The part of scoring that depends on the candidates alone. It is computed once."""

    def score(self, images: Any, pairs: Any) -> Float[Array, "n pairs"]:
        """Compares the two embeddings; higher is better. By default, minus their distance."""
        return -losses.pairwise_distances(images, pairs)
