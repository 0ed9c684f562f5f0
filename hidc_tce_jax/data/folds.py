"""Folds for cross-fitting and for finding wrong labels. Groups stay whole in both."""

import collections
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Bool, Int

from hidc_tce_jax.data.labels import BLANK, Column, LabelIds
from hidc_tce_jax.data.names import draw
from hidc_tce_jax.data.value_pairs import pair_keys

_MOST_PAIRS_TRIED = 4096  # More would add nothing to a calibration.


def folds_of_groups(groups: Sequence[str], count: int, seed: int) -> Int[np.ndarray, " rows"]:
    """Returns each row's fold, given its group. The folds have equally many groups."""
    order = sorted(set(groups), key=lambda group: draw(seed, "fold", group))
    fold_of = {group: number % count for number, group in enumerate(order)}
    return np.array([fold_of[group] for group in groups])


def held_out_rows(
    columns: Sequence[Column],
    labels: LabelIds,
    groups: Int[np.ndarray, " rows"],
    count: int,
    seed: int,
) -> Bool[np.ndarray, "folds rows"]:
    """Marks the rows that each fold's model must not train on. Groups are numbered from 0.

    Each group is held out of one fold. So is each pair of values that can be, up to a fold's
    fraction of the rows. Every value keeps a training row.
    """
    # RandomState's stream is frozen, so a seed means the same folds under every NumPy version.
    random = np.random.RandomState(seed)
    has_unseen_pair = _rows_of_unseen_pairs(columns, labels, count, random)
    fold_of_group = random.permutation(groups.max() + 1) % count
    masks = []
    for fold, has_unseen in enumerate(has_unseen_pair):
        is_held = fold_of_group == fold  # By group.
        is_held[groups[has_unseen]] = True
        for column, cells in zip(columns, labels.T, strict=True):
            is_lost = (column.counts(cells) > 0) & (column.counts(cells[~is_held[groups]]) == 0)
            for value in np.flatnonzero(is_lost).tolist():
                rows = np.flatnonzero(column.has_value(cells, value))
                # A row of a pair that stays in training is taken back, if there is one.
                is_held[groups[rows[has_unseen[rows].argmin()]]] = False
        masks.append(is_held[groups])
    return np.stack(masks)


def _rows_of_unseen_pairs(
    columns: Sequence[Column], labels: LabelIds, count: int, random: np.random.RandomState
) -> Bool[np.ndarray, "folds rows"]:
    """Gives each pair to the emptiest fold that would still train on both its values."""
    totals = [column.counts(cells) for column, cells in zip(columns, labels.T, strict=True)]
    masks, loads = np.zeros((count, len(labels)), bool), np.zeros(count, int)
    lost: collections.Counter[tuple[int, int, int]] = collections.Counter()  # Fold, column, value.
    pairs = _shuffled_pairs(columns, labels, random)
    for values, rows in itertools.islice(pairs, _MOST_PAIRS_TRIED):
        if loads.min() * count >= len(labels):
            break
        for fold in np.argsort(loads, kind="stable").tolist():
            if all(lost[fold, c, v] + len(rows) < totals[c][v] for c, v in values):
                lost.update({(fold, c, v): len(rows) for c, v in values})
                masks[fold, rows] = True
                loads[fold] += len(rows)
                break
    return masks


def _shuffled_pairs(
    columns: Sequence[Column], labels: LabelIds, random: np.random.RandomState
) -> Iterator[tuple[list[tuple[int, int]], Int[np.ndarray, " rows"]]]:
    """Yields each pair of values as its two (column, value), with the rows that have it."""
    pairs = []
    for c, d in itertools.combinations(range(len(columns)), 2):
        keys, sizes = np.unique(
            pair_keys(columns[c], columns[d], labels[:, [c, d]]), return_counts=True
        )
        # A pair that most rows have stays, or the fold's model would be unlike the real one.
        keys = keys[(keys != BLANK) & (2 * sizes <= len(labels))]
        pairs.append(
            np.column_stack(np.broadcast_arrays(c, d, *divmod(keys, len(columns[d].values))))
        )
    if not pairs:  # There is only one column.
        return
    for c, d, first, second in random.permutation(np.vstack(pairs)).tolist():
        rows = np.flatnonzero(columns[c].has_value(labels[:, c], first))
        rows = rows[columns[d].has_value(labels[rows, d], second)]
        yield [(c, first), (d, second)], rows
