"""The pairs that an image is ranked against, in groups that every protocol is a union of."""

import dataclasses
import enum
from collections.abc import Mapping

import numpy as np
from jaxtyping import Int

from hidc_tce_jax.data.labels import Vocabulary, rows_of


class Group(enum.IntEnum):
    SEEN = 0
    UNSEEN = 1  # Listed for the split that is scored.
    OTHER_SPLIT = 2  # Unseen, and listed only for another split.
    UNLISTED = 3


CANDIDATE_SETS = {
    "seen": (Group.SEEN,),
    "unseen": (Group.UNSEEN,),
    "closed_world": (Group.SEEN, Group.UNSEEN),
    "listed": (Group.SEEN, Group.UNSEEN, Group.OTHER_SPLIT),
    "open_world": tuple(Group),
}


@dataclasses.dataclass(frozen=True)
class Candidates:
    """Pairs sorted by group, so that each group is a slice of a score matrix's columns."""

    pairs: Int[np.ndarray, "pairs 2"]
    sizes: tuple[int, ...]

    @classmethod
    def for_split(
        cls,
        vocabulary: Vocabulary,
        listed: Mapping[str, Int[np.ndarray, "_ 2"]],
        split: str,
        *,
        open_world: bool,
    ) -> "Candidates":
        pairs = vocabulary.all_pairs()
        groups = np.full(len(pairs), Group.UNLISTED)
        for name, named in listed.items():
            rows = rows_of(named, pairs)
            group = {"train": Group.SEEN, split: Group.UNSEEN}.get(name, Group.OTHER_SPLIT)
            groups[rows] = np.minimum(groups[rows], group)
        order = np.argsort(groups, kind="stable")
        if not open_world:
            order = order[groups[order] != Group.UNLISTED]
        return cls(pairs[order], tuple(np.bincount(groups[order], minlength=len(Group)).tolist()))

    def count(self, candidate_set: str) -> int:
        return sum(self.sizes[group] for group in CANDIDATE_SETS[candidate_set])
