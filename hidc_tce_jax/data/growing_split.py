"""A split that a growing table mostly keeps: each choice follows from names, not from places.

It serves any number of columns, and rows that join an earlier split. See docs/data.md.
"""

import collections
import functools
import itertools
from collections.abc import Iterable, Sequence

from hidc_tce_jax.data.labels import SEVERAL
from hidc_tce_jax.data.listing import Row
from hidc_tce_jax.data.names import draw

Combination = tuple[str, ...]
Group = tuple[str, str]

_LARGE = 100


def grow_split(
    rows: Sequence[Row],
    seed: int,
    unseen_share: float,
    seen_share: float = 0.1,
    sides: Sequence[str] = ("test", "val"),
) -> list[str]:
    """Each row's split. A row that has one keeps it, and its group joins it.

    The `sides` share `unseen_share` of the rows, with combinations that training lacks. Each then
    gets about `seen_share` of the other groups.
    """
    split = _Split(rows)
    split.follow_earlier_rows()
    order = sorted((draw(seed, *combination), combination) for combination in split.groups_of)
    budget = unseen_share / len(sides) * len(rows)
    for _, combination in order:
        side = sides[int(draw(seed, "side", *combination) * len(sides))]
        split.hold_out(combination, side, budget - split.unseen[side])
    for side in sides:
        if not split.unseen[side] and unseen_share:  # Each combination is too large.
            smallest = sorted((c for _, c in order), key=split.totals.__getitem__)
            any(split.hold_out(combination, side, len(rows)) for combination in smallest)
    drawn = sorted((draw(seed, "group", *group), group) for group in split.undecided())
    for number, group in drawn:
        if (place := int(number / seen_share)) < len(sides):
            split.move([group], sides[place])
    for side in sides:
        if side not in split.sides.values():  # The table is tiny.
            any(split.move([group], side) for _, group in drawn if group not in split.sides)
    return [row.split or split.sides.get(_group(row), "train") for row in rows]


def _group(row: Row) -> Group:
    return row.group, "" if row.group else row.image


class _Split:
    """Groups leave training one at a time, while each value keeps half of its rows there."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self._members: dict[Group, list[Row]] = collections.defaultdict(list)
        for row in rows:
            self._members[_group(row)].append(row)
        # Of the combinations that have no blank cell.
        self.groups_of: dict[Combination, set[Group]] = collections.defaultdict(set)
        for row in rows:
            if all(row.labels):
                self.groups_of[row.labels].add(_group(row))
        self.totals = collections.Counter(row.labels for row in rows)
        self._cells = collections.Counter(cell for row in rows for cell in enumerate(row.labels))
        self._values = functools.cache(_values)
        self._spare = {value: count // 2 for value, count in self._count(rows).items()}
        # Counted once, since each of their combinations may ask.
        self._large = {g: self._count(own) for g, own in self._members.items() if len(own) > _LARGE}
        self.sides: dict[Group, str] = {}
        self.unseen: collections.Counter[str] = collections.Counter()  # Rows held out for that.

    def undecided(self) -> Iterable[Group]:
        return (group for group in self._members if group not in self.sides)

    def follow_earlier_rows(self) -> None:
        """A combination that was unseen stays so, if its new rows allow it."""
        for group, members in self._members.items():
            if earlier := [row.split for row in members if row.split]:
                self.sides[group] = "train" if "train" in earlier else min(earlier)
        held = (self._members[group] for group, side in self.sides.items() if side != "train")
        for value, count in self._count(itertools.chain(*held)).items():
            self._spare[value] -= count
        for combination in sorted(self.groups_of) if self.sides else ():
            groups = self.groups_of[combination]
            earlier = sorted({self.sides[group] for group in groups if group in self.sides})
            if earlier and "train" not in earlier:
                self.move([group for group in groups if group not in self.sides], earlier[0])
                self.unseen[earlier[0]] += self.totals[combination]

    def hold_out(self, combination: Combination, side: str, room: float) -> bool:
        """Moves every group that has it, if the side has room for all their rows."""
        size = self.totals[combination]
        # A set of values is learnt as a whole, so it must stay in training too.
        if size > room or any(2 * size > self._cells[cell] for cell in enumerate(combination)):
            return False
        groups = self.groups_of[combination]
        if any(self.sides.get(group, side) != side for group in groups):
            return False
        new = [group for group in groups if group not in self.sides]
        size = sum(len(self._members[group]) for group in new)
        if not new or size > room or not self.move(new, side):
            return False
        self.unseen[side] += size
        return True

    def move(self, groups: Sequence[Group], side: str) -> bool:
        taken = self._count(row for g in groups if g not in self._large for row in self._members[g])
        for group in self._large.keys() & groups:
            taken.update(self._large[group])
        if not taken or any(count > self._spare[value] for value, count in taken.items()):
            return False
        for value, count in taken.items():
            self._spare[value] -= count
        self.sides |= dict.fromkeys(groups, side)
        return True

    def _count(self, rows: Iterable[Row]) -> collections.Counter[tuple[int, str]]:
        cells = (cell for row in rows for cell in map(self._values, itertools.count(), row.labels))
        return collections.Counter(itertools.chain.from_iterable(cells))


def _values(column: int, cell: str) -> list[tuple[int, str]]:
    return [(column, value) for value in cell.split(SEVERAL) if value]
