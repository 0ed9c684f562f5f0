"""A table file as numbered rows of text. CSV and its kin are read here."""

import contextlib
import csv
import functools
import io
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from etils import epath

from feature_extraction.common.errors import InputError, first_line, suggest
from hidc_tce_jax.data import limits
from hidc_tce_jax.data.listing import Cells, Reading
from hidc_tce_jax.data.names import fold
from hidc_tce_jax.data.readers.decoding import (
    decode_lines,
    full_ending,
    guess_encoding,
    read_unpacked,
)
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
    with path.open("rb") as file:
        is_archive = file.read(4) == b"PK\x03\x04"
    if is_archive:
        with sheet_readings(path, with_hidden=bool(sheet)) as sheets:
            yield Readings(_choose(path, sheets, "sheet", sheet))
        return
    content = read_unpacked(path)
    if content.startswith(b"\x28\xb5\x2f\xfd"):
        raise InputError(f"{path} is packed with Zstandard. Unpack it, or use gzip, bzip2 or xz.")
    if (
        content.startswith((b"\xd0\xcf\x11\xe0", b"PK\x03\x04", b"PAR1"))
        or b"\0" * 8 in content[:4096]
    ):
        raise InputError(f"{path} is not text, Parquet or an unlocked xlsx workbook. {SAVE_AS}")
    encoding = encoding or guess_encoding(content)

    def lines() -> Iterator[str]:
        return decode_lines(io.BytesIO(content), encoding)

    if full_ending(path).lower().startswith((".json", ".ndjson")):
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
