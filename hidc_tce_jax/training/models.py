"""A method's network as plain arrays: a structure kept once, and weights that jit can carry."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from hidc_tce_jax.data.labels import rows_of
from hidc_tce_jax.evaluation.candidates import Candidates
from hidc_tce_jax.evaluation.summary import Summary, rows_per_chunk, summarise
from hidc_tce_jax.methods import find_method
from hidc_tce_jax.methods.contract import Method, Task
from hidc_tce_jax.settings import RunSettings, parse_settings


class Weights(NamedTuple):
    """Nested dicts of arrays, keyed by the network's attribute names."""

    params: dict[Any, Any]
    buffers: dict[Any, Any]  # What is not trained: constants and running statistics.


def weights_of(method: Method) -> Weights:
    return Weights(*map(nnx.to_pure_dict, nnx.state(method, nnx.Param, ...)))


@jax.jit
def of_seed(weights: Weights, position: int | Int[Array, ""]) -> Weights:
    """One seed's weights, from weights with a leading axis of seeds."""
    return jax.tree.map(lambda stacked: stacked[position], weights)


class Model:
    def __init__(self, settings: RunSettings, task: Task) -> None:
        kind = find_method(settings.method)
        own: Any = parse_settings(kind.Settings, settings.model, "config.model")
        self.task = task
        self._build = lambda key: kind(own, task, nnx.Rngs(key))
        # The network with shapes in place of arrays.
        self.outline: Method = nnx.eval_shape(lambda: self._build(jax.random.key(0)))
        self._graph, _ = nnx.split(self.outline)
        self._embed_pairs = jax.jit(functools.partial(self._infer, _embed_pairs))
        self._score = jax.jit(functools.partial(self._infer, _score))

    def initial_weights(self, key: PRNGKeyArray) -> Weights:
        return weights_of(self._build(key))

    def bind(self, weights: Weights) -> Method:
        return nnx.merge(self._graph, weights.params, weights.buffers, copy=True)

    def summarise(
        self,
        weights: Weights,
        features: Float[Array | np.ndarray, "images size"],
        labels: Int[np.ndarray, "images 2"],
        candidates: Candidates,
        k: int,
    ) -> Summary:
        """Scores the images against the candidates, never holding the whole matrix."""
        chunks = self.score_chunks(weights, features, candidates.pairs)
        return summarise(chunks, rows_of(labels, candidates.pairs), candidates, k)

    def score_chunks(
        self,
        weights: Weights,
        features: Float[Array | np.ndarray, "images size"],
        pairs: Int[np.ndarray, "pairs 2"],
    ) -> Iterator[Float[Array, "_ pairs"]]:
        embedded = self._embed_pairs(weights, pairs)
        step = rows_per_chunk(len(features), len(pairs))
        for start in range(0, len(features), step):
            yield self._score(weights, features[start : start + step], embedded)

    def _infer(self, function: Any, weights: Weights, *inputs: Any) -> Any:
        method = self.bind(weights)
        method.eval()
        # A ranking must not depend on an accelerator's reduced precision.
        with jax.default_matmul_precision("highest"):
            return function(method, *inputs)


def _embed_pairs(method: Method, pairs: Int[Array, "pairs 2"]) -> Any:
    return method.embed_pairs(pairs)


def _score(method: Method, features: Float[Array, "n size"], pairs: Any) -> Float[Array, "n pairs"]:
    return method.score(method.embed_images(features), pairs)
