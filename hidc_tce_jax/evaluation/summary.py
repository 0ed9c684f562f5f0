"""Reduces scores, a chunk of images at a time, to all that any protocol needs."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from hidc_tce_jax.evaluation.candidates import Candidates, Group

_SCORES_PER_CHUNK = 2**24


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
        """The k best among these groups. A tie goes to a seen pair, then to the lowest pair."""
        scores = self.top_scores[:, groups].reshape(len(self.labels), -1)
        columns = self.top_columns[:, groups].reshape(len(self.labels), -1)
        pairs = self.candidates.pairs[columns]
        unseen = columns >= self.candidates.sizes[Group.SEEN]
        order = np.lexsort((pairs[..., 1], pairs[..., 0], unseen, -scores))[:, : self.k]
        return np.take_along_axis(scores, order, 1), np.take_along_axis(columns, order, 1)


def rows_per_chunk(images: int, pairs: int) -> int:
    return max(1, min(images, _SCORES_PER_CHUNK // pairs))


def summarise(
    chunks: Iterable[Float[Array | np.ndarray, "_ pairs"]],
    labels: Int[np.ndarray, " images"],
    candidates: Candidates,
    k: int,
) -> Summary:
    """`chunks` gives the rows of the score matrix, in order."""
    parts, start = [], 0
    for scores in chunks:
        own = labels[start : start + len(scores)]
        # JAX would round float64 scores to float32, and so make ties.
        with jax.enable_x64(scores.dtype == np.float64):
            *part, is_sound = jax.device_get(_reduce(scores, own, candidates.sizes, k))
        if not is_sound.all():
            raise NonFiniteScoresError(start + int(np.argmin(is_sound)))
        parts.append(part)
        start += len(own)
    true_scores, top_scores, top_columns = map(np.concatenate, zip(*parts, strict=True))
    return Summary(
        candidates,
        labels,
        true_scores.astype(np.float64),
        top_scores.astype(np.float64),
        np.where(top_scores == -np.inf, -1, top_columns),
    )


@functools.partial(jax.jit, static_argnames=("sizes", "k"))
def _reduce(
    scores: Float[Array, "n pairs"], labels: Int[Array, " n"], sizes: tuple[int, ...], k: int
) -> tuple[Float[Array, " n"], Float[Array, "n groups k"], Int[Array, "n groups k"], Array]:
    values, columns, start = [], [], 0
    for size in sizes:
        group = scores[:, start : start + size]
        group = jnp.pad(group, ((0, 0), (0, max(k - size, 0))), constant_values=-jnp.inf)
        # top_k would rank 0.0 above -0.0.
        best, where = jax.lax.top_k(jnp.where(group == 0, 0, group), k)
        values.append(best)
        columns.append(where + start)
        start += size
    true_scores = jnp.take_along_axis(scores, labels[:, None], axis=1)[:, 0]
    is_sound = jnp.all(scores < jnp.inf, axis=1)
    return true_scores, jnp.stack(values, axis=1), jnp.stack(columns, axis=1), is_sound
