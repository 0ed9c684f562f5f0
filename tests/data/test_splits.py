"""The split's guarantees, for pairs and for other columns."""

import functools
import itertools
import random
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feature_extraction import InputError
from hidc_tce_jax.data.labels import SPLITS
from hidc_tce_jax.data.listing import Row
from hidc_tce_jax.data.splits.algorithm import make_split
from hidc_tce_jax.data.splits.assignment import assign_splits
from hidc_tce_jax.settings import DataSettings

TRAIN, VAL, TEST = range(3)


def split_ids(labels, groups, seed, are_pairs=True):
    rows = [
        Row(f"{n}.png", tuple(map(str, ids)), group=str(group))
        for n, (ids, group) in enumerate(zip(labels.tolist(), groups.tolist(), strict=True))
    ]
    assigned = assign_splits(rows, [], DataSettings(split_seed=seed), are_pairs)
    return np.array([SPLITS.index(row.split) for row in assigned])


def numbered(values):
    return np.unique(values, return_inverse=True)[1]


def pairs_in(labels, chosen):
    return set(map(tuple, labels[chosen].tolist()))


def keeps_every_word(labels, trained):
    return all(set(side[trained]) == set(side) for side in labels.T)


def can_hold_out(labels, groups, *pairs):
    leaving = [
        group for group, ids in zip(groups, labels.tolist(), strict=True) if tuple(ids) in pairs
    ]
    return keeps_every_word(labels, ~np.isin(groups, leaving))


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(
    st.lists(
        st.tuples(st.integers(0, 3), st.integers(0, 3), st.integers(0, 11)), min_size=1, max_size=24
    ),
    st.booleans(),
    st.integers(0, 9),
)
def test_a_split_is_sound_and_is_found_whenever_one_exists(rows, is_grouped, seed):
    *sides, groups = map(numbered, np.array(rows).T)
    labels, groups = np.stack(sides, axis=1), groups if is_grouped else np.arange(len(rows))
    pairs = pairs_in(labels, slice(None))
    if not any(can_hold_out(labels, groups, pair) for pair in pairs):
        with pytest.raises(InputError, match="No compositional split"):
            split_ids(labels, groups, seed)
        return
    split = split_ids(labels, groups, seed)
    assert keeps_every_word(labels, split == TRAIN)
    assert all(len(set(split[groups == group])) == 1 for group in groups)
    seen, val, test = (pairs_in(labels, split == side) for side in (TRAIN, VAL, TEST))
    assert test - seen
    assert not (val & test) - seen
    if not is_grouped:
        for pair in seen:
            assert np.mean(split[(labels == [pair]).all(axis=1)] == TRAIN) >= 0.5
        twos = itertools.combinations(pairs, 2)
        assert bool(val - seen) == any(can_hold_out(labels, groups, *two) for two in twos)
    np.testing.assert_array_equal(split_ids(labels, groups, seed), split)


def test_a_full_grid_is_divided_as_documented():
    labels = np.array(list(np.ndindex(8, 8))).repeat(20, axis=0)
    split = split_ids(labels, np.arange(len(labels)), 0)
    seen, val, test = (pairs_in(labels, split == side) for side in (TRAIN, VAL, TEST))
    assert (len(seen), len(val - seen), len(test - seen)) == (48, 8, 8)
    assert np.bincount(split).tolist() == [48 * 16, 48 * 2 + 8 * 20, 48 * 2 + 8 * 20]
    assert (split_ids(labels, np.arange(len(labels)), 1) != split).any()


def test_a_seed_gives_the_same_split_on_every_machine():
    labels = np.array(list(np.ndindex(3, 3))).repeat(4, axis=0)
    split = split_ids(labels, np.arange(36), 0)
    assert "".join(map(str, split)) == "222200000001010011110200020020000100"


