"""Makes a split of any label columns, in which some combinations are unseen in training.

Each random choice is a hash of the seed and a name. So a seed means the same split on any
machine, and few rows move when a table grows.
"""

import collections
import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from feature_extraction.common.errors import InputError, name_some, shown
from hidc_tce_jax.data.labels import SEVERAL
from hidc_tce_jax.data.listing import Row
from hidc_tce_jax.data.names import draw

Combination = tuple[str, ...]  # A row's cells.
Value = tuple[int, str]  # A column's index, and one of its values.
Group = tuple[str, str]  # A group's name, or else the image that is a group by itself.
K = TypeVar("K")

_LARGE_GROUP = 100
_MOST_RESTARTS = 50


def make_split(
    rows: Sequence[Row],
    seed: int,
    unseen_fraction: float,
    *,
    are_pairs: bool,
    seen_fraction: float = 0.1,
    held_out: Sequence[str] = ("test", "val"),
    for_test: Sequence[Combination] = (),
) -> list[str]:
    """Returns each row's split. A row that has one keeps it, and its group joins it.

    The `held_out` splits share `unseen_fraction` of the rows, with combinations that training
    lacks. Each then gets about `seen_fraction` of the other groups. Pairs have further rules,
    which the papers' protocols need. If any are named `for_test`, it draws no others.
    """
    table = _Table(rows, are_pairs)
    order = sorted(table.groups_with, key=lambda combination: draw(seed, *combination))
    split, fraction = _Split(table, held_out), unseen_fraction / len(held_out)
    most_pairs = max(1, fraction * len(order)) if are_pairs else math.inf
    drawing = [name for name in held_out if name != "test" or not for_test]
    if for_test:
        split.hold_for_test(for_test)
    for combination in order:
        name = drawing[int(draw(seed, "side", *combination) * len(drawing))]
        split.try_unseen(combination, name, table.half_of_values, fraction * len(rows), most_pairs)
    if (unseen_fraction or are_pairs) and not all(split.has_unseen()):
        smallest_first = sorted(order, key=table.counts.__getitem__)
        split = _with_smallest_unseen(split, smallest_first, 0 if for_test else _MOST_RESTARTS)
    _hold_out_seen(split, seed, seen_fraction)
    return [row.split or split.of_group.get(_group(row), "train") for row in rows]


