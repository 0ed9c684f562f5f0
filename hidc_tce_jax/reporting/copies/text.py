"""Copies of CSV and its kin. Each byte outside the changed cells stays as it is."""

import codecs
import functools
import re
from collections.abc import Iterator, Sequence

from hidc_tce_jax.data.readers.delimited import DelimitedTable
from hidc_tce_jax.data.readers.json_tables import JsonTable
from hidc_tce_jax.data.readers.text_files import compression_of
from hidc_tce_jax.reporting.copies.table_copy import Changes, Edit, TableCopy, edited
from hidc_tce_jax.reporting.tables import as_csv

_LINE_END = re.compile(r"\r\n?|\n")


class TextCopy(TableCopy):
    """A subclass finds the edits in the text, and this class makes them in the file's bytes."""

    def __init__(self, table: DelimitedTable | JsonTable) -> None:
        super().__init__(table)
        self._bytes = table.content
        # The codecs that drop a byte order mark would write one of their own for every piece.
        self._codec = codecs.lookup(table.encoding).name.removesuffix("-sig")
        if self._codec in ("utf-16", "utf-32"):
            is_big_endian = self._bytes.startswith((codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE))
            self._codec += "-be" if is_big_endian else "-le"
        try:
            self.text = self._bytes.decode(self._codec, "surrogateescape")
            is_exact = len(self._encode(self.text)) == len(self._bytes)
        except UnicodeError:
            is_exact = False
        if not is_exact:
            raise self.refusal(f"has bytes that {table.encoding} cannot keep", ".xlsx")

    def edits(self, changes: Changes) -> Iterator[Edit[str]]:
        raise NotImplementedError

    def content(self, changes: Changes) -> bytes:
        # Some encodings have two spellings of a letter, so the old text is not encoded again.
        edits, byte_edits = list(self.edits(changes)), []
        position = byte_end = 0
        for start, end, replacement in edits:
            byte_start = byte_end + len(self._encode(self.text[position:start]))
            position, byte_end = end, byte_start + len(self._encode(self.text[start:end]))
            byte_edits.append((byte_start, byte_end, self._encode(replacement)))
        content = edited(self._bytes, byte_edits)
        if content.decode(self._codec, "surrogateescape") != edited(self.text, edits):
            raise self.refusal(f"is in {self.table.encoding}, which cannot be edited", ".xlsx")
        compression = compression_of(self.table.path)
        return compression.compress(content) if compression else content

    def _encode(self, text: str) -> bytes:
        return text.encode(self._codec, "surrogateescape")


class DelimitedCopy(TextCopy):
    def check(self, column: int, values: Sequence[str]) -> None:
        for value in values:
            try:
                self._encode(value)
            except UnicodeError:
                reason = f"is in {self.table.encoding}, which cannot hold the label {value!r}"
                raise self.refusal(reason, ".xlsx") from None

    def edits(self, changes: Changes) -> Iterator[Edit[str]]:
        delimiter, width = self.table.delimiter, self.width_with(changes)
        for number, spans in self._cell_spans():
            (start, _), (_, end) = spans[0], spans[-1]
            if number < self.header.number or not self.text[start:end].strip("\ufeff\x1a \t"):
                continue
            row_changes = sorted(changes.get(number, {}).items())
            cells = {column: self._as_written(column, text) for column, text in row_changes}
            yield from ((*spans[column], cells[column]) for column in cells if column < len(spans))
            if added := [cells.get(column, "") for column in range(len(spans), width)]:
                yield end, end, delimiter + delimiter.join(added)

    def _cell_spans(self) -> Iterator[tuple[int, list[tuple[int, int]]]]:
        """Yields the number of each row's first line, and the span of each of its cells."""
        sign, number, spans = re.escape(self.table.delimiter), 1, []
        # A cell may start with a quoted part. It ends at a delimiter, or with its line.
        pattern = rf'\ufeff*((?: *"(?:[^"]|"")*+")?[^{sign}\r\n]*?)\x1a*({sign}|\r\n?|\n|\Z)'
        for cell in re.finditer(pattern, self.text):
            spans.append(cell.span(1))
            if cell[2] != self.table.delimiter:
                yield number, spans
                number += len(_LINE_END.findall(self.text, spans[0][0], cell.end()))
                spans = []

    def _as_written(self, column: int, text: str) -> str:
        """Returns a cell as CSV. A label like +XL gets no guard if its column has it bare."""
        is_bare = text.startswith(("+", "-")) and (column, text) in self._signed_cells
        return as_csv([[text]], self.table.delimiter, guards=not is_bare).removesuffix("\r\n")

    @functools.cached_property
    def _signed_cells(self) -> set[tuple[int, str]]:
        return {
            (column, cell)
            for _, spans in self._cell_spans()
            for column, (start, end) in enumerate(spans)
            if (cell := self.text[start:end].strip(' "')).startswith(("+", "-"))
        }
