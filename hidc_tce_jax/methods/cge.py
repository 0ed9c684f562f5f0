"""CGE: Naeem, Xian, Tombari and Akata, "Learning Graph Embeddings for Compositional Zero-shot
Learning", CVPR 2021, on frozen features.

A two-layer graph convolution gives each pair a classifier. The graph has a node for each attribute,
each object and each listed pair, so it knows which pairs the held-out splits list. A pair links its
attribute, its object and its own node with each other, and every node is its own neighbour.
"""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray
from optax import softmax_cross_entropy_with_integer_labels as cross_entropy

from hidc_tce_jax.arrays import in_blocks
from hidc_tce_jax.data.labels import rows_of
from hidc_tce_jax.layers import Constant, DropoutMLP, dropout, keys, linear
from hidc_tce_jax.losses import unit
from hidc_tce_jax.methods.contract import Batch, Loss, Method, Task
from hidc_tce_jax.settings import at_least


@dataclasses.dataclass(frozen=True)
class CGESettings:
    size: int = at_least(1, default=300)
    graph_size: int = at_least(1, default=4096)
    image_sizes: tuple[int, ...] = at_least(1, default=(768, 1024))
    dropout: float = at_least(0, below=1, default=0.5)


class CGE(Method):
    Settings = CGESettings
    uses_word_vectors = True

    def __init__(self, settings: CGESettings, task: Task, rngs: nnx.Rngs) -> None:
        self.settings, self.num_attributes = settings, task.num_attributes
        # The inputs of the word nodes: attributes, then objects.
        self.words = Constant(jnp.concatenate([task.attribute_vectors, task.object_vectors]))
        self.listed_pairs = Constant(jnp.asarray(task.listed_pairs))
        self.seen_rows = Constant(jnp.asarray(rows_of(task.seen_pairs, task.listed_pairs)))
        sizes = [task.feature_size, *settings.image_sizes, settings.size]
        self.image_encoder = DropoutMLP(sizes, rngs)
        self.first_convolution = linear(task.word_size, settings.graph_size, rngs)
        self.second_convolution = linear(settings.graph_size, settings.size, rngs)

    def loss(self, batch: Batch, draws: PRNGKeyArray) -> Loss:
        rate, seen = self.settings.dropout, self.seen_rows[...]
        image_key, word_key, pair_key, word_layer_key, pair_layer_key = keys(draws, 5)
        ends = self._ends(self.listed_pairs[...])
        words = dropout(self.words[...], rate, word_key)
        pairs = dropout(self.words[ends].mean(axis=1), rate, pair_key)
        hidden_words = dropout(self._hidden_words(words, pairs), rate, word_layer_key)
        hidden_pairs = self._hidden(_mean_for_pairs(pairs[seen], words, ends[seen]))
        hidden_pairs = dropout(hidden_pairs, rate, pair_layer_key)
        classifiers = self._output(hidden_pairs, hidden_words, ends[seen])
        image = jax.nn.relu(self.image_encoder(batch.features, rate, image_key))
        return Loss({"pair": cross_entropy(image @ classifiers.T, batch.seen_rows)}, {})

    def _ends(self, pairs: Int[Array, "pairs 2"]) -> Int[Array, "pairs 2"]:
        """Returns each pair's two word nodes."""
        return pairs.at[:, 1].add(self.num_attributes)

    def _hidden(self, means: Float[Array, "nodes word_size"]) -> Float[Array, "nodes graph_size"]:
        return jax.nn.relu(self.first_convolution(means))

    def _hidden_words(
        self, words: Float[Array, "words word_size"], pairs: Float[Array, "listed word_size"]
    ) -> Float[Array, "words graph_size"]:
        """Convolves each word with itself, its pairs, and the other word of each of those."""
        ends = self._ends(self.listed_pairs[...])
        totals = words.at[ends].add(pairs[:, None] + words[ends[:, ::-1]])
        return self._hidden(totals / jnp.ones(len(words)).at[ends].add(2)[:, None])

    def _output(
        self,
        hidden_pairs: Float[Array, "pairs graph_size"],
        hidden_words: Float[Array, "words graph_size"],
        ends: Int[Array, "pairs 2"],
    ) -> Float[Array, "pairs size"]:
        return unit(self.second_convolution(_mean_for_pairs(hidden_pairs, hidden_words, ends)))

    def embed_images(self, features: Float[Array, "n feature_size"]) -> Float[Array, "n size"]:
        return jax.nn.relu(self.image_encoder(features))

    def embed_pairs(self, pairs: Int[Array, "pairs 2"]) -> Float[Array, "pairs size"]:
        """A pair that is not listed reads from its two words, and changes no other node."""
        words = self.words[...]
        listed = words[self._ends(self.listed_pairs[...])].mean(axis=1)
        hidden_words = self._hidden_words(words, listed)

        def classifiers(ends: Int[Array, "block 2"]) -> Float[Array, "block size"]:
            hidden_pairs = self._hidden(_mean_for_pairs(words[ends].mean(axis=1), words, ends))
            return self._output(hidden_pairs, hidden_words, ends)

        return in_blocks(classifiers, self._ends(pairs), self.settings.graph_size)

    def score(
        self, images: Float[Array, "n size"], pairs: Float[Array, "pairs size"]
    ) -> Float[Array, "n pairs"]:
        return images @ pairs.T


def _mean_for_pairs(
    pairs: Float[Array, "pairs size"],
    words: Float[Array, "words size"],
    ends: Int[Array, "pairs 2"],
) -> Float[Array, "pairs size"]:
    """Returns the mean of a pair's neighbours: itself, its attribute and its object."""
    return (pairs + words[ends[:, 0]] + words[ends[:, 1]]) / 3