class _Table:
    """The rows, counted by group, by combination and by value."""

    def __init__(self, rows: Sequence[Row], are_pairs: bool) -> None:
        self.are_pairs = are_pairs
        self.members: dict[Group, list[Row]] = collections.defaultdict(list)
        # A combination with a blank cell is left out, since nobody knows whether it was seen.
        self.groups_with: dict[Combination, set[Group]] = collections.defaultdict(set)
        for row in rows:
            self.members[_group(row)].append(row)
            if all(row.labels):
                self.groups_with[row.labels].add(_group(row))
        self._values_of = functools.cache(_values_of)
        self.counts = collections.Counter(row.labels for row in rows)
        self.cell_counts = collections.Counter(x for row in rows for x in enumerate(row.labels))
        # These limit how many rows of each value may leave training. Pairs cannot do without an
        # unseen one, so for that a value need keep only one row.
        totals = self._count_values(rows)
        self.half_of_values = self.most_of_values = {x: n // 2 for x, n in totals.items()}
        if are_pairs:
            self.most_of_values = {value: count - 1 for value, count in totals.items()}
        # These are counted once, since each of their many combinations may ask.
        self._large = {
            group: self._count_values(members)
            for group, members in self.members.items()
            if len(members) > _LARGE_GROUP
        }

    def rows_in(self, groups: Iterable[Group]) -> list[Row]:
        return [row for group in groups for row in self.members[group]]

    def values_in(self, groups: Sequence[Group]) -> collections.Counter[Value]:
        counts = self._count_values(self.rows_in(g for g in groups if g not in self._large))
        for group in self._large.keys() & groups:
            counts.update(self._large[group])
        return counts

    def combinations_in(self, groups: Sequence[Group]) -> collections.Counter[Combination]:
        return collections.Counter(row.labels for row in self.rows_in(groups))

    def _count_values(self, rows: Iterable[Row]) -> collections.Counter[Value]:
        cells = itertools.chain.from_iterable(enumerate(row.labels) for row in rows)
        return collections.Counter(itertools.chain.from_iterable(map(self._values_of, cells)))


class _Split:
    """A split in the making. It starts from the rows' own splits, and groups leave training."""

    def __init__(self, table: _Table, held_out: Sequence[str]) -> None:
        self.table, self.held_out = table, held_out
        self.of_group: dict[Group, str] = {}  # The groups that are not here will train.
        # These count the rows that have left training.
        self.lost_by_value: collections.Counter[Value] = collections.Counter()
        self.lost_by_combination: collections.Counter[Combination] = collections.Counter()
        # These count what each held-out split has that is unseen.
        self._unseen_rows: collections.Counter[str] = collections.Counter()
        self._unseen_pairs: collections.Counter[str] = collections.Counter()
        for group, members in table.members.items():
            if given := [row.split for row in members if row.split]:
                self.move([group], "train" if "train" in given else min(given))
        self.given_splits = set(self.of_group.values())
        if self.given_splits:
            self._keep_unseen()

    def _keep_unseen(self) -> None:
        """Holds out the new rows of each combination that was unseen, if its values allow it."""
        table = self.table
        for combination, groups in sorted(table.groups_with.items()):
            names = self._splits_with(combination)
            if names and "train" not in names:
                new = self.undecided(groups)
                if _fits(table.values_in(new), self.lost_by_value, table.most_of_values):
                    self.move(new, min(names))
                self._unseen_rows[min(names)] += table.counts[combination]
                self._unseen_pairs[min(names)] += 1

    def hold_for_test(self, combinations: Sequence[Combination]) -> None:
        """Makes these unseen in the test set, or says why they cannot be."""
        table = self.table
        for combination in combinations:
            if others := self._splits_with(combination) - {"test"}:
                raise InputError(
                    f"data.holdout_pairs has {shown('/'.join(combination))}, which the given split "
                    f"has in {min(others)}. data.split_column=none makes a new split."
                )
            self.move(self.undecided(table.groups_with[combination]), "test")
            self._unseen_rows["test"] += table.counts[combination]
        totals = table.values_in(list(table.members))
        if lost := sorted(x for x, count in totals.items() if self.lost_by_value[x] == count):
            raise InputError(
                "data.holdout_pairs, with the groups that show them, would leave no training image "
                f"of {name_some(shown(value) for _, value in lost)}. Name fewer."
            )

    def _splits_with(self, combination: Combination) -> set[str]:
        groups = self.table.groups_with[combination]
        return {self.of_group[group] for group in groups if group in self.of_group}

    def undecided(self, groups: Iterable[Group]) -> list[Group]:
        return [group for group in groups if group not in self.of_group]

    def has_unseen(self) -> list[bool]:
        """Says for each held-out split whether it has an unseen combination."""
        return [self._unseen_rows[name] > 0 for name in self.held_out]

    def move(self, groups: Sequence[Group], name: str) -> None:
        self.of_group |= dict.fromkeys(groups, name)
        if name != "train":
            self.lost_by_value.update(self.table.values_in(groups))
            self.lost_by_combination.update(self.table.combinations_in(groups))

    def try_unseen(
        self,
        combination: Combination,
        name: str,
        most_lost: Mapping[Value, int],
        most_rows: float = math.inf,
        most_pairs: float = math.inf,
    ) -> bool:
        """Moves every group with the combination to this split, if the rules and limits allow."""
        table, room = self.table, most_rows - self._unseen_rows[name]
        count = table.counts[combination]
        if count > room or self._splits_with(combination) - {name}:
            return False
        # A set of values is learnt as a whole, so it must stay in training too.
        rarest_cell = min(table.cell_counts[cell] for cell in enumerate(combination))
        if not table.are_pairs and 2 * count > rarest_cell:
            return False
        groups = self.undecided(table.groups_with[combination])
        size = sum(len(table.members[group]) for group in groups)
        if not (0 < size <= room and _fits(table.values_in(groups), self.lost_by_value, most_lost)):
            return False
        if table.are_pairs:
            emptied = [
                pair
                for pair, leaving in table.combinations_in(groups).items()
                if self.lost_by_combination[pair] + leaving == table.counts[pair]
            ]
            # A pair that is unseen in both would let validation choose for the test set.
            is_shared = any(self._splits_with(pair) - {name} for pair in emptied)
            if is_shared or self._unseen_pairs[name] + len(emptied) > most_pairs:
                return False
            self._unseen_pairs[name] += len(emptied)
        self.move(groups, name)
        self._unseen_rows[name] += size
        return True


def _with_smallest_unseen(
    split: _Split, smallest_first: Sequence[Combination], restarts: int
) -> _Split:
    """Returns a split in which as many held-out splits as possible have an unseen combination.

    One split's choice may leave none for the other, so it starts again with other choices.
    """
    table, most_lost = split.table, split.table.most_of_values
    if table.are_pairs:
        # Pairs that have the same groups are the same choice, and large groups are slow to try.
        choices: dict[frozenset[Group], Combination] = {}
        for pair in smallest_first:
            choices.setdefault(frozenset(table.groups_with[pair]), pair)
        smallest_first = list(choices.values())

    def completed(split: _Split) -> _Split:
        for name, has_unseen in zip(split.held_out, split.has_unseen(), strict=True):
            if not has_unseen:
                any(split.try_unseen(x, name, most_lost) for x in smallest_first)
        return split

    best, first_choices = completed(split), iter(smallest_first)
    for _ in range(restarts):
        if all(best.has_unseen()):
            break
        split = _Split(table, split.held_out)
        if not any(split.try_unseen(x, split.held_out[0], most_lost) for x in first_choices):
            break
        best = max(best, completed(split), key=_Split.has_unseen)
    return best


def _hold_out_seen(split: _Split, seed: int, fraction: float) -> None:
    """Gives each held-out split this fraction of the groups that still train."""
    table = split.table
    half_of_pairs = {pair: count // 2 for pair, count in table.counts.items()}

    def try_move(group: Group, name: str) -> bool:
        if table.are_pairs:
            fits = _fits(table.combinations_in([group]), split.lost_by_combination, half_of_pairs)
        else:
            fits = _fits(table.values_in([group]), split.lost_by_value, table.half_of_values)
        if fits:
            split.move([group], name)
        return fits

    drawn = sorted((draw(seed, "group", *group), group) for group in split.undecided(table.members))
    if table.are_pairs:
        drawn = _stratified(table, [group for _, group in drawn], seed)
    served = set(split.given_splits)
    for number, group in drawn:
        index = int(number / fraction)
        if index < len(split.held_out) and try_move(group, split.held_out[index]):
            served.add(split.held_out[index])
    for name in split.held_out:
        if name not in served:  # The table is tiny.
            any(try_move(group, name) for _, group in drawn if group not in split.of_group)


def _stratified(table: _Table, groups: Sequence[Group], seed: int) -> list[tuple[float, Group]]:
    """Numbers each pair's groups evenly from 0 to 1, so that each gives the same fraction."""
    by_pair = collections.defaultdict(list)
    for group in groups:
        by_pair[table.members[group][0].labels].append(group)
    drawn = []
    for pair, members in by_pair.items():
        start = draw(seed, "start", *pair)
        drawn += [((start + rank) / len(members), group) for rank, group in enumerate(members)]
    return sorted(drawn)


def _fits(leaving: Mapping[K, int], lost: Mapping[K, int], most_lost: Mapping[K, int]) -> bool:
    """Says whether so many more rows may leave training."""
    return all(lost[key] + count <= most_lost[key] for key, count in leaving.items())


def _group(row: Row) -> Group:
    return row.group, "" if row.group else row.image


def _values_of(cell: tuple[int, str]) -> list[Value]:
    column_index, text = cell
    return [(column_index, value) for value in text.split(SEVERAL) if value]
