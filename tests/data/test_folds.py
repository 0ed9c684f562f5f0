"""Pairs of values, and the folds that hold them out, against slow sets of names."""

import itertools

import numpy as np
import pytest

from hidc_tce_jax.data.folds import held_out_rows
from hidc_tce_jax.data.labels import Column
from hidc_tce_jax.data.value_pairs import find_missing_pairs, first_new_pair


def draw_table(seed, sizes, rows, has_gaps):
    """Long-tailed labels. With gaps, some cells are blank and some have two values."""
    random = np.random.RandomState(seed)
    columns = [Column(str(n), tuple("abcdefghij"[:n]), ((0, 1),) * has_gaps) for n in sizes]
    labels = np.column_stack([(len(c.cells) * random.rand(rows) ** 2).astype(int) for c in columns])
    labels[random.rand(*labels.shape) < 0.1 * has_gaps] = -1
    return columns, labels


def values_of(columns, row):
    return [(n, value) for n, cell in enumerate(row) for value in columns[n].words(int(cell))]


def pairs_of(columns, rows):
    every = (itertools.combinations(values_of(columns, row), 2) for row in rows)
    return {pair for pairs in every for pair in pairs if pair[0][0] != pair[1][0]}


@pytest.mark.parametrize("seed", range(3))
def test_a_row_is_new_if_two_of_its_values_never_met(seed):
    columns, labels = draw_table(seed, (5, 4, 6), 200, True)
    seen, known = labels[:40], pairs_of(columns, labels[:40])
    expected = [bool(pairs_of(columns, [row]) - known) for row in labels]
    assert (first_new_pair(columns, labels, seen) >= 0).tolist() == expected
    weights = find_missing_pairs(columns, seen).weights
    whole = (labels >= 0).all(axis=1)
    lifted = np.prod(
        [w[:, cells] for w, cells in zip(weights, labels[whole].T, strict=True)], 0
    ).any(0)

    def has_met(value, column):
        return any(value in pair and column in dict(pair) for pair in known)

    plausible = [
        any(has_met(a, b[0]) and has_met(b, a[0]) for a, b in pairs_of(columns, [row]) - known)
        for row in labels[whole]
    ]
    has_new_pair = np.array(expected)[whole]
    assert (lifted & has_new_pair).tolist() == plausible
    is_seen = np.array([row in seen.tolist() for row in labels[whole].tolist()])
    assert not lifted[is_seen].any()
    assert lifted[~is_seen & ~has_new_pair].mean() > 0.5  # There is no room for the rarest.
    covered = find_missing_pairs(columns, seen).covers(labels)
    assert covered[whole].tolist() == lifted.tolist()
    assert 0 < covered[~whole].sum() == (covered & expected)[~whole].sum()


def test_a_colour_that_had_one_of_two_sizes_is_expected_in_the_other():
    columns = Column("colour", ("blue", "green", "red")), Column("size", ("large", "small"))
    every = np.indices((3, 2)).reshape(2, -1).T
    assert find_missing_pairs(columns, every[:-1]).covers(every).tolist() == [False] * 5 + [True]


def test_a_subcategory_is_not_expected_in_another_category():
    columns = Column("kind", ("boots", "shoes")), Column("sub", ("ankle", "knee", "flat", "heel"))
    missing = find_missing_pairs(columns, np.array([[0, 0], [0, 1], [1, 2], [1, 3]]))
    assert (missing.missing, missing.present) == (0, 4)
    assert not missing.weights[0].any()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("sizes", "rows", "has_gaps"),
    [((6, 5), 600, False), ((10, 10), 40, False), ((5, 4, 6), 600, True), ((7,), 30, True)],
)
def test_folds_keep_groups_whole_and_every_value_in_training(seed, sizes, rows, has_gaps):
    columns, labels = draw_table(seed, sizes, rows, has_gaps)
    # Most groups have two rows of one combination, and a few have several combinations.
    labels, groups = labels.repeat(2, axis=0), np.arange(rows).repeat(2)
    groups[-20:] = groups[:40:2]
    groups = np.unique(groups, return_inverse=True)[1]
    masks, hidden = held_out_rows(columns, labels, groups, 5, seed), set()
    values = {value for row in labels for value in values_of(columns, row)}
    for is_held in masks:
        assert not set(groups[is_held]) & set(groups[~is_held])
        assert {value for row in labels[~is_held] for value in values_of(columns, row)} == values
        hidden |= pairs_of(columns, labels[is_held]) - pairs_of(columns, labels[~is_held])
    if rows > 100:
        assert masks.any(axis=0).all()
        assert 0.25 < masks.mean() < 0.5
        assert len(hidden) >= len(pairs_of(columns, labels)) / (1 if len(sizes) == 2 else 6)
