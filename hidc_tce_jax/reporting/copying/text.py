"""Copies of CSV and its kin. Each byte outside the changed cells stays as it is."""

import codecs
import collections
import functools
import re
from collections.abc import Iterator, Sequence

from etils import epath

from hidc_tce_jax.data.listing import Table
from hidc_tce_jax.data.readers.decoding import compression_of, read_unpacked
from hidc_tce_jax.reporting.copying.table_copy import Changes, Edit, TableCopy, edited
from hidc_tce_jax.reporting.tables import as_csv

_LINE_END = re.compile(r"\r\n?|\n")


class TextCopy(TableCopy):
    """A subclass finds the edits in the text, and they are made in the file's own bytes."""

    def __init__(self, source: epath.Path, table: Table) -> None:
        super().__init__(source, table)
        self._bytes, self._encoding = read_unpacked(source), codecs.lookup(table.encoding).name
        # These codecs would drop the byte order mark, and write one of their own each time.
        if self._encoding in ("utf-16", "utf-32"):
            is_big = self._bytes.startswith((codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE))
            self._encoding += "-be" if is_big else "-le"
        self._encoding = self._encoding.removesuffix("-sig")
        try:
            self.text = self._bytes.decode(self._encoding, "surrogateescape")
            is_exact = len(self._encoded(self.text)) == len(self._bytes)
        except UnicodeError:
            is_exact = False
        if not is_exact:
            raise self.refusal(f"has bytes that {table.encoding} cannot keep", ".xlsx")

    def edits(self, changes: Changes) -> Iterator[Edit[str]]:
        raise NotImplementedError

    def content(self, changes: Changes) -> bytes:
        # Some encodings have two spellings of a letter, so the old text is not encoded again.
        parts: list[bytes] = []
        edits, done, at = list(self.edits(changes)), 0, 0
        for start, end, new in edits:
            kept = len(self._encoded(self.text[done:start]))
            parts += self._bytes[at : at + kept], self._encoded(new)
            done, at = end, at + kept + len(self._encoded(self.text[start:end]))
        content = b"".join([*parts, self._bytes[at:]])
        if content.decode(self._encoding, "surrogateescape") != edited(self.text, edits):
            raise self.refusal(f"is in {self.table.encoding}, which cannot be edited", ".xlsx")
        compression = compression_of(self.source)
        return compression.compress(content) if compression else content

    def _encoded(self, text: str) -> bytes:
        return text.encode(self._encoding, "surrogateescape")


class DelimitedCopy(TextCopy):
    def __init__(self, source: epath.Path, table: Table) -> None:
        super().__init__(source, table)
        self.width = max(self.width, len(table.titles))  # A header may end in a delimiter.

    def check(self, column: int, values: Sequence[str]) -> None:
        for value in values:
            try:
                self._encoded(value)
            except UnicodeError:
                reason = f"is in {self.table.encoding}, which cannot hold the label {value!r}"
                raise self.refusal(reason, ".xlsx") from None

    def edits(self, changes: Changes) -> Iterator[Edit[str]]:
        delimiter, header = self.table.way, self.table.header_number
        width = self.width_with(changes)
        for number, spans in self._records():
            start, end = spans[0][0], spans[-1][1]
            if number < header or not self.text[start:end].strip("\ufeff\x1a \t"):
                continue
            new = {
                column: self._as_typed(column, x) for column, x in changes.get(number, {}).items()
            }
            yield from (
                (*spans[column], new[column]) for column in sorted(new) if column < len(spans)
            )
            if added := [new.get(column, "") for column in range(len(spans), width)]:
                yield end, end, delimiter + delimiter.join(added)

    def _records(self) -> Iterator[tuple[int, list[tuple[int, int]]]]:
        """Yields each record's first line's number, and the span of each of its cells."""
        sign, number, spans = re.escape(self.table.way), 1, []
        pattern = rf'\ufeff*((?: *"(?:[^"]|"")*+")?[^{sign}\r\n]*?)\x1a*({sign}|\r\n?|\n|\Z)'
        for cell in re.finditer(pattern, self.text):
            spans.append(cell.span(1))
            if cell[2] != self.table.way:
                yield number, spans
                number += len(_LINE_END.findall(self.text, spans[0][0], cell.end()))
                spans = []

    def _as_typed(self, column: int, text: str) -> str:
        """A label such as +Size gets no guard against formulas where its column has it bare."""
        is_bare = text.startswith(("+", "-")) and text in self._signed[column]
        return as_csv([[text]], self.table.way, guards=not is_bare).removesuffix("\r\n")

    @functools.cached_property
    def _signed(self) -> dict[int, set[str]]:
        signed: dict[int, set[str]] = collections.defaultdict(set)
        for _, spans in self._records():
            for column, (start, end) in enumerate(spans):
                if (cell := self.text[start:end].strip(' "')).startswith(("+", "-")):
                    signed[column].add(cell)
        return signed
