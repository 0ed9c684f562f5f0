"""Reads an xlsx workbook's sheets as tables."""

import collections
import contextlib
import functools
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from etils import epath

from feature_extraction.common.errors import InputError, first_line
from hidc_tce_jax.data import limits
from hidc_tce_jax.data.listing import NumberedRows, Table, Typed, Unsaved, is_used
from hidc_tce_jax.data.readers.sheet_xml import Layout
from hidc_tce_jax.data.readers.text_files import read_unpacked

SAVE_AS = "Save it as CSV or xlsx."
# XML cannot hold most control characters, so a workbook writes a carriage return as _x000D_.
_ESCAPE = re.compile("_x([0-9A-Fa-f]{4})_")
_NEEDS_ESCAPE = re.compile("_(?=x[0-9A-Fa-f]{4}_)|[\0-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")


class Sheet(Table):
    def __init__(self, path: epath.Path, book: Any, worksheet: Any) -> None:
        self.path, self.name = path, f"sheet {worksheet.title}"
        self.book, self._worksheet = book, worksheet  # `book` is openpyxl's `ExcelReader`.
        self.part_name = worksheet._worksheet_path
        worksheet.reset_dimensions()  # Some programs write wrong ones, which would cut rows off.

    @functools.cached_property
    def layout(self) -> Layout:
        return Layout(self.book.archive.read(self.part_name))

    def read(self) -> NumberedRows:
        rows = self._parse_rows()
        while True:
            with workbook_faults(self.path):  # The caller's own errors must stay outside this.
                row = next(rows, None)
            if row is None:
                return
            yield row

    def _parse_rows(self) -> NumberedRows:
        merged_from_row = collections.defaultdict(list)
        for span in self.layout.merged:
            merged_from_row[span.top].append(span)
        merged: dict[int, tuple[int, str]] = {}  # It has each column's last merged row and text.
        for number, row in enumerate(self._worksheet.iter_rows(), start=1):
            cells = list(map(_as_text, row))
            for column, formula in self.layout.unsaved.get(number, {}).items():
                cells[column] = Unsaved("", formula)
            for span in merged_from_row.get(number, ()):
                merged[span.left] = span.bottom, cells[span.left] if span.left < len(cells) else ""
            merged = {column: cell for column, cell in merged.items() if cell[0] >= number}
            if any(cells):
                for column, (_, text) in merged.items():
                    cells += [""] * (column + 1 - len(cells))
                    cells[column] = text
            while cells and not is_used(cells[-1]):  # Such a cell has only a format.
                cells.pop()
            yield number, cells


def open_sheets(path: epath.Path, with_hidden: bool) -> list[Sheet]:
    from openpyxl.reader.excel import ExcelReader  # It is slow to import, and seldom needed.

    file = io.BytesIO(read_unpacked(path))
    with workbook_faults(path):
        book = ExcelReader(file, read_only=True, data_only=True, keep_links=False)
        _check_archive(path, book.archive)
        book.read_strings = functools.partial(_read_strings, book)
        book.read()
    sheets = [s for s in book.wb.worksheets if with_hidden or s.sheet_state == "visible"]
    if not sheets:
        raise InputError(f"{path} has no visible sheet.")
    return [Sheet(path, book, worksheet) for worksheet in sheets]


@contextlib.contextmanager
def workbook_faults(path: epath.Path) -> Iterator[None]:
    """Words the errors of a damaged workbook, and hides openpyxl's warnings of what it skips."""
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            yield
    except InputError:
        raise
    except Exception as error:  # Damage can show in the archive, its XML or any value.
        raise InputError(
            f"{path} is damaged or not an xlsx workbook ({first_line(error)}). {SAVE_AS}"
        ) from error


def _check_archive(path: epath.Path, archive: zipfile.ZipFile) -> None:
    limits.check_table_size(path, sum(member.file_size for member in archive.infolist()))
    names = archive.namelist()
    if "content.xml" in names or "xl/workbook.bin" in names or "Index/Document.iwa" in names:
        raise InputError(f"{path} is an OpenDocument, binary Excel or Numbers file. {SAVE_AS}")
    if "[Content_Types].xml" not in names:
        raise InputError(f"{path} is a zip archive, and no workbook. Unpack it.")


def _read_strings(book: Any) -> None:
    """Reads the shared strings with their escapes. openpyxl would undo only half of those."""
    from openpyxl.cell.text import Text
    from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS
    from openpyxl.xml.functions import iterparse

    if part := book.package.find(SHARED_STRINGS):
        with book.archive.open(part.PartName[1:]) as source:
            for _, node in iterparse(source):
                if node.tag == f"{{{SHEET_MAIN_NS}}}si":
                    book.shared_strings.append(Text.from_tree(node).content)
                    node.clear()


def _as_text(cell: Any) -> str:
    """Returns a cell's text. An error is blank, and a format like 000 holds unless it rounds."""
    value = cell.value
    if value is None or cell.data_type == "e":
        return Typed("", value) if value else ""
    if isinstance(value, str):
        return _unescape_text(value)
    if isinstance(value, bool):
        return Typed(str(value).upper(), value)
    if not isinstance(value, int | float):
        return Typed(str(value).removesuffix(" 00:00:00"), value)
    text = str(value) if isinstance(value, int) else f"{value:.15g}"
    if zeros := re.fullmatch(r"0+(?:\.(0+))?", cell.number_format or ""):
        formatted = f"{value:0{len(zeros[0])}.{len(zeros[1] or '')}f}"
        text = formatted if Decimal(formatted) == Decimal(text) else text
    return Typed(text, value)


def escape_text(text: str) -> str:
    return _NEEDS_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", text)


def _unescape_text(text: str) -> str:
    if "_x" not in text:
        return text
    text = _ESCAPE.sub(lambda match: chr(int(match[1], 16)), text)
    # The round trip joins the two halves of a surrogate pair.
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
