"""A table file as numbered rows of text. CSV and its kin are read here."""

import contextlib
import csv
import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from etils import epath

from feature_extraction.common.errors import InputError, first_line, suggest
from hidc_tce_jax.data import limits
from hidc_tce_jax.data.listing import Cells, Reading
from hidc_tce_jax.data.names import fold
from hidc_tce_jax.data.readers.decoding import decode_lines, guess_encoding
from hidc_tce_jax.data.readers.json_tables import Lines, json_readings
from hidc_tce_jax.data.readers.workbooks import SAVE_AS, sheet_readings

_DELIMITERS = (",", ";", "\t", "|")
# What keeps a spreadsheet from running a cell as a formula; `reporting.tables` writes it.
_FORMULA_GUARD = re.compile(r"^'(?='*\s*[=+@\t\r-])")


class Readings(NamedTuple):
    """The ways to read a file. Which is right shows only in which has the header."""

    ways: dict[str, Reading]  # By delimiter; or by name, such as "sheet Spring" or "key data".
    encoding: str = "utf-8"
    is_delimited: bool = False


@contextlib.contextmanager
def open_readings(path: epath.Path, sheet: str, encoding: str) -> Iterator[Readings]:
    limits.check_table_size(path, path.stat().length)
    with path.open("rb") as file:
        start = file.read(4096)
    if start.startswith(b"PK\x03\x04"):
        with sheet_readings(path, with_hidden=bool(sheet)) as sheets:
            yield Readings(_choose(path, sheets, "sheet", sheet))
        return
    if start.startswith((b"\xd0\xcf\x11\xe0", b"\x1f\x8b")) or b"\0" * 8 in start:
        raise InputError(f"{path} is not text, Parquet or an unlocked xlsx workbook. {SAVE_AS}")
    with path.open("rb") as file:
        encoding = encoding or guess_encoding(file)

    def lines() -> Iterator[str]:
        with path.open("rb") as file:
            yield from decode_lines(file, encoding)

    if path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        tables = json_readings(path, lines)
        yield Readings(tables if "" in tables else _choose(path, tables, "key", sheet), encoding)
    else:
        ways = {
            sign: functools.partial(_delimited_cells, path, lines, sign) for sign in _DELIMITERS
        }
        yield Readings(dict(ways), encoding, is_delimited=True)


def _choose(
    path: epath.Path, tables: dict[str, Reading], kind: str, wanted: str
) -> dict[str, Reading]:
    names = [name for name in tables if not wanted or fold(name) == fold(wanted)]
    if wanted and not names:
        raise InputError(f"{path} has no {kind} {wanted}. {suggest(wanted, tables)}")
    return {f"{kind} {name}": tables[name] for name in names}


def _delimited_cells(path: epath.Path, read: Lines, delimiter: str) -> Cells:
    dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": True}
    csv.field_size_limit(max(csv.field_size_limit(), limits.CELL_LENGTH))
    taken: list[str] = []

    def lines() -> Iterator[str]:
        # The blank line at the end makes a quote that the last line leaves open span two lines.
        for line in itertools.chain(read(), ["\n"]):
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
