"""Copies of a workbook. The table's sheet is edited in place, and the other parts are kept."""

import copy
import io
import re
import zipfile
from collections.abc import Iterator
from xml.sax.saxutils import escape, quoteattr

from hidc_tce_jax.data.listing import Typed
from hidc_tce_jax.data.readers.sheet_xml import FORMULA, Element, Range, elements
from hidc_tce_jax.data.readers.workbooks import Sheet, escape_text, workbook_faults
from hidc_tce_jax.reporting.copies.table_copy import Changes, Edit, TableCopy, edited
from hidc_tce_jax.reporting.tables import is_plain_number

_MOST_COLUMNS = 2**14  # Excel's limit.
_CALCULATION = re.compile(rb"<(?:\w+:)?calcPr\b[^>]*")
# These elements come before calcPr in a workbook.
_BEFORE_CALCULATION = re.compile(
    rb"</(\w+:|)(?:sheets|functionGroups|externalReferences|definedNames)>"
    rb"|<(\w+:|)(?:functionGroups|externalReferences|definedNames)\b[^>]*/>"
)


class WorkbookCopy(TableCopy):
    def __init__(self, sheet: Sheet) -> None:
        super().__init__(sheet)
        self._sheet, archive = sheet, sheet.book.archive
        with workbook_faults(sheet.path):
            self._parts = {member.filename: archive.read(member) for member in archive.infolist()}
        xml = self._parts[sheet.part_name]
        if any(name.startswith("_xmlsignatures/") for name in self._parts):
            raise self.refusal("has a digital signature, which any change would break")
        if b"\0" in xml[:4] or re.match(rb"[^>]*encoding=.(?!utf-8)", xml, re.IGNORECASE):
            raise self.refusal("has a sheet that is not in UTF-8")
        self.width = max(self.width, sheet.layout.width(sheet.header.number))
        if self.width + len(sheet.header.labels) > _MOST_COLUMNS:
            raise self.refusal("has no column left for the probabilities")

    def rows_of(self, number: int, column: int) -> range:
        return self._sheet.layout.rows_of(number, column)

    def content(self, changes: Changes) -> bytes:
        cells: Changes = {}
        for number, row_changes in changes.items():
            for column, text in row_changes.items():
                # A merged cell's value stands in its first row.
                cells.setdefault(self.rows_of(number, column)[0], {})[column] = text
        book, parts, sheet_name = self._sheet.book, dict(self._parts), self._sheet.part_name
        edits = sorted(_sheet_edits(parts[sheet_name], cells), key=lambda edit: edit[:2])
        parts[sheet_name] = edited(parts[sheet_name], edits)
        if any(FORMULA.search(parts[sheet._worksheet_path]) for sheet in book.wb.worksheets):
            book_name = book.parser.workbook_part_name
            parts[book_name] = _with_recalculation(parts[book_name])
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            archive.comment = book.archive.comment
            for member in book.archive.infolist():
                archive.writestr(copy.copy(member), parts[member.filename])
        return buffer.getvalue()


def _sheet_edits(xml: bytes, changes: Changes) -> Iterator[Edit[bytes]]:
    column_formats: list[dict[str, str]] = []
    cells: dict[int, Element] = {}
    last_column = max(set().union(*changes.values()), default=0)
    for element in elements(xml):
        if element.name == "dimension":
            if (old := Range.of(element.attributes["ref"])).right < last_column:
                extent = f"{_reference(old.top, old.left)}:{_reference(old.bottom, last_column)}"
                tag = _start_tag(element.prefix, "dimension", {"ref": extent})
                yield element.start, element.end, tag.removesuffix(b">") + b"/>"
        elif element.name == "col":
            column_formats.append(element.attributes)
        elif element.name == "c":
            cells[element.column] = element
        elif element.name == "row":
            if element.row in changes:
                yield from _row_edits(element, cells, changes[element.row], column_formats)
            cells = {}


def _row_edits(
    row: Element,
    cells: dict[int, Element],
    row_changes: dict[int, str],
    column_formats: list[dict[str, str]],
) -> Iterator[Edit[bytes]]:
    is_empty_tag = row.content_start == row.end
    if is_empty_tag or "spans" in row.attributes:  # That hint at the row's width is wrong now.
        kept = {key: value for key, value in row.attributes.items() if key != "spans"}
        yield row.start, row.content_start, _start_tag(row.prefix, "row", kept)
    for column, text in sorted(row_changes.items()):
        if old := cells.get(column):
            start, end, style = old.start, old.end, old.attributes.get("s")
        else:
            earlier_ends = [cell.end for cell in cells.values() if cell.column < column]
            start = end = max(earlier_ends, default=row.content_start)
            style = _inherited_style(row, column, column_formats)
        yield start, end, _cell_xml(row, column, text, style)
    if is_empty_tag:
        yield row.end, row.end, f"</{row.prefix}row>".encode()


def _inherited_style(row: Element, column: int, formats: list[dict[str, str]]) -> str | None:
    """Returns the style that the spreadsheet showed there, while there was no cell."""
    if row.attributes.get("customFormat") in ("1", "true"):
        return row.attributes.get("s")
    covering = (span for span in formats if int(span["min"]) <= column + 1 <= int(span["max"]))
    return next(covering, {}).get("style")


def _cell_xml(row: Element, column: int, text: str, style: str | None) -> bytes:
    def element(name: str, content: str) -> str:
        return f"<{row.prefix}{name}>{content}</{row.prefix}{name}>"

    if isinstance(text, Typed) and isinstance(text.value, bool):
        kind, content = "b", element("v", f"{text.value:d}")
    elif isinstance(text, Typed) and is_plain_number(text):
        kind, content = "n", element("v", text)
    else:  # Inline text leaves the shared strings as they are, and is never taken for a formula.
        kind, content = "inlineStr", element("is", element("t", escape(escape_text(text))))
    attributes = {"r": _reference(row.row, column), **({"s": style} if style else {}), "t": kind}
    return _start_tag(row.prefix, "c", attributes) + f"{content}</{row.prefix}c>".encode()


def _start_tag(prefix: str, name: str, attributes: dict[str, str]) -> bytes:
    listed = "".join(f" {key}={quoteattr(value)}" for key, value in attributes.items())
    return f"<{prefix}{name}{listed}>".encode()


def _reference(row: int, column: int) -> str:
    from openpyxl.utils import get_column_letter

    return f"{get_column_letter(column + 1)}{row}"


def _with_recalculation(book: bytes) -> bytes:
    """Asks the spreadsheet to work its formulas out again, since they may read the new cells."""
    if tag := _CALCULATION.search(book):
        if b"fullCalcOnLoad" in tag[0] or b'"manual"' in tag[0]:
            return book
        position = tag.start() + len(tag[0].removesuffix(b"/"))
        return book[:position] + b' fullCalcOnLoad="1"' + book[position:]
    *_, last = _BEFORE_CALCULATION.finditer(book)
    element = b'<%scalcPr fullCalcOnLoad="1"/>' % (last[1] or last[2] or b"")
    return book[: last.end()] + element + book[last.end() :]
