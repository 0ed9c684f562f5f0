"""Labelled images as their source lists them: not yet audited, and perhaps not yet split."""

import dataclasses
import json
from collections.abc import Callable, Generator, Iterable
from typing import Any, NamedTuple, Self

from etils import epath

from hidc_tce_jax.data.labels import PAIR_COLUMNS, SPLITS, NamedPair
from hidc_tce_jax.data.names import fold

Cells = Generator[tuple[int, list[str]], None, None]  # A table's rows, each with its number.
Reading = Callable[[], Cells]

NO_COLUMN = "none"  # As the name of the split or group column: use none, even if there is one.
_OTHER_NAMES = {"training": "train", "testing": "test"} | dict.fromkeys(
    ("valid", "validation", "validate", "dev"), "val"
)


def split_named(text: str) -> str:
    """One of `SPLITS`, or empty text."""
    name = fold(text)
    return name if name in SPLITS else _OTHER_NAMES.get(name, "")


class Typed(str):
    """A cell that is not text in its file, with its `value` there: a number, a date, an error."""

    value: Any

    def __new__(cls, text: str, value: Any) -> Self:
        cell = super().__new__(cls, text)
        cell.value = value
        return cell

    def __getnewargs__(self) -> tuple[Any, ...]:
        return str(self), self.value


class Unsaved(Typed):
    """A formula whose result the workbook does not hold."""


def is_used(cell: str) -> bool:
    """An error or a formula reads as blank, but still takes up its cell."""
    return bool(cell) or isinstance(cell, Typed)


class Nested(str):
    """A cell that holds a list or a record in place of one value. Its text is JSON."""

    values: tuple[str, ...] = ()  # Empty unless it is a list of plain values.

    @classmethod
    def of_list(cls, texts: Iterable[str]) -> str:
        """A list of one value, or of none, is no different from a plain cell."""
        values = tuple(filter(None, texts))
        if len(values) < 2:
            return values[0] if values else ""
        cell = cls(json.dumps(values, ensure_ascii=False))
        cell.values = () if Nested in map(type, values) else values
        return cell


class Row(NamedTuple):
    """Text as it was found. The audit tidies it, and names what is empty or unknown."""

    image: str  # A path from `Listing.images`.
    labels: tuple[str, ...]  # A cell for each of `Listing.columns`.
    split: str = ""
    group: str = ""
    number: int = 0  # Its row or record in the source, for messages. 0 if it has none.
    fault: str = ""  # Why the reader could not make it out.


class Table(NamedTuple):
    """All of a table's cells, for output that keeps them. Columns count from 0."""

    titles: list[str]
    header_number: int
    image: int
    labels: list[int]
    split: int | None
    read: Reading
    way: str = ""  # Its key in `Readings.ways`.
    encoding: str = ""  # Of a text file.

    def used_width(self) -> int:
        """Returns the number of columns up to the last that has anything, with a title or not."""
        width = 0
        for _, cells in self.read():
            used = (n + 1 for n in range(width, len(cells)) if is_used(cells[n]))
            width = max(used, default=width)
        return width


@dataclasses.dataclass(frozen=True)
class Listing:
    source: epath.Path
    images: epath.Path
    rows: list[Row]
    # A published split's pair lists. Such a split is taken as it is, and its faults only named.
    pairs: dict[str, set[NamedPair]] | None = None
    # What the reader guessed or passed over, by a key of `findings.TITLES`.
    notices: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    columns: tuple[str, ...] = PAIR_COLUMNS  # The label columns' titles.
    table: Table | None = None
