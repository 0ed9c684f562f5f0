"""Pairs of values from two columns: which ones some rows have, and which ones they lack.

An attribute with an object is the simplest case. With many columns most whole rows are new in any
case, and the hard ones are those with a pair of values that no training row had.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Real

from hidc_tce_jax.data.labels import BLANK, Column, LabelIds, rows_of

# Only a column's commonest values are searched for missing pairs. A rare value lacks most partners
# by chance, so training has learnt little against those.
_MOST_VALUES = 256
_MOST_TERMS = 128
# With at most this many combinations, each missing one may be a term by itself.
_MOST_ENUMERATED = 2**12


class MissingPairs(NamedTuple):
    """What no seen row has, as a sum of products.

    Most terms have one value of one column, and the values that it lacks in another. Where the
    combinations are few, a term may also be a whole one whose pairs were all seen. A combination's
    weight is the sum over the terms of the product of its cells' `weights`.
    """

    weights: list[Float[np.ndarray, "terms _"]]  # For each column.
    missing: int  # How many pairs of values, or whole combinations, the terms cover.
    present: int  # How many pairs the seen rows have.

    def covers(self, rows: LabelIds) -> Bool[np.ndarray, " rows"]:
        """Says which rows have all the cells of some term."""
        is_in_term = np.ones((len(self.weights[0]), len(rows)), bool)
        for weights, cells in zip(self.weights, rows.T, strict=True):
            # A blank cell fits only the terms that do not care about its column.
            is_in_term &= np.column_stack([weights > 0, (weights == 1).all(axis=1)])[:, cells]
        return is_in_term.sum(axis=0) > 0


class _Term(NamedTuple):
    expected: float  # Its rows if the columns were independent, times its weight.
    weights: dict[int, Float[np.ndarray, " _"]]  # By column. Any other column's cells weigh 1.
    missing: int


def pair_keys(
    first: Column, second: Column, cells: Int[np.ndarray, "rows 2"]
) -> Int[np.ndarray, "rows pairs"]:
    """Numbers each row's pairs of values in two columns. Each row is filled up with -1."""
    left, right = first.members[cells[:, 0], :, None], second.members[cells[:, 1], None]
    keys = np.where((left >= 0) & (right >= 0), left * len(second.values) + right, -1)
    return keys.reshape(len(cells), left.shape[1] * right.shape[2])


def first_new_pair(
    columns: Sequence[Column], rows: LabelIds, seen: LabelIds
) -> Int[np.ndarray, " rows"]:
    """Numbers each row's first pair of values that no seen row has; -1 if it has none."""
    numbers, start = np.full(len(rows), -1), 0
    for c, d in itertools.combinations(range(len(columns)), 2):
        keys, known = (pair_keys(columns[c], columns[d], x[:, [c, d]]) for x in (rows, seen))
        new = np.where(np.isin(keys, known), -1, keys).max(axis=1)
        numbers = np.where((numbers < 0) & (new >= 0), start + new, numbers)
        start += len(columns[c].values) * len(columns[d].values)
    return numbers


def find_missing_pairs(columns: Sequence[Column], seen: LabelIds) -> MissingPairs:
    """Returns the terms that would have the most rows if the columns were independent."""
    commonest = [
        np.argsort(-column.counts(cells), kind="stable")[:_MOST_VALUES]
        for column, cells in zip(columns, seen.T, strict=True)
    ]
    terms, present = _whole_terms(columns, seen), 0
    by_size = sorted(range(len(columns)), key=lambda c: len(columns[c].values))
    for c, d in itertools.combinations(by_size, 2):
        counts = _counts(columns[c], columns[d], seen[:, [c, d]], commonest[c], commonest[d])
        present += int(np.count_nonzero(counts))
        weights = np.outer(_variety(counts), _variety(counts.T)) * (counts == 0)
        expected = counts.sum(axis=1) * (weights @ counts.sum(axis=0)) / max(counts.sum(), 1)
        for n in np.flatnonzero(expected):
            partners = np.zeros(len(columns[d].values) + 1)  # The last is for the padding of -1.
            partners[commonest[d]] = weights[n]
            has_value = (columns[c].members[:-1] == commonest[c][n]).any(axis=1)
            by_column = {c: 1.0 * has_value, d: partners[columns[d].members[:-1]].max(axis=1)}
            terms.append(_Term(expected[n], by_column, int(np.count_nonzero(weights[n]))))
        terms = sorted(terms, key=lambda term: -term.expected)[:_MOST_TERMS]

    # The unused terms weigh nothing. With them, all models of a table share compiled programs.
    is_used = np.arange(_MOST_TERMS)[:, None] < len(terms)
    tables = [np.tile(np.float32(1) * is_used, len(column.cells)) for column in columns]
    for row, term in enumerate(terms):
        for index, cell_weights in term.weights.items():
            tables[index][row] = cell_weights
    return MissingPairs(tables, sum(term.missing for term in terms), present)


def _whole_terms(columns: Sequence[Column], seen: LabelIds) -> list[_Term]:
    """Returns a term for each missing combination whose pairs were all seen, if there are few.

    A network learns a small table's combinations by heart, as it does any table's pairs.
    """
    sizes, whole = [len(column.cells) for column in columns], seen[(seen != BLANK).all(axis=1)]
    if len(sizes) < 2 or math.prod(sizes) > _MOST_ENUMERATED or not len(whole):
        return []
    every = np.indices(sizes).reshape(len(sizes), -1).T
    rows = every[(rows_of(every, whole) < 0) & (first_new_pair(columns, every, seen) < 0)]
    fractions = [np.bincount(x, minlength=n) / len(x) for x, n in zip(whole.T, sizes, strict=True)]
    # This is about what a pair of values weighs.
    weight = np.mean([_impurity(len(whole) * x[None]) for x in fractions]) ** 2
    joint = np.prod([x[cells] for x, cells in zip(fractions, rows.T, strict=True)], axis=0)
    expected, terms = weight * len(whole) * joint, []
    for n in np.argsort(-expected, kind="stable")[: min(np.count_nonzero(expected), _MOST_TERMS)]:
        weights = {c: 1.0 * (np.arange(size) == rows[n, c]) for c, size in enumerate(sizes)}
        weights[0] *= weight
        terms.append(_Term(expected[n], weights, 1))
    return terms


def _counts(
    first: Column,
    second: Column,
    cells: Int[np.ndarray, "rows 2"],
    first_values: Int[np.ndarray, " first"],
    second_values: Int[np.ndarray, " second"],
) -> Int[np.ndarray, "first second"]:
    """Counts the rows that have each of these values of one column with each of the other."""
    keys = np.sort(pair_keys(first, second, cells), axis=None)
    wanted = first_values[:, None] * len(second.values) + second_values
    return np.searchsorted(keys, wanted, "right") - np.searchsorted(keys, wanted, "left")


def _variety(counts: Int[np.ndarray, "values partners"]) -> Float[np.ndarray, " values"]:
    """Returns the Gini impurity of each value's partners, which is how readily it takes another.

    A value with one partner gets its column's mean. That is 0 for subcategories, which all have one
    category, but not for a colour that happens to have only one of two sizes.
    """
    impurity, is_present = _impurity(counts), counts.any(axis=1)
    return np.where(impurity > 0, impurity, is_present * impurity.sum() / max(is_present.sum(), 1))


def _impurity(counts: Real[np.ndarray, "values partners"]) -> Float[np.ndarray, " values"]:
    fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    return (fractions * (1 - fractions)).sum(axis=1)
