"""Copies of a workbook. The table's sheet is edited in place, and the other parts are not read."""

import copy
import io
import re
import zipfile
from collections.abc import Iterator
from xml.sax.saxutils import escape, quoteattr

from etils import epath

from hidc_tce_jax.data.listing import Table, Typed
from hidc_tce_jax.data.readers.sheet_xml import FORMULA, Element, Layout, Range, elements
from hidc_tce_jax.data.readers.workbooks import escape_text, open_workbook, workbook_faults
from hidc_tce_jax.reporting.copying.table_copy import Changes, Edit, TableCopy, edited
from hidc_tce_jax.reporting.tables import is_plain_number

_MOST_COLUMNS = 2**14  # Excel's limit.
_CALCULATION = re.compile(rb"<(?:\w+:)?calcPr\b[^>]*")
# The elements that come before calcPr in a workbook.
_BEFORE_CALCULATION = re.compile(
    rb"</(\w+:|)(?:sheets|functionGroups|externalReferences|definedNames)>"
    rb"|<(\w+:|)(?:functionGroups|externalReferences|definedNames)\b[^>]*/>"
)


class WorkbookCopy(TableCopy):
    def __init__(self, source: epath.Path, table: Table) -> None:
        super().__init__(source, table)
        with open_workbook(source) as reader, workbook_faults(source):
            self._sheet = reader.wb[table.way.removeprefix("sheet ")]._worksheet_path
            self._sheets = [sheet._worksheet_path for sheet in reader.wb.worksheets]
            self._book, archive = reader.parser.workbook_part_name, reader.archive
            self._parts = [(member, archive.read(member)) for member in archive.infolist()]
            self._comment, self._xml = archive.comment, archive.read(self._sheet)
        if any(member.filename.startswith("_xmlsignatures/") for member, _ in self._parts):
            raise self.refusal("has a digital signature, which any change would break")
        if b"\0" in self._xml[:4] or re.match(rb"[^>]*encoding=.(?!utf-8)", self._xml, re.I):
            raise self.refusal("has a sheet that is not in UTF-8")
        self._layout = Layout(self._xml)
        self.width = max(self.width, self._layout.width(table.header_number))
        if self.width + len(table.labels) > _MOST_COLUMNS:
            raise self.refusal("has no column left for the probabilities")

    def rows_of(self, number: int, column: int) -> range:
        return self._layout.rows_of(number, column)

    def content(self, changes: Changes) -> bytes:
        # A merged cell's value stands in its first row.
        cells: Changes = {}
        for number, new in changes.items():
            for column, text in new.items():
                cells.setdefault(self.rows_of(number, column)[0], {})[column] = text
        edits = sorted(self._edits(cells), key=lambda edit: edit[:2])
        has_formulas = any(FORMULA.search(x) for m, x in self._parts if m.filename in self._sheets)
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            archive.comment = self._comment
            for member, content in self._parts:
                if member.filename == self._sheet:
                    content = edited(self._xml, edits)
                elif member.filename == self._book and has_formulas:
                    content = _recalculating(content)
                archive.writestr(copy.copy(member), content)
        return buffer.getvalue()

    def _edits(self, changes: Changes) -> Iterator[Edit[bytes]]:
        columns: list[dict[str, str]] = []
        cells: dict[int, Element] = {}
        last = max((column for new in changes.values() for column in new), default=0)
        for one in elements(self._xml):
            if one.name == "dimension" and (old := Range.of(one.attributes["ref"])).right < last:
                reference = f"{_reference(old.top, old.left)}:{_reference(old.bottom, last)}"
                yield one.start, one.end, _tag(one.prefix, "dimension", {"ref": reference}, "/")
            elif one.name == "col":
                columns.append(one.attributes)
            elif one.name == "c":
                cells[one.column] = one
            elif one.name == "row":
                if one.row in changes:
                    yield from _row_edits(one, cells, changes[one.row], columns)
                cells = {}


def _row_edits(
    row: Element, cells: dict[int, Element], new: dict[int, str], columns: list[dict[str, str]]
) -> Iterator[Edit[bytes]]:
    is_empty = row.opened == row.end
    if is_empty or "spans" in row.attributes:  # That hint at the row's width would be wrong now.
        kept = {key: value for key, value in row.attributes.items() if key != "spans"}
        yield row.start, row.opened, _tag(row.prefix, "row", kept)
    for column, text in sorted(new.items()):
        if old := cells.get(column):
            start, end, style = old.start, old.end, old.attributes.get("s")
        else:
            before = [cell.end for cell in cells.values() if cell.column < column]
            start = end = max(before, default=row.opened)
            style = _inherited_style(row, column, columns)
        yield start, end, _cell(row, column, text, style)
    if is_empty:
        yield row.end, row.end, f"</{row.prefix}row>".encode()


def _inherited_style(row: Element, column: int, columns: list[dict[str, str]]) -> str | None:
    """Returns the style that the spreadsheet showed there, while there was no cell."""
    if row.attributes.get("customFormat") in ("1", "true"):
        return row.attributes.get("s")
    covering = (one for one in columns if int(one["min"]) <= column + 1 <= int(one["max"]))
    return next(covering, {}).get("style")


def _cell(row: Element, column: int, text: str, style: str | None) -> bytes:
    attributes, x = {"r": _reference(row.row, column)} | ({"s": style} if style else {}), row.prefix
    if isinstance(text, Typed) and isinstance(text.value, bool):
        kind, content = "b", f"<{x}v>{text.value:d}</{x}v>"
    elif isinstance(text, Typed) and is_plain_number(text):
        kind, content = "n", f"<{x}v>{text}</{x}v>"
    else:  # Inline, so that the shared strings stay as they are. It is never taken for a formula.
        kind, content = "inlineStr", f"<{x}is><{x}t>{escape(escape_text(text))}</{x}t></{x}is>"
    return _tag(x, "c", attributes | {"t": kind}) + f"{content}</{x}c>".encode()


def _tag(prefix: str, name: str, attributes: dict[str, str], end: str = "") -> bytes:
    listed = "".join(f" {key}={quoteattr(value)}" for key, value in attributes.items())
    return f"<{prefix}{name}{listed}{end}>".encode()


def _reference(row: int, column: int) -> str:
    from openpyxl.utils import get_column_letter

    return f"{get_column_letter(column + 1)}{row}"


def _recalculating(book: bytes) -> bytes:
    """Asks the spreadsheet to work its formulas out again, since they may read the new cells."""
    if found := _CALCULATION.search(book):
        if b"fullCalcOnLoad" in found[0] or b'"manual"' in found[0]:
            return book
        at = found.end() - found[0].endswith(b"/")
        return book[:at] + b' fullCalcOnLoad="1"' + book[at:]
    *_, last = _BEFORE_CALCULATION.finditer(book)
    element = b'<%scalcPr fullCalcOnLoad="1"/>' % (last[1] or last[2] or b"")
    return book[: last.end()] + element + book[last.end() :]
