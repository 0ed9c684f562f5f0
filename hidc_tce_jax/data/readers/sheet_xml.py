"""A worksheet's XML, with the place of each row and cell in its bytes.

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
# Each element that matters, with its parent: drawings and extensions use the same names.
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
    prefix: str  # Of its namespace, with the colon; mostly empty.
    attributes: dict[str, str]
    start: int
    opened: int  # Where its content starts.
    closing: int  # Where its content ends.
    end: int
    row: int  # From 1, as in a spreadsheet.
    column: int  # From 0.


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
    """Yields each as it ends, so a row follows its cells, and a cell its formula and value."""
    from openpyxl.utils import column_index_from_string

    parser, row, column = expat.ParserCreate(), 0, -1
    above: list[tuple[str, dict[str, str], int]] = [("", {}, 0)]
    ended: list[Element] = []

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal row, column
        name = tag.rpartition(":")[2]
        # A row or a cell may leave out its place, and then follows the one before.
        if name == "row" and above[-1][0] == "sheetData":
            row, column = int(float(attributes.get("r", row + 1))), -1
        elif name == "c" and above[-1][0] == "row":
            letters = attributes.get("r", "").rstrip("0123456789")
            column = column_index_from_string(letters) - 1 if letters else column + 1
        above.append((name, attributes, parser.CurrentByteIndex))

    def end(tag: str) -> None:
        name, attributes, at = above.pop()
        if _PARENTS.get(name) == above[-1][0]:
            opened = _tag_end(xml, at)
            closing = opened if xml[opened - 2 : opened] == b"/>" else parser.CurrentByteIndex
            after = opened if xml[opened - 2 : opened] == b"/>" else _tag_end(xml, closing)
            places = at, opened, closing, after, row, column
            ended.append(Element(name, tag.removesuffix(name), attributes, *places))

    parser.StartElementHandler, parser.EndElementHandler = start, end
    for at in range(0, len(xml), _BYTES_AT_ONCE):
        parser.Parse(xml[at : at + _BYTES_AT_ONCE], at + _BYTES_AT_ONCE >= len(xml))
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
        self.unsaved: dict[int, dict[int, str]] = collections.defaultdict(dict)  # With no result.
        self._computed: dict[int, set[int]] = collections.defaultdict(set)
        self._arrays: list[Range] = []
        self._in_column = functools.cache(self._ranges_in)
        formula, has_result = None, False
        for one in elements(xml) if b"mergeCell" in xml or FORMULA.search(xml) else ():
            if one.name == "mergeCell":
                self.merged.append(Range.of(one.attributes["ref"]))
            elif one.name == "f":
                formula = xml[one.opened : one.closing]
                self._computed[one.column].add(one.row)
                if one.attributes.get("t") in ("array", "dataTable") and "ref" in one.attributes:
                    self._arrays.append(Range.of(one.attributes["ref"]))
            elif one.name == "v":
                has_result = one.closing > one.opened
            elif one.name == "c":
                is_text = one.attributes.get("t") in ("str", "inlineStr")  # It may be empty.
                if formula is not None and not has_result and not is_text:
                    self.unsaved[one.row][one.column] = html.unescape(f"={formula.decode()}")
                formula, has_result = None, False

    def rows_of(self, row: int, column: int) -> range:
        """Returns the rows that a value in this cell would stand for; none if it can have none."""
        ranges = self._in_column(column)
        place = bisect.bisect_right(ranges, row, key=lambda one: one[0].top) - 1
        span, is_merged = ranges[place] if place >= 0 else (Range(0, 0, 0, 0), False)
        if span.bottom < row:
            span, is_merged = Range(row, row, column, column), True
        is_free = is_merged and span.left == column and span.top not in self._computed[column]
        return range(span.top, span.bottom + 1) if is_free else range(0)

    def width(self, first_row: int) -> int:
        """Returns how many columns have a formula, or a merged cell from that row on."""
        spans = [one for one in self.merged + self._arrays if one.bottom >= first_row]
        computed = [column for column, rows in self._computed.items() if rows]
        return 1 + max([*(one.right for one in spans), *computed], default=-1)

    def _ranges_in(self, column: int) -> list[tuple[Range, bool]]:
        ranges = [(one, True) for one in self.merged] + [(one, False) for one in self._arrays]
        return sorted(one for one in ranges if one[0].left <= column <= one[0].right)
