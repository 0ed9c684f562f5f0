"""An xlsx workbook's sheets as numbered rows of text."""

import collections
import contextlib
import functools
import re
import warnings
import zipfile
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from etils import epath

from feature_extraction.common.errors import InputError, first_line
from hidc_tce_jax.data import limits
from hidc_tce_jax.data.listing import Cells, Reading, Typed, Unsaved
from hidc_tce_jax.data.readers.sheet_xml import Layout

SAVE_AS = "Save it as CSV or xlsx."
# XML cannot hold most control characters, so a workbook writes a carriage return as _x000D_.
_ESCAPE = re.compile("_x([0-9A-Fa-f]{4})_")
_NEEDS_ESCAPE = re.compile("_(?=x[0-9A-Fa-f]{4}_)|[\0-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")


def escape_text(text: str) -> str:
    return _NEEDS_ESCAPE.sub(lambda found: f"_x{ord(found[0]):04X}_", text)


def _unescape_text(text: str) -> str:
    if "_x" not in text:
        return text
    text = _ESCAPE.sub(lambda found: chr(int(found[1], 16)), text)
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # Halves are joined.


@contextlib.contextmanager
def open_workbook(path: epath.Path) -> Iterator[Any]:
    """Gives openpyxl's reader, with the `archive` and the workbook `wb`."""
    from openpyxl.reader.excel import ExcelReader  # Slow to import, and seldom needed.

    with path.open("rb") as file, warnings.catch_warnings():
        # It warns of styles and extensions that it does not keep.
        warnings.filterwarnings("ignore", module="openpyxl")
        with workbook_faults(path):
            with zipfile.ZipFile(file) as archive:
                _check_archive(path, archive)
            reader = ExcelReader(file, read_only=True, data_only=True, keep_links=False)
            reader.read_strings = functools.partial(_read_strings, reader)
            reader.read()
        with contextlib.closing(reader.wb):
            yield reader


def _check_archive(path: epath.Path, archive: zipfile.ZipFile) -> None:
    limits.check_table_size(path, sum(member.file_size for member in archive.infolist()))
    names = archive.namelist()
    if "content.xml" in names or "xl/workbook.bin" in names or "Index/Document.iwa" in names:
        raise InputError(f"{path} is an OpenDocument, binary Excel or Numbers file. {SAVE_AS}")
    if "[Content_Types].xml" not in names:
        raise InputError(f"{path} is a zip archive, and no workbook. Unpack it.")


def _read_strings(reader: Any) -> None:
    """openpyxl's own undoes half of the escapes, after which the rest cannot be told from text."""
    from openpyxl.cell.text import Text
    from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS
    from openpyxl.xml.functions import iterparse

    if part := reader.package.find(SHARED_STRINGS):
        with reader.archive.open(part.PartName[1:]) as source:
            for _, node in iterparse(source):
                if node.tag == f"{{{SHEET_MAIN_NS}}}si":
                    reader.shared_strings.append(Text.from_tree(node).content)
                    node.clear()


@contextlib.contextmanager
def sheet_readings(path: epath.Path, with_hidden: bool) -> Iterator[dict[str, Reading]]:
    with open_workbook(path) as reader:
        yield {
            sheet.title: functools.partial(_sheet_cells, path, reader.archive, sheet)
            for sheet in reader.wb.worksheets
            if with_hidden or sheet.sheet_state == "visible"
        }


@contextlib.contextmanager
def workbook_faults(path: epath.Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Damage can show in the archive, its XML or any value.
        raise InputError(
            f"{path} is damaged or not an xlsx workbook ({first_line(error)}). {SAVE_AS}"
        ) from error


def _sheet_cells(path: epath.Path, archive: zipfile.ZipFile, sheet: Any) -> Cells:
    sheet.reset_dimensions()  # Some programs write wrong ones, which would cut the table short.
    with workbook_faults(path):
        layout, merged = Layout(archive.read(sheet._worksheet_path)), collections.defaultdict(list)
        for span in layout.merged:
            merged[span.top].append(span)
        running: dict[int, tuple[int, str]] = {}  # By column: a merged cell's last row and text.
        for number, row in enumerate(sheet.iter_rows(), start=1):
            cells = [_sheet_text(cell) for cell in row]
            for column, formula in layout.unsaved.get(number, {}).items():
                cells[column] = Unsaved("", formula)
            for span in merged.get(number, ()):
                running[span.left] = span.bottom, cells[span.left] if span.left < len(cells) else ""
            running = {column: span for column, span in running.items() if span[0] >= number}
            for column, (_, text) in running.items() if any(cells) else ():
                cells += [""] * (column + 1 - len(cells))
                cells[column] = text
            yield number, cells


def _sheet_text(cell: Any) -> str:
    """A number keeps a format like 000, unless that rounds it. An error counts as blank."""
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
    if digits := re.fullmatch(r"(0+)(\.0+)?", cell.number_format or ""):
        shown = f"{value:0{len(digits[0])}.{len(digits[2] or '.') - 1}f}"
        text = shown if Decimal(shown) == Decimal(text) else text
    return Typed(text, value)
