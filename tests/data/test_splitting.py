import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feature_extraction import InputError
from hidc_tce_jax.data.splitting import TEST, TRAIN, VAL, make_split


def numbered(values):
    return np.unique(values, return_inverse=True)[1]


def pairs_in(labels, chosen):
    return set(map(tuple, labels[chosen].tolist()))


def keeps_every_word(labels, trained):
    return all(set(side[trained]) == set(side) for side in labels.T)


def can_hold_out(labels, groups, *pairs):
    leaving = [
        group for group, own in zip(groups, labels.tolist(), strict=True) if tuple(own) in pairs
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
            make_split(labels, groups, 0.25, seed)
        return
    split = make_split(labels, groups, 0.25, seed)
    assert keeps_every_word(labels, split == TRAIN)
    assert all(len(set(split[groups == group])) == 1 for group in groups)
    seen, val, test = (pairs_in(labels, split == side) for side in (TRAIN, VAL, TEST))
    assert test - seen
    assert not (val & test) - seen
    if not is_grouped:
        twos = itertools.combinations(pairs, 2)
        assert bool(val - seen) == any(can_hold_out(labels, groups, *two) for two in twos)
    np.testing.assert_array_equal(make_split(labels, groups, 0.25, seed), split)


def test_a_full_grid_is_divided_as_documented():
    labels = np.array(list(np.ndindex(8, 8))).repeat(20, axis=0)
    split = make_split(labels, np.arange(len(labels)), 0.25, 0)
    seen, val, test = (pairs_in(labels, split == side) for side in (TRAIN, VAL, TEST))
    assert (len(seen), len(val - seen), len(test - seen)) == (48, 8, 8)
    assert np.bincount(split).tolist() == [48 * 16, 48 * 2 + 8 * 20, 48 * 2 + 8 * 20]
    assert (make_split(labels, np.arange(len(labels)), 0.25, 1) != split).any()


def test_a_seed_gives_the_same_split_in_every_release():
    labels = np.array(list(np.ndindex(3, 3))).repeat(4, axis=0)
    split = make_split(labels, np.arange(36), 0.25, 0)
    assert "".join(map(str, split)) == "102000001111000001020000000022220012"


def test_the_reason_for_no_split_is_given():
    with pytest.raises(InputError, match="each of the 3 pairs is the only one"):
        make_split(np.array([[0, 0], [0, 1], [1, 2]]), np.arange(3), 0.25, 0)
    with pytest.raises(InputError, match="keeps the groups together"):
        make_split(np.array(list(np.ndindex(2, 2))), np.array([0, 0, 1, 1]), 0.25, 0)
