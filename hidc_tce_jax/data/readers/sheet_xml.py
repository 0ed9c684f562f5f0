"""A worksheet's XML, with the position of each row and cell in its bytes.

openpyxl gives values alone, unless it holds a whole workbook at many times the file's size. It
cannot save one without loss either, so a filled copy is made by editing these bytes.
"""

import bisect
import collections
import functools
import html
import re
from collections.abc import Iterator
from typing import NamedTuple
from xml.parsers import expat

_TAG = re.compile(rb"""<(?:"[^"]*"|'[^']*'|[^>"'])*+>""")
# The elements that matter go with their parents, since drawings and extensions use the same names.
_PARENTS = {
    "dimension": "worksheet",
    "col": "cols",
    "row": "sheetData",
    "c": "row",
    "f": "c",
    "v": "c",
    "mergeCell": "mergeCells",
}
_BYTES_AT_ONCE = 2**16
FORMULA = re.compile(rb"<(?:\w+:)?f[\s/>]")


class Element(NamedTuple):
    name: str
    prefix: str  # Its namespace's prefix with the colon, or mostly empty text.
    attributes: dict[str, str]
    start: int
    content_start: int
    content_end: int
    end: int
    row: int  # Rows count from 1, as in a spreadsheet.
    column: int  # Columns count from 0.


class Range(NamedTuple):
    top: int
    bottom: int
    left: int
    right: int

    @classmethod
    def of(cls, reference: str) -> "Range":
        from openpyxl.utils import range_boundaries

        left, top, right, bottom = range_boundaries(reference)
        return cls(top or 1, bottom or 2**20, (left or 1) - 1, (right or 2**14) - 1)


def elements(xml: bytes) -> Iterator[Element]:
    """Yields each element as it ends, so a row follows its cells, and a cell its value."""
    from openpyxl.utils import column_index_from_string

    parser, row, column = expat.ParserCreate(), 0, -1
    ancestors: list[tuple[str, dict[str, str], int]] = [("", {}, 0)]
    ended: list[Element] = []

    def on_start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal row, column
        name, parent = tag.rpartition(":")[2], ancestors[-1][0]
        # A row or a cell may leave out its reference, and then follows the one before.
        if (name, parent) == ("row", "sheetData"):
            row, column = int(float(attributes.get("r", row + 1))), -1
        elif (name, parent) == ("c", "row"):
            letters = attributes.get("r", "").rstrip("0123456789")
            column = column_index_from_string(letters) - 1 if letters else column + 1
        ancestors.append((name, attributes, parser.CurrentByteIndex))

    def on_end(tag: str) -> None:
        name, attributes, start = ancestors.pop()
        if _PARENTS.get(name) == ancestors[-1][0]:
            content_start = content_end = end = _tag_end(xml, start)
            if not xml.endswith(b"/>", start, content_start):
                content_end = parser.CurrentByteIndex
                end = _tag_end(xml, content_end)
            positions = start, content_start, content_end, end, row, column
            ended.append(Element(name, tag.removesuffix(name), attributes, *positions))

    parser.StartElementHandler, parser.EndElementHandler = on_start, on_end
    for offset in range(0, len(xml), _BYTES_AT_ONCE):
        parser.Parse(xml[offset : offset + _BYTES_AT_ONCE], offset + _BYTES_AT_ONCE >= len(xml))
        yield from ended
        ended.clear()


def _tag_end(xml: bytes, start: int) -> int:
    tag = _TAG.match(xml, start)
    assert tag  # The parser has read it.
    return tag.end()


class Layout:
    """A sheet's merged cells and formulas."""

    def __init__(self, xml: bytes) -> None:
        self.merged: list[Range] = []
        # The formulas without a saved result go by row, and then by column.
        self.unsaved: dict[int, dict[int, str]] = collections.defaultdict(dict)
        self._formula_rows: dict[int, set[int]] = collections.defaultdict(set)  # By column.
        self._arrays: list[Range] = []  # Each is filled by the formula in its first cell.
        self._ranges_in = functools.cache(self._find_ranges_in)
        if b"mergeCell" not in xml and not FORMULA.search(xml):
            return
        formula, has_result = None, False
        for element in elements(xml):
            attributes = element.attributes
            if element.name == "mergeCell":
                self.merged.append(Range.of(attributes["ref"]))
            elif element.name == "f":
                formula = xml[element.content_start : element.content_end]
                self._formula_rows[element.column].add(element.row)
                if attributes.get("t") in ("array", "dataTable") and "ref" in attributes:
                    self._arrays.append(Range.of(attributes["ref"]))
            elif element.name == "v":
                has_result = element.content_end > element.content_start
            elif element.name == "c":
                is_text = attributes.get("t") in ("str", "inlineStr")  # A text may be empty.
                if formula is not None and not has_result and not is_text:
                    text = html.unescape(formula.decode())
                    self.unsaved[element.row][element.column] = f"={text}"
                formula, has_result = None, False

    def rows_of(self, row: int, column: int) -> range:
        """Returns the rows that a value in this cell would stand for; none if it can have none."""
        span, is_array = Range(row, row, column, column), False
        ranges = self._ranges_in(column)
        index = bisect.bisect_right(ranges, row, key=lambda entry: entry[0].top) - 1
        if index >= 0 and ranges[index][0].bottom >= row:
            span, is_array = ranges[index]
        if is_array or span.left != column or span.top in self._formula_rows[column]:
            return range(0)
        return range(span.top, span.bottom + 1)

    def width(self, first_row: int) -> int:
        """Returns how many columns have a formula, or a merged cell from that row on."""
        columns = [span.right for span in self.merged + self._arrays if span.bottom >= first_row]
        columns += (column for column, rows in self._formula_rows.items() if rows)
        return 1 + max(columns, default=-1)

    def _find_ranges_in(self, column: int) -> list[tuple[Range, bool]]:
        """Returns the ranges that cross a column from the top, each with whether it is an array."""
        ranges = [(span, False) for span in self.merged] + [(span, True) for span in self._arrays]
        return sorted(entry for entry in ranges if entry[0].left <= column <= entry[0].right)
