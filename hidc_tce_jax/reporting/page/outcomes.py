"""What one seed predicts for each image, and the counts that a report shows of it."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from hidc_tce_jax.data.labels import NamedPair, Vocabulary
from hidc_tce_jax.evaluation.answers import Answers

# The groups of TCE's Figure 3: whether the attribute is right, and whether the object is.
KINDS = {
    "Both right": (True, True),
    "Right object, wrong attribute": (False, True),
    "Right attribute, wrong object": (True, False),
    "Both wrong": (False, False),
}


class PairCount(NamedTuple):
    pair: NamedPair
    is_seen: bool
    right: int
    images: int

    @property
    def share(self) -> float:
        return self.right / self.images


class Mistake(NamedTuple):
    pair: NamedPair
    is_seen: bool
    predicted: NamedPair
    times: int
    images: int  # Of the true pair.


class Confusion(NamedTuple):
    """A row for each true name, a column for each predicted one, and a last for all others."""

    names: list[str]
    counts: Int[np.ndarray, "shown columns"]
    left_out: int


def confusion(names: Sequence[str], both: Int[np.ndarray, "images 2"], most: int) -> Confusion:
    """`both` is true and predicted. Of too many names, those in the commonest mistakes."""
    cells, times = np.unique(both, axis=0, return_counts=True)
    worst_first = cells[np.lexsort((-times, cells[:, 0] == cells[:, 1]))]
    ranked = dict.fromkeys([*worst_first.ravel().tolist(), *range(len(names))])
    shown = sorted(list(ranked)[:most])
    places = np.full(len(names), len(shown))
    places[shown] = np.arange(len(shown))
    counts = np.zeros((len(shown) + 1, len(shown) + 1), int)
    np.add.at(counts, tuple(places[cells].T), times)
    return Confusion([names[index] for index in shown], counts[:-1], len(names) - len(shown))


@dataclasses.dataclass(frozen=True)
class Outcomes:
    vocabulary: Vocabulary
    files: list[str]
    labels: Int[np.ndarray, "images 2"]
    is_seen: Bool[np.ndarray, " images"]
    answers: Answers

    @property
    def predicted(self) -> Int[np.ndarray, "images 2"]:
        return self.answers.cells

    @property
    def is_right(self) -> Bool[np.ndarray, " images"]:
        return (self.predicted == self.labels).all(axis=1)

    def named(self, pair: Sequence[int] | Int[np.ndarray, " 2"]) -> NamedPair:
        return self.vocabulary.attributes[pair[0]], self.vocabulary.objects[pair[1]]

    def totals(self) -> dict[str, tuple[int, int]]:
        """How many are right, and of how many."""
        attribute, object_ = (self.predicted == self.labels).T
        hits = {
            "seen pairs": self.is_right[self.is_seen],
            "unseen pairs": self.is_right[~self.is_seen],
            "attributes": attribute,
            "objects": object_,
        }
        return {name: (int(hit.sum()), len(hit)) for name, hit in hits.items() if len(hit)}

    def by_pair(self) -> list[PairCount]:
        """The pairs that have images, in the vocabulary's order."""
        pairs, first, rows, images = np.unique(self.labels, True, True, True, axis=0)
        right = np.bincount(rows.ravel()[self.is_right], minlength=len(pairs))
        return [
            PairCount(self.named(pair), *counts)
            for pair, *counts in zip(
                pairs, self.is_seen[first].tolist(), right.tolist(), images.tolist(), strict=True
            )
        ]

    def mistakes(self, most: int) -> list[Mistake]:
        """The commonest first."""
        wrong = ~self.is_right
        times = collections.Counter(
            zip(
                map(self.named, self.labels[wrong]),
                map(self.named, self.predicted[wrong]),
                strict=True,
            )
        )
        counts = {count.pair: count for count in self.by_pair()}
        return [
            Mistake(pair, counts[pair].is_seen, predicted, n, counts[pair].images)
            for (pair, predicted), n in sorted(times.items(), key=lambda x: (-x[1], x[0]))[:most]
        ]

    def confusion(self, part: int, most: int) -> Confusion:
        """Of attributes (part 0) or objects (1)."""
        names = (self.vocabulary.attributes, self.vocabulary.objects)[part]
        both = np.stack([self.labels[:, part], self.predicted[:, part]], axis=1)
        return confusion(names, both, most)

    def examples(self, most: int) -> list[tuple[str, int, list[int]]]:
        """For each of the four kinds: its name, its size, and rows drawn without favour."""
        order = np.random.RandomState(0).permutation(len(self.files))
        matches = (self.predicted == self.labels)[order]
        members = {name: order[(matches == kind).all(axis=1)] for name, kind in KINDS.items()}
        return [(name, len(rows), rows[:most].tolist()) for name, rows in members.items()]

    def commonest_unseen(self, most: int) -> Int[np.ndarray, "pairs 2"]:
        """Chosen by the labels alone, so every run gets the same. One object's are together."""
        pairs, images = np.unique(self.labels[~self.is_seen], axis=0, return_counts=True)
        chosen = pairs[np.argsort(-images, kind="stable")[:most]]
        return chosen[np.lexsort(chosen.T)]
