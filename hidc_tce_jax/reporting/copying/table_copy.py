"""What a copy in any format can do. This one writes the cells alone, as CSV or xlsx."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import AnyStr

from etils import epath

from feature_extraction.common.errors import InputError
from hidc_tce_jax.data.listing import Table, is_used
from hidc_tce_jax.reporting.tables import check_row_count, table_content

# By row number and column, a cell's new text. It is `Typed` for a number, and `Nested` for several
# values. The header's row has the new columns' titles.
Changes = dict[int, dict[int, str]]
Edit = tuple[int, int, AnyStr]  # The start and end of a span, and what replaces it.


class TableCopy:
    """Making one refuses a table that cannot be copied, so that no work is done in vain."""

    def __init__(self, source: epath.Path, table: Table) -> None:
        self.source, self.table = source, table
        self.width = table.used_width()  # New columns start here.

    def check(self, column: int, values: Sequence[str]) -> None:
        """Refuses a column that could not hold one of these values."""

    def rows_of(self, number: int, column: int) -> range:
        """Returns the rows that a value in this cell would stand for; none if it can have none."""
        return range(number, number + 1)

    def width_with(self, changes: Changes) -> int:
        """Returns the number of columns, with the new ones."""
        return 1 + max([self.width - 1, *changes.get(self.table.header_number, ())])

    def content(self, changes: Changes) -> bytes:
        raise NotImplementedError

    def refusal(self, reason: str, instead: str = ".csv") -> InputError:
        return InputError(f"{self.source} {reason}. Name an --output that ends in {instead}.")


class Conversion(TableCopy):
    def __init__(self, source: epath.Path, table: Table, target: epath.Path) -> None:
        super().__init__(source, table)
        self._target = target
        check_row_count(target, sum(1 for _ in self._rows({})))

    def content(self, changes: Changes) -> bytes:
        return table_content(self._target, self._rows(changes))

    def _rows(self, changes: Changes) -> Iterator[list[str]]:
        header, width = self.table.header_number, self.width_with(changes)
        for number, cells in self.table.read():
            if number >= header and any(map(is_used, cells)):
                new = changes.get(number, {})
                padded = itertools.islice(itertools.chain(cells, itertools.repeat("")), width)
                yield [new.get(column, cell) for column, cell in enumerate(padded)]


def edited(text: AnyStr, edits: Iterable[Edit[AnyStr]]) -> AnyStr:
    """The edits are in order, and do not overlap."""
    parts: list[AnyStr] = []
    done = 0
    for start, end, new in edits:
        parts += text[done:start], new
        done = end
    parts.append(text[done:])
    return text[:0].join(parts)
