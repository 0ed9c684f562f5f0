"""What a copy in any format can do, and the copy that writes the cells alone, as CSV or xlsx."""

from collections.abc import Iterable, Iterator, Sequence
from typing import AnyStr

from etils import epath

from feature_extraction.common.errors import InputError
from hidc_tce_jax.data.listing import NumberedRows, Table, is_used
from hidc_tce_jax.reporting.tables import check_row_count, table_content

# Changes hold each new cell by its row's number and its column. It is `Typed` for a number, and
# `Nested` for several values. The header's row has the new columns' titles.
Changes = dict[int, dict[int, str]]
Edit = tuple[int, int, AnyStr]  # The start and end of a span, and what replaces it.


class TableCopy:
    """Making one refuses a table that cannot be copied, so that no work is done in vain."""

    def __init__(self, table: Table) -> None:
        self.table, self.header = table, table.header
        self.width = table.width()  # New columns start here.

    def check(self, column: int, values: Sequence[str]) -> None:
        """Refuses a column that could not hold one of these values."""

    def rows_of(self, number: int, column: int) -> range:
        """Returns the rows that a value in this cell would stand for; none if it can have none."""
        return range(number, number + 1)

    def width_with(self, changes: Changes) -> int:
        """Returns the number of columns, with the new ones."""
        return self.width + len(changes.get(self.header.number, ()))

    def content(self, changes: Changes) -> bytes:
        raise NotImplementedError

    def refusal(self, reason: str, instead: str = ".csv") -> InputError:
        return InputError(f"{self.table.path} {reason}. Name an --output that ends in {instead}.")


class Conversion(TableCopy):
    def __init__(self, table: Table, target: epath.Path) -> None:
        super().__init__(table)
        self._target = target
        check_row_count(target, sum(1 for _ in self._changed(table.rows(), {})))

    def content(self, changes: Changes) -> bytes:
        return table_content(self._target, self._changed(self.table.whole_rows(), changes))

    def _changed(self, rows: NumberedRows, changes: Changes) -> Iterator[list[str]]:
        columns = range(self.width_with(changes))
        for number, cells in rows:
            if number >= self.header.number and any(map(is_used, cells)):
                row = dict(enumerate(cells)) | changes.get(number, {})
                yield [row.get(column, "") for column in columns]


def edited(text: AnyStr, edits: Iterable[Edit[AnyStr]]) -> AnyStr:
    """Returns the text after these edits, which must be in order and must not overlap."""
    pieces: list[AnyStr] = []
    position = 0
    for start, end, replacement in edits:
        pieces += text[position:start], replacement
        position = end
    return text[:0].join(pieces) + text[position:]
