"""Reads a table of labels: finds its header, and takes the columns that matter."""

import contextlib
import itertools
import logging
import re
from typing import NamedTuple

from etils import epath

from feature_extraction.errors import InputError, name_some
from feature_extraction.folders import as_path
from hidc_tce_jax.data import limits
from hidc_tce_jax.data.cells import DELIMITERS, Cells, Reading, open_readings
from hidc_tce_jax.data.listing import NO_COLUMN, Listing, Row
from hidc_tce_jax.data.names import fold, shown
from hidc_tce_jax.settings import DataSettings

_LOG = logging.getLogger(__name__)
_ROWS_BEFORE_HEADER = 100
# In the order of `Row`. A column's own name wins over the others.
_USUAL_NAMES = {
    "image": "img photo picture file filename filepath path imagefile imagefilename imagename "
    "imagepath imgpath",
    "attribute": "attr attributes attributename state adjective adj",
    "object": "obj objects objectname noun",
    "split": "set subset partition",
    "group": "",
}
_NEEDED = ("image", "attribute", "object")


class _Header(NamedTuple):
    number: int
    cells: list[str]
    matches: dict[str, list[int]]  # For each part of a row, the columns that could hold it.

    @property
    def found(self) -> int:
        return sum(bool(self.matches[part]) for part in _NEEDED)


def read_table(path: epath.Path, settings: DataSettings) -> Listing:
    names = {part: getattr(settings, f"{part}_column") for part in _USUAL_NAMES}
    with open_readings(path, settings.sheet) as readings:
        headers = {way: _find_header(read, names) for way, read in readings.items()}
        way, header = _choose_reading(path, headers)
        columns = _columns(path, header, names)
        rows = _read_rows(path, readings[way](), header, columns, way in DELIMITERS)
    if not rows:
        raise InputError(f"{path} has a header and no rows.")
    return Listing(path, as_path(settings.images) if settings.images else path.parent, rows)


def _key(name: str) -> str:
    return re.sub(r"[\W_]+", "", fold(name))


def _match(cells: list[str], names: dict[str, str]) -> dict[str, list[int]]:
    def having(wanted: list[str], among: list[str]) -> list[int]:
        return [column for column, name in enumerate(among) if name and name in wanted]

    folded, keys = list(map(fold, cells)), list(map(_key, cells))
    given = {
        part: having([fold(name)], folded) or having([_key(name)], keys)
        for part, name in names.items()
        if name and (name != NO_COLUMN or part in _NEEDED)
    }
    # A column that is named for one part is not also another's by its usual name.
    for column in itertools.chain(*given.values()):
        keys[column] = ""
    usual = {
        part: having([part], keys) or having(others.split(), keys)
        for part, others in _USUAL_NAMES.items()
    }
    return {part: given.get(part, []) if name else usual[part] for part, name in names.items()}


def _find_header(read: Reading, names: dict[str, str]) -> _Header | InputError:
    """The first row with all the needed columns, or else the one most like a header."""
    near = []
    try:
        with contextlib.closing(read()) as rows:
            for number, cells in itertools.islice(rows, _ROWS_BEFORE_HEADER):
                near.append(_Header(number, cells, _match(cells, names)))
                if near[-1].found == len(_NEEDED):
                    break
    except InputError as error:  # With the wrong delimiter, a sound file may not parse.
        if not near:
            return error
    return max(near, key=_likeness, default=_Header(0, [], _match([], names)))


def _likeness(header: _Header) -> tuple[int, int]:
    return header.found, sum(bool(cell.strip()) for cell in header.cells)


def _choose_reading(
    path: epath.Path, tried: dict[str, _Header | InputError]
) -> tuple[str, _Header]:
    headers = {way: own for way, own in tried.items() if isinstance(own, _Header)}
    whole = [way for way, header in headers.items() if header.found == len(_NEEDED)]
    if len(whole) > 1 and whole[0] not in DELIMITERS:
        raise InputError(f"{path} has labels in {name_some(whole)}. Choose one with data.sheet.")
    if not headers:
        errors = (own for own in tried.values() if isinstance(own, InputError))
        raise next(errors, InputError(f"{path} has no visible sheet."))
    return max(headers.items(), key=lambda own: _likeness(own[1]))


def _columns(path: epath.Path, header: _Header, names: dict[str, str]) -> list[int | None]:
    titles = [shown(cell.strip(), 40) for cell in header.cells]
    if not any(titles):
        raise InputError(f"{path} is empty.")
    wanted = [p for p, name in names.items() if p in _NEEDED or name not in ("", NO_COLUMN)]
    if absent := [part for part in wanted if not header.matches[part]]:
        lacks = " or ".join(repr(names[part]) if names[part] else part for part in absent)
        raise InputError(
            f"{path} has no column {lacks}; it has: {name_some(filter(None, titles), 30)}.\n"
            f"Name the right one with {' and '.join(f'data.{part}_column' for part in absent)}, "
            "or add a header row."
        )
    for part, columns in header.matches.items():
        if len(columns) > 1:
            raise InputError(
                f"{path} has several columns that could be the {part}: "
                f"{name_some(titles[column] for column in columns)}. "
                f"Rename one, or choose with data.{part}_column."
            )
    used = (f"{part} = {titles[own[0]]}" for part, own in header.matches.items() if own)
    _LOG.info("Columns: %s", ", ".join(used))
    return [columns[0] if columns else None for columns in header.matches.values()]


def _read_rows(
    path: epath.Path, table: Cells, header: _Header, columns: list[int | None], is_delimited: bool
) -> list[Row]:
    rows, width = [], len(header.cells)
    # One object for each distinct label, where the file has one for each row.
    known: dict[str, str] = {}
    for number, cells in table:
        if number > limits.TABLE_ROWS + header.number:
            raise InputError(f"{path} has more than the limit of {limits.TABLE_ROWS:,} rows.")
        # Files that were joined repeat their header.
        if number <= header.number or cells == header.cells or not "".join(cells).strip():
            continue
        image, *labels = (
            "" if column is None or column >= len(cells) else cells[column].strip()
            for column in columns
        )
        a, o, split, group = (known.setdefault(label, label) for label in labels)
        # In a text file, a delimiter inside a cell without quotes moves every later cell.
        is_shifted = is_delimited and "".join(cells[width:]).strip()
        fault = "has more cells than the header" if is_shifted else ""
        rows.append(Row(image, a, o, split, group, number, fault))
    return rows
