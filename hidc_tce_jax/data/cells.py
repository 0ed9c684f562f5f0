"""A table file as numbered rows of text: CSV and its kin, xlsx, or JSON Lines."""

import contextlib
import csv
import functools
import itertools
import json
import re
import warnings
import zipfile
from collections.abc import Callable, Generator, Iterator
from typing import Any

from etils import epath

from feature_extraction.errors import InputError, first_line, suggest
from hidc_tce_jax.data import limits
from hidc_tce_jax.data.names import fold
from hidc_tce_jax.data.text import decode_lines

Cells = Generator[tuple[int, list[str]], None, None]
Reading = Callable[[], Cells]

DELIMITERS = (",", ";", "\t", "|")
_SAVE_AS = "Save it as CSV or xlsx."
_MOST_JSON_KEYS = 1000
# What keeps a spreadsheet from running a cell as a formula; `reporting.tables` writes it.
_FORMULA_GUARD = re.compile(r"^'(?='*\s*[=+@\t\r-])")


@contextlib.contextmanager
def open_readings(path: epath.Path, sheet: str) -> Iterator[dict[str, Reading]]:
    """The ways to read a file, by name: one for each delimiter, or for each of a workbook's sheets.

    Which is right shows only in which has the header.
    """
    _check_size(path, path.stat().length)
    with path.open("rb") as file:
        start = file.read(4096)
    if start.startswith(b"PK\x03\x04"):
        with _open_workbook(path) as book:
            yield _sheets(path, book, sheet)
    elif start.startswith((b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1")) or b"\0\0\0\0" in start:
        raise InputError(f"{path} is not text or an unlocked xlsx workbook. {_SAVE_AS}")
    elif path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        yield {"": lambda: _json_cells(path)}
    else:
        yield {sign: functools.partial(_delimited_cells, path, sign) for sign in DELIMITERS}


def _check_size(path: epath.Path, size: int) -> None:
    if size > limits.TABLE_BYTES:
        raise InputError(f"{path} holds {size:,} bytes; the limit is {limits.TABLE_BYTES:,}.")


def _lines(path: epath.Path) -> Iterator[str]:
    with path.open("rb") as file:
        yield from decode_lines(file)


def _delimited_cells(path: epath.Path, delimiter: str) -> Cells:
    dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": True}
    csv.field_size_limit(max(csv.field_size_limit(), limits.CELL_LENGTH))
    taken: list[str] = []

    def lines() -> Iterator[str]:
        # The blank line at the end makes a quote that the last line leaves open span two lines.
        for line in itertools.chain(_lines(path), ["\n"]):
            taken.append(line)
            yield line

    number = 1
    try:
        for cells in csv.reader(lines(), **dialect):
            # A stray quote within one line is harmless. Across lines it would swallow rows.
            if len(taken) > 1:
                list(csv.reader(taken, strict=True, **dialect))
            if "'" in taken[0]:
                cells = [_FORMULA_GUARD.sub("", cell) for cell in cells]
            yield number, cells
            number += len(taken)
            taken.clear()
    except csv.Error as error:
        raise InputError(
            f"{path}, row {number}: a quote is not closed, or a cell is longer than "
            f"{limits.CELL_LENGTH:,} characters ({first_line(error)})."
        ) from error


def _json_cells(path: epath.Path) -> Cells:
    """The records' keys become the header, as row 0."""
    keys: dict[str, str] = {}
    for number, record in _json_records(path):
        keys |= {key: fold(key) for key in record if key not in keys}
        if len(keys) > _MOST_JSON_KEYS:
            raise InputError(f"{path}, row {number}: more than {_MOST_JSON_KEYS} different keys.")
    header = list(dict.fromkeys(keys.values()))
    yield 0, header
    for number, record in _json_records(path):
        texts = {keys[key]: _json_text(value) for key, value in record.items()}
        yield number, [texts.get(key, "") for key in header]


def _json_records(path: epath.Path) -> Iterator[tuple[int, dict[str, Any]]]:
    # Numbers stay as they were written. pandas writes NaN for a missing value.
    decode = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None).decode
    is_array = next(filter(str.strip, _lines(path)), "").lstrip().startswith("[")
    texts = ["".join(_lines(path))] if is_array else _lines(path)
    for line, text in enumerate(texts, start=1):
        try:
            found = decode(text) if text.strip() else {}
        except (ValueError, RecursionError) as error:
            where = getattr(error, "lineno", 1) if is_array else line
            reason = getattr(error, "msg", "nested too deeply")
            raise InputError(f"{path}, line {where} is not JSON: {reason}.") from None
        for number, record in enumerate(found, start=1) if is_array else [(line, found)]:
            if not isinstance(record, dict):
                raise InputError(f'{path}, row {number}: expected a record like {{"image": ...}}.')
            yield number, record


def _json_text(value: Any) -> str:
    """A list of several values is no one label, so it counts as an empty cell."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, bool):
        return json.dumps(value)
    return value if isinstance(value, str) else ""


@contextlib.contextmanager
def _open_workbook(path: epath.Path) -> Iterator[Any]:
    import openpyxl  # Slow to import, and seldom needed.

    with path.open("rb") as file, warnings.catch_warnings():
        # It warns of styles and extensions that it does not keep.
        warnings.filterwarnings("ignore", module="openpyxl")
        with _workbook_faults(path):
            with zipfile.ZipFile(file) as archive:
                _check_size(path, sum(member.file_size for member in archive.infolist()))
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        with contextlib.closing(book):
            yield book


@contextlib.contextmanager
def _workbook_faults(path: epath.Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Damage can show in the archive, its XML or any value.
        raise InputError(
            f"{path} is damaged or not an xlsx workbook ({first_line(error)}). {_SAVE_AS}"
        ) from error


def _sheets(path: epath.Path, book: Any, wanted: str) -> dict[str, Reading]:
    sheets = [own for own in book.worksheets if own.sheet_state == "visible"]
    if wanted:
        sheets = [own for own in book.worksheets if fold(own.title) == fold(wanted)]
        if not sheets:
            raise InputError(f"{path} has no sheet {wanted}. {suggest(wanted, book.sheetnames)}")
    return {f"sheet {own.title}": functools.partial(_sheet_cells, path, own) for own in sheets}


def _sheet_cells(path: epath.Path, sheet: Any) -> Cells:
    sheet.reset_dimensions()  # Some programs write wrong ones, which would cut the table short.
    with _workbook_faults(path):
        for number, row in enumerate(sheet.iter_rows(), start=1):
            yield number, [_sheet_text(cell) for cell in row]


def _sheet_text(cell: Any) -> str:
    """As the spreadsheet shows it, for the kinds of value that a label can be."""
    value = cell.value
    if value is None or cell.data_type == "e":
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        if digits := re.fullmatch(r"(0+)(\.0+)?", cell.number_format or ""):
            return f"{value:0{len(digits[0])}.{len(digits[2] or '.') - 1}f}"
        return f"{value:.15g}"
    return str(value).removesuffix(" 00:00:00") if cell.is_date else str(value)
