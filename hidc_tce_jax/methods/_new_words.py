"""Any method of pairs, with words that it had no photo of. docs/text.md has the equations.

The text tower says how likely each new word is. The rest of the probability is divided among
the known words by a mix of the trained head and the text tower.
"""

import dataclasses
import functools
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from hidc_tce_jax.layers import Constant
from hidc_tce_jax.losses import unit
from hidc_tce_jax.methods.contract import Batch, Loss, Method, Task

TINY = 1e-30  # The least probability that a word is given.


def have_photos(task: Task) -> tuple[Bool[np.ndarray, " attributes"], Bool[np.ndarray, " objects"]]:
    """Says which attributes and which objects had training photos."""
    a, o = task.seen_pairs.T
    return np.isin(np.arange(task.num_attributes), a), np.isin(np.arange(task.num_objects), o)


class Images(NamedTuple):
    head: Any
    by_text: Float[Array, "n listed"]  # The text tower's probabilities.


class Pairs(NamedTuple):
    ids: Int[Array, "rows 2"]  # The listed pairs, and then those that were asked about.
    head: Any


class WithNewWords(Method):
    """Its scores are log-probabilities among the listed pairs."""

    head_kind: ClassVar[type[Method]]

    def __init__(self, settings: Any, task: Task, rngs: nnx.Rngs) -> None:
        assert task.new_words
        self.settings, self.about = settings, task.new_words
        attributes, objects = self.about.trained_shape
        trained = dataclasses.replace(
            task,
            num_attributes=attributes,
            num_objects=objects,
            attribute_vectors=task.attribute_vectors[:attributes],
            object_vectors=task.object_vectors[:objects],
            listed_pairs=task.listed_pairs[(task.listed_pairs < (attributes, objects)).all(axis=1)],
            attribute_names=task.attribute_names[:attributes],
            new_words=None,
        )
        self.head = self.head_kind(settings, trained, rngs)
        self.listed, self.seen = (
            Constant(jnp.asarray(pairs)) for pairs in (task.listed_pairs, task.seen_pairs)
        )
        self.known_attributes, self.known_objects = map(
            Constant, map(jnp.asarray, have_photos(task))
        )
        self.prompts = Constant(jnp.zeros((len(task.listed_pairs), self.about.text_size)))
        self.standardization = Constant(jnp.zeros((2, self.about.text_size)))  # Mean and scale.
        self.mix = Constant(jnp.zeros(3))  # The head's weight, the text's, and the head's bias.

    def loss(self, batch: Batch, draws: Any) -> Loss:
        raise NotImplementedError("Words are added after training.")

    @property
    def _head(self) -> Method:
        self.head.settings = self.settings
        return self.head

    def embed_images(self, features: Float[Array, "n feature_size"]) -> Images:
        mean, scale = self.standardization[:, None]
        images = features[:, self.about.text_start :][:, : self.about.text_size] * scale + mean
        by_text = jax.nn.softmax(unit(images) @ self.prompts[...].T)
        return Images(self._head.embed_images(features), by_text)

    def embed_pairs(self, pairs: Int[Array, "pairs 2"]) -> Pairs:
        ids = jnp.concatenate([self.listed[...], pairs])
        # What the head says of a pair with a new word is not used.
        return Pairs(ids, self._head.embed_pairs(ids % jnp.array([self.about.trained_shape])))

    def score(self, images: Images, pairs: Pairs) -> Float[Array, "n pairs"]:
        known = self.known_attributes[...], self.known_objects[...]
        listed, (a, o) = len(self.listed[...]), pairs.ids.T
        has_word = [jax.nn.one_hot(pairs.ids[:listed, n], len(known[n])) for n in (0, 1)]
        head_weight, text_weight, bias = self.mix[...]
        is_seen = jnp.zeros((len(known[0]), len(known[1]))).at[*self.seen[...].T].set(1)[a, o]

        text = [jnp.maximum(images.by_text @ words, TINY) for words in has_word]
        mixed = head_weight * (
            self._head.score(images.head, pairs.head) + bias * (1 - is_seen)[None]
        )
        mixed += text_weight * (jnp.log(text[0])[:, a] + jnp.log(text[1])[:, o])
        is_known = (known[0][a] & known[1][o])[None]
        mixed = jnp.where(is_known, mixed, -jnp.inf)
        mixed -= jax.nn.logsumexp(mixed[:, :listed], axis=1, keepdims=True)

        # A word's factor is the text's probability of a new word, or of all the known ones.
        factors, alone = [], []
        for by_text, words, has_photos in zip(text, has_word, known, strict=True):
            of_known = (by_text @ has_photos.astype(by_text.dtype))[:, None]
            factors.append(jnp.log(jnp.where(has_photos[None], of_known, by_text)))
            marginal = jnp.maximum(jnp.exp(mixed[:, :listed]) @ words, TINY)
            alone.append(jnp.where(has_photos[None], jnp.log(marginal), 0))
        among_known = jnp.where(is_known, mixed, alone[0][:, a] + alone[1][:, o])
        return (among_known + factors[0][:, a] + factors[1][:, o])[:, listed:]


@functools.cache  # So that equal networks share their compiled programs.
def with_new_words(kind: type[Method]) -> type[Method]:
    return type(f"{kind.__name__}WithNewWords", (WithNewWords,), {"head_kind": kind})
