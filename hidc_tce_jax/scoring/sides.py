"""Reduces scores to all that an answer needs at any bias: the seen side's best, and the unseen."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from hidc_tce_jax.evaluation.deployed import Answers


def softmax(
    logits: Float[np.ndarray, "n classes"],
) -> tuple[Float[np.ndarray, "n classes"], Float[np.ndarray, " n"]]:
    """With the log of its normaliser. A row whose classes are all ruled out gives zeros."""
    top = logits.max(axis=1, keepdims=True, initial=-np.inf)
    values = np.exp(logits - np.where(top > -np.inf, top, 0))
    total = np.maximum(values.sum(axis=1, keepdims=True), 1)
    values /= total
    return values, (top + np.log(total))[:, 0]


class Sides(NamedTuple):
    """An axis of 2 is the seen side, then the unseen one."""

    pairs: Int[np.ndarray, "images 2 2"]  # Each side's best.
    scores: Float[np.ndarray, "images 2"]
    log_masses: Float[np.ndarray, "images 2"]  # logsumexp(scores / temperature)
    # [i, s, t, u]: within side u, the probability of target t of side s's best pair.
    shares: Float[np.ndarray, "images 2 3 2"]

    def answers(self, bias: float, temperature: float) -> Answers:
        """A tie goes to the seen pair."""
        offsets = np.array([0, bias])
        scores = self.scores + offsets
        chosen = np.arange(len(scores)), scores.argmax(axis=1)
        weights, _ = softmax(self.log_masses + offsets / temperature)
        probabilities = (self.shares[chosen] * weights[:, None]).sum(axis=2).clip(max=1)
        return Answers(self.pairs[chosen], scores[chosen], probabilities)


def find_sides(
    chunks: Iterable[Float[np.ndarray, "_ pairs"]],
    pairs: Int[np.ndarray, "pairs 2"],
    is_unseen: Bool[np.ndarray, " pairs"],
    temperature: float,
) -> Sides:
    """`chunks` gives the rows of the score matrix, without a bias."""
    sides = [np.flatnonzero(is_unseen == side) for side in (False, True)]

    def reduce(scores: Float[np.ndarray, "n pairs"]) -> Sides:
        count = len(scores)
        best, tops = np.zeros((count, 2, 2), np.int32), np.full((count, 2), -np.inf)
        masses, shares = tops.copy(), np.zeros((count, 2, 3, 2), np.float32)
        parts = {s: scores[:, columns] for s, columns in enumerate(sides) if len(columns)}
        for s, part in parts.items():
            best[:, s], tops[:, s] = pairs[sides[s][part.argmax(axis=1)]], part.max(axis=1)
        for u, part in parts.items():
            probabilities, masses[:, u] = softmax(part / temperature)
            shares[:, u, 0, u] = probabilities.max(axis=1)
            for s, column in np.ndindex(2, 2):
                is_alike = pairs[sides[u], column] == best[:, s, column, None]
                shares[:, s, 1 + column, u] = probabilities.sum(axis=1, where=is_alike)
        return Sides(best, tops, masses, shares)

    return Sides(*map(np.concatenate, zip(*map(reduce, chunks), strict=True)))
