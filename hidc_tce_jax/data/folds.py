"""Folds for cross-fitting. Each holds out some groups, and every row of some pairs of values."""

import collections
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Bool, Int

from hidc_tce_jax.data.labels import BLANK, Column, LabelIds
from hidc_tce_jax.data.value_pairs import pair_keys

_MOST_PAIRS = 4096  # That are tried. More would add nothing to a calibration.


def held_out_rows(
    columns: Sequence[Column],
    labels: LabelIds,
    groups: Int[np.ndarray, " rows"],
    count: int,
    seed: int,
) -> Bool[np.ndarray, "folds rows"]:
    """Marks the rows that each fold's model must not train on. Groups are numbered from 0.

    Each group is held out of one fold, and so is each pair that can be, up to a fold's share of
    the rows. Groups stay whole, and every value keeps a training row.
    """
    # RandomState's stream is frozen, so a seed means the same folds under every NumPy version.
    random = np.random.RandomState(seed)
    has_held_pair = np.zeros((count, len(labels)), bool)
    taken: list[collections.Counter[tuple[int, int]]] = [
        collections.Counter() for _ in range(count)
    ]
    sizes = [column.counts(cells) for column, cells in zip(columns, labels.T, strict=True)]
    loads = np.zeros(count, int)
    for values, rows in itertools.islice(_shuffled_pairs(columns, labels, random), _MOST_PAIRS):
        if loads.min() * count >= len(labels):
            break
        for fold in np.argsort(loads, kind="stable").tolist():
            if all(taken[fold][c, v] + len(rows) < sizes[c][v] for c, v in values):
                taken[fold].update(dict.fromkeys(values, len(rows)))
                has_held_pair[fold, rows] = True
                loads[fold] += len(rows)
                break

    fold_of_group = random.permutation(groups.max() + 1) % count
    held = np.zeros_like(has_held_pair)
    for fold in range(count):
        is_held = fold_of_group == fold
        is_held[groups[has_held_pair[fold]]] = True
        for column, cells, size in zip(columns, labels.T, sizes, strict=True):
            for value in np.flatnonzero((size > 0) & (column.counts(cells[~is_held[groups]]) == 0)):
                rows = np.flatnonzero(column.has_value(cells, int(value)))
                # A row of a pair that stays in training is taken back, if there is one.
                is_held[groups[rows[has_held_pair[fold, rows].argmin()]]] = False
        held[fold] = is_held[groups]
    return held


def _shuffled_pairs(
    columns: Sequence[Column], labels: LabelIds, random: np.random.RandomState
) -> Iterator[tuple[list[tuple[int, int]], Int[np.ndarray, " rows"]]]:
    """Yields each pair of values as its two (column, value), with the rows that have it."""
    pairs = []
    for c, d in itertools.combinations(range(len(columns)), 2):
        keys, sizes = np.unique(
            pair_keys(columns[c], columns[d], labels[:, [c, d]]), return_counts=True
        )
        # Without a pair of most rows, a model would say little about the one with every row.
        keys = keys[(keys != BLANK) & (2 * sizes <= len(labels))]
        pairs.append(
            np.column_stack(np.broadcast_arrays(c, d, *divmod(keys, len(columns[d].values))))
        )
    for c, d, first, second in random.permutation(np.vstack(pairs)).tolist() if pairs else ():
        rows = np.flatnonzero(columns[c].has_value(labels[:, c], first))
        rows = rows[columns[d].has_value(labels[rows, d], second)]
        yield [(c, first), (d, second)], rows