def test_the_reason_for_no_split_is_given():
    with pytest.raises(InputError, match="each of the 3 pairs is the only one"):
        split_ids(np.array([[0, 0], [0, 1], [1, 2]]), np.arange(3), 0)
    with pytest.raises(InputError, match="keeps the groups together"):
        split_ids(np.array(list(np.ndindex(2, 2))), np.array([0, 0, 1, 1]), 0)


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.lists(st.tuples(*[st.integers(0, 1)] * 3), min_size=1, max_size=16), st.integers(0, 9))
def test_a_tiny_table_of_columns_has_unseen_combinations_wherever_its_values_allow(rows, seed):
    labels = np.array(rows)

    def keeps_half(is_trained):
        return all(np.mean(is_trained[x == value]) >= 0.5 for x in labels.T for value in set(x))

    def can_leave_out(count):
        choices = itertools.combinations(set(rows), count)
        return any(keeps_half(np.array([row not in out for row in rows])) for out in choices)

    split = split_ids(labels, np.arange(len(rows)), seed, are_pairs=False)
    assert keeps_half(split == TRAIN)
    seen, val, test = (pairs_in(labels, split == side) for side in (TRAIN, VAL, TEST))
    assert bool(test - seen) >= can_leave_out(1)
    assert bool(val - seen) >= can_leave_out(2)


@pytest.mark.parametrize("seed", range(5))
def test_a_long_tail_loses_only_its_fraction_of_the_pairs(seed):
    pairs = np.array(list(np.ndindex(8, 8)))
    labels = pairs.repeat(np.where(pairs[:, 0] == pairs[:, 1], 200, 2), axis=0)
    split = split_ids(labels, np.arange(len(labels)), seed)
    seen, val, test = (pairs_in(labels, split == side) for side in (TRAIN, VAL, TEST))
    assert (len(val - seen), len(test - seen)) == (8, 8)


def many_rows(count, sizes):
    draw = random.Random(0)
    return [Row(f"{n}.png", tuple(str(draw.randrange(s)) for s in sizes)) for n in range(count)]


@pytest.mark.parametrize("sizes", [(8, 6, 5), (16, 15)])
def test_a_tenth_more_rows_move_few_of_the_old_ones_and_none_that_has_a_split(sizes):
    rows = many_rows(5500, sizes)
    grow_split = functools.partial(make_split, are_pairs=len(sizes) == 2)
    before, after = grow_split(rows[:5000], 0, 0.25), grow_split(rows, 0, 0.25)
    assert np.mean(np.equal(before, after[:5000])) > 0.95
    assert 0.18 < before.count("test") / 5000 < 0.22
    assert np.mean(np.equal(before, grow_split(rows[:5000], 1, 0.25))) < 0.6
    old = [row._replace(split=side) for row, side in zip(rows, before, strict=False)]
    grown = grow_split(old + rows[5000:], 7, 0.25)
    assert grown[:5000] == before
    assert set(grown[5000:]) == {"train", "val", "test"}
    trained = [
        {r.labels for r, s in zip(rows, names, strict=False) if s == "train"}
        for names in (before, grown)
    ]
    assert trained[0] == trained[1]


@pytest.mark.slow
def test_the_split_takes_linear_time_where_every_combination_is_new():
    def seconds(rows):
        start = time.process_time()
        make_split(rows, 0, 0.25, are_pairs=False)
        return time.process_time() - start

    small, large = (many_rows(count, (10,) * 10) for count in (2000, 32_000))
    assert seconds(large) < 4 * 16 * min(map(seconds, itertools.repeat(small, 3)))


def test_a_few_large_groups_are_tried_once_and_not_for_each_of_their_pairs():
    rows = [row._replace(group=str(n % 3)) for n, row in enumerate(many_rows(12_000, (60, 60)))]
    start = time.process_time()
    assert "test" in make_split(rows, 0, 0.25, are_pairs=True)
    assert time.process_time() - start < 15  # Trying every pair takes 40 seconds.
