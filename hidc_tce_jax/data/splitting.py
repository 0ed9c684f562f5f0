"""Makes a compositional split: some pairs are unseen, and every attribute and object is seen."""

import itertools
from typing import Any

import numpy as np
from jaxtyping import Int

from feature_extraction.common.errors import InputError

TRAIN, VAL, TEST = range(3)
_SEEN_SHARE = 0.1  # Of the seen pairs' images, for each of validation and test.
_FIRST_CHOICES = 50


class NoSplitError(InputError):
    """No pair can be left out of training."""


def make_split(
    labels: Int[np.ndarray, "images 2"], groups: Int[np.ndarray, " images"], share: float, seed: int
) -> Int[np.ndarray, " images"]:
    """Each image's split. Labels and groups are numbered from 0, without gaps.

    Up to `share` of the pairs, and of the images, become unseen, half for test and half for
    validation. Each gets one pair in any case, if the labels allow it.
    """
    # RandomState's stream is frozen, so a seed means the same split under every NumPy version.
    random = np.random.RandomState(seed)
    pairs, pair_of = np.unique(labels, axis=0, return_inverse=True)
    from scipy.sparse import csr_array  # Slow to import, and answering does without.

    counts = csr_array((np.ones(len(labels), int), (groups, pair_of.ravel())))
    order = random.permutation(len(pairs))
    split = _Split(pairs, counts)
    for pair, side in itertools.product(order.tolist(), (TEST, VAL)):
        if split.is_smaller(side):
            split.hold_out_pair(pair, side, share)
    if not all(split.unseen[side] for side in (TEST, VAL)):
        split = _smallest_split(pairs, counts, order)
    split.hold_out_seen(random)
    return split.sides[groups]


class _Split:
    """Groups leave training one at a time. `counts` is each group's images of each pair."""

    def __init__(self, pairs: Int[np.ndarray, "pairs 2"], counts: Any) -> None:
        self._counts, self._by_pair = counts, counts.tocsc()
        # Attributes and objects in one numbering.
        self._words = pairs + np.array([[0, pairs[:, 0].max() + 1]])
        self._images = np.zeros((3, len(pairs)), int)  # Of each pair, in each split.
        self._images[TRAIN] = counts.sum(axis=0)
        self._word_totals = np.bincount(self._words.ravel(), self._images[TRAIN].repeat(2))
        self._word_images = self._word_totals.copy()  # In training.
        self._sizes = np.array([counts.sum(), 0, 0])
        self.sides = np.full(counts.shape[0], TRAIN)
        self.unseen = {VAL: 0, TEST: 0}

    def is_smaller(self, side: int) -> bool:
        return self.unseen[side] <= min(self.unseen.values())

    def hold_out_pair(self, pair: int, side: int, share: float | None) -> bool:
        """Moves every group with the pair, if it can. Without a share, only the rules bind."""
        groups = self._by_pair.indices[slice(*self._by_pair.indptr[pair : pair + 2])]
        groups = groups[self.sides[groups] == TRAIN]
        if not len(groups):
            return False
        taken = self._counts[groups]
        pairs, images = _sums(taken.indices, taken.data)
        words, word_images = _sums(self._words[pairs].ravel(), images.repeat(2))
        left = self._word_images[words] - word_images
        emptied = pairs[self._images[TRAIN, pairs] == images]
        # A pair that is unseen in both would let validation choose for the test set.
        if not left.all() or self._images[VAL + TEST - side, emptied].any():
            return False
        if share is not None and (
            self.unseen[side] + len(emptied) > max(1, share / 2 * len(self._words))
            or self._sizes[side] + images.sum() > share / 2 * self._sizes.sum()
            or (left < self._word_totals[words] / 2).any()
        ):
            return False
        self.sides[groups] = side
        self._images[TRAIN, pairs] -= images
        self._images[side, pairs] += images
        self._word_images[words] = left
        self._sizes[TRAIN] -= images.sum()
        self._sizes[side] += images.sum()
        self.unseen[side] += len(emptied)
        return True

    def hold_out_seen(self, random: np.random.RandomState) -> None:
        """Takes groups at even steps, pair by pair. Each pair keeps at least half of its images."""
        counts = self._counts
        starts, pairs, images = (
            array.tolist() for array in (counts.indptr, counts.indices, counts.data)
        )
        spare = (self._images[TRAIN] // 2).tolist()
        groups = random.permutation(np.flatnonzero(self.sides == TRAIN))
        first_pairs = counts.indices[counts.indptr[groups]]
        owed = {TEST: 0.0, VAL: 0.0}
        for group in groups[np.argsort(first_pairs, kind="stable")].tolist():
            entries = range(starts[group], starts[group + 1])
            if any(images[entry] > spare[pairs[entry]] for entry in entries):
                continue
            size = sum(images[entry] for entry in entries)
            owed = {side: due + _SEEN_SHARE * size for side, due in owed.items()}
            side = max(owed, key=owed.__getitem__)
            if owed[side] > 0:
                self.sides[group] = side
                owed[side] -= size
                for entry in entries:
                    spare[pairs[entry]] -= images[entry]


def _sums(
    keys: Int[np.ndarray, " n"], values: Int[np.ndarray, " n"]
) -> tuple[Int[np.ndarray, " keys"], Int[np.ndarray, " keys"]]:
    distinct, places = np.unique(keys, return_inverse=True)
    return distinct, np.bincount(places, values).astype(int)


def _smallest_split(
    pairs: Int[np.ndarray, "pairs 2"],
    counts: Any,
    order: Int[np.ndarray, " pairs"],
) -> _Split:
    """One unseen pair for test and, if any choice of that allows it, one for validation."""
    by_size = order[np.argsort(counts.sum(axis=0)[order], kind="stable")].tolist()
    split, tried = _Split(pairs, counts), []
    for first in by_size:
        if split.hold_out_pair(first, TEST, None):
            if any(split.hold_out_pair(second, VAL, None) for second in by_size):
                return split
            tried.append(split)
            if len(tried) == _FIRST_CHOICES:
                break
            split = _Split(pairs, counts)
    if not tried:
        raise NoSplitError(_why_no_split(pairs))
    return tried[0]


def _why_no_split(pairs: Int[np.ndarray, "pairs 2"]) -> str:
    partners = [np.bincount(side)[side] for side in pairs.T]
    if (np.minimum(*partners) > 1).any():
        return (
            "No compositional split keeps the groups together: the groups that show any one pair "
            "hold all the images of some attribute or object. Use smaller groups, or "
            "data.group_column=none."
        )
    return (
        f"No compositional split exists: each of the {len(pairs)} pairs is the only one of its "
        "attribute or of its object, so none can be left out of training. Add images, so that some "
        "attribute and some object each occur in a second pair."
    )
