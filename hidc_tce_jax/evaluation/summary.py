"""Reduces scores, a chunk of images at a time, to all that any protocol needs."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from hidc_tce_jax.evaluation.candidates import Candidates, Group

_SCORES_PER_CHUNK = 2**24
# Finding a maximum is far cheaper than ranking, so only the blocks with the highest are ranked.
_BLOCK = 128


class NonFiniteScoresError(ArithmeticError):
    def __init__(self, row: int) -> None:
        super().__init__(f"row {row} of the scores holds NaN or +inf")


@dataclasses.dataclass(frozen=True)
class Summary:
    """For each image, the k best of each group and the true pair's score.

    A group with fewer than k pairs is filled up with score -inf and column -1.
    """

    candidates: Candidates
    labels: Int[np.ndarray, " images"]  # The true pair's column.
    true_scores: Float[np.ndarray, " images"]
    top_scores: Float[np.ndarray, "images groups k"]
    top_columns: Int[np.ndarray, "images groups k"]

    @property
    def k(self) -> int:
        return self.top_scores.shape[2]

    @property
    def is_seen(self) -> Bool[np.ndarray, " images"]:
        return self.labels < self.candidates.sizes[Group.SEEN]

    def best_of(
        self, groups: Sequence[Group]
    ) -> tuple[Float[np.ndarray, "images k"], Int[np.ndarray, "images k"]]:
        """Returns the k best of these groups. A tie goes to a seen pair, then to the lowest."""
        scores = self.top_scores[:, groups].reshape(len(self.labels), -1)
        columns = self.top_columns[:, groups].reshape(len(self.labels), -1)
        pairs = self.candidates.pairs[columns]
        unseen = columns >= self.candidates.sizes[Group.SEEN]
        order = np.lexsort((pairs[..., 1], pairs[..., 0], unseen, -scores))[:, : self.k]
        return np.take_along_axis(scores, order, 1), np.take_along_axis(columns, order, 1)


def rows_per_chunk(images: int, pairs: int) -> int:
    return max(1, min(images, _SCORES_PER_CHUNK // pairs))


class Best(NamedTuple):
    """Some rows of a summary. A NaN has become +inf."""

    true_scores: Float[Array | np.ndarray, "*rows"]
    top_scores: Float[Array | np.ndarray, "*rows groups k"]
    top_columns: Int[Array | np.ndarray, "*rows groups k"]


def summarise(
    chunks: Iterable[Float[Array | np.ndarray, "_ pairs"]],
    labels: Int[np.ndarray, " images"],
    candidates: Candidates,
    k: int,
) -> Summary:
    """Summarises a score matrix whose rows come in chunks, in order."""
    blocks, start = [], 0
    for scores in chunks:
        chunk_labels = labels[start : start + len(scores)]
        # JAX would round float64 scores to float32, and so make ties.
        with jax.enable_x64(scores.dtype == np.float64):
            blocks.append(jax.device_get(find_best(scores, chunk_labels, candidates.sizes, k)))
        start += len(chunk_labels)
    return join(blocks, labels, candidates)


def join(
    blocks: Sequence[Best], labels: Int[np.ndarray, " images"], candidates: Candidates
) -> Summary:
    """Joins the blocks of a summary, which are on the host and in order."""
    true_scores, top_scores, top_columns = map(np.concatenate, zip(*blocks, strict=True))
    if (is_faulty := (top_scores == np.inf).any(axis=(1, 2))).any():
        raise NonFiniteScoresError(int(is_faulty.argmax()))
    return Summary(
        candidates,
        labels,
        true_scores.astype(np.float64),
        top_scores.astype(np.float64),
        np.where(top_scores == -np.inf, -1, top_columns),
    )


@functools.partial(jax.jit, static_argnames=("sizes", "k"))
def find_best(
    scores: Float[Array, "n pairs"], labels: Int[Array, " n"], sizes: tuple[int, ...], k: int
) -> Best:
    # top_k would rank 0.0 above -0.0, and a NaN by its sign.
    scores = jnp.where(scores == 0, 0, jnp.where(jnp.isnan(scores), jnp.inf, scores))
    scores = jnp.pad(scores, ((0, 0), (0, -scores.shape[1] % _BLOCK)))
    scores = jax.lax.optimization_barrier(scores)  # Or each use below would compute it again.
    maxima = scores.reshape(len(scores), -1, _BLOCK).max(axis=2)
    values, columns = [], []
    for start, end in itertools.pairwise(itertools.accumulate(sizes, initial=0)):
        first, last = -(-start // _BLOCK), end // _BLOCK  # Its whole blocks.
        if last - first > k:
            blocks = first + jnp.sort(jax.lax.top_k(maxima[:, first:last], k)[1])
            inside = blocks[:, :, None] * _BLOCK + jnp.arange(_BLOCK)[None, None]
            before, after = (
                jnp.tile(jnp.arange(*span), (len(scores), 1))
                for span in ((start, first * _BLOCK), (last * _BLOCK, end))
            )
            listed = jnp.concatenate([before, inside.reshape(len(scores), -1), after], axis=1)
            best, where = jax.lax.top_k(jnp.take_along_axis(scores, listed, axis=1), k)
            where = jnp.take_along_axis(listed, where, axis=1)
        else:
            filling = ((0, 0), (0, max(k - (end - start), 0)))
            group = jnp.pad(scores[:, start:end], filling, constant_values=-jnp.inf)
            best, where = jax.lax.top_k(group, k)
            where += start
        values.append(best)
        columns.append(where)
    true_scores = jnp.take_along_axis(scores, labels[:, None], axis=1)[:, 0]
    return Best(true_scores, jnp.stack(values, axis=1), jnp.stack(columns, axis=1))
