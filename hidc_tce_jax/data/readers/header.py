"""Finds a table's header, and in it the columns that matter."""

import contextlib
import itertools
from typing import NamedTuple

from etils import epath

from feature_extraction.common.errors import InputError, name_some, shown
from feature_extraction.common.lists import split_names
from hidc_tce_jax.data.conditions import read_conditions
from hidc_tce_jax.data.labels import PAIR_COLUMNS
from hidc_tce_jax.data.listing import NO_COLUMN, Reading
from hidc_tce_jax.data.names import fold, title_key
from hidc_tce_jax.data.readers.table_files import Readings
from hidc_tce_jax.settings import DataSettings

# For each part of a row, the column that the user named, if any. The parts are the image, the
# labels, the split, the group, and the columns that conditions test.
Names = dict[str, str]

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
PARTS = tuple(_USUAL_NAMES)
USUAL_TITLES = frozenset([*PARTS, *" ".join(_USUAL_NAMES.values()).split()])
_OPTIONAL = ("split", "group")
_LABEL, _TESTED = "label ", "tested "


class Header(NamedTuple):
    number: int
    cells: list[str]
    matches: dict[str, list[int]]  # For each part of a row, the columns that could hold it.

    @property
    def found(self) -> int:
        return sum(bool(self.matches[part]) for part in self.matches if part not in _OPTIONAL)

    @property
    def is_whole(self) -> bool:
        return self.found == len(self.matches) - len(_OPTIONAL)

    @property
    def columns(self) -> list[int | None]:
        """In the order of `Names`."""
        return [columns[0] if columns else None for columns in self.matches.values()]

    @property
    def labels(self) -> list[int]:
        return [at[0] for part, at in self.matches.items() if is_label(part)]


class NoColumnError(InputError):
    """The table lacks a needed column, so it may be about something else."""


def column_names(settings: DataSettings) -> Names:
    given = {part: getattr(settings, f"{part}_column") for part in PARTS}
    labels = {_LABEL + name: name for name in split_names(settings.columns)}
    tested = {_TESTED + one.column: one.column for one in read_conditions(settings.where)}
    first = {"image": given["image"]} | (labels or {part: given[part] for part in PAIR_COLUMNS})
    return first | {part: given[part] for part in _OPTIONAL} | tested


def is_label(part: str) -> bool:
    return part in PAIR_COLUMNS or part.startswith(_LABEL)


def find_header(path: epath.Path, readings: Readings, names: Names) -> tuple[str, Header]:
    """The way to read the file that gives the needed columns, and its header."""
    tried = {way: _first_header(read, names) for way, read in readings.ways.items()}
    headers = {way: found for way, found in tried.items() if isinstance(found, Header)}
    whole = [way for way, header in headers.items() if header.is_whole]
    if len(whole) > 1 and not readings.is_delimited:
        raise InputError(f"{path} has labels in {name_some(whole)}. Choose one with data.sheet.")
    if not headers:
        errors = (found for found in tried.values() if isinstance(found, InputError))
        raise next(errors, InputError(f"{path} has no visible sheet."))
    way = max(headers, key=lambda way: _likeness(headers[way]))
    (first, *others), is_whole = headers[way].cells or [""], headers[way].is_whole
    if readings.is_delimited and not is_whole and not others and len(first.split()) > 1:
        raise NoColumnError(
            f"{path} has no commas, semicolons, tabs or bars between its cells, and spaces do not "
            "part them. Save it as CSV, with a title for each column, the images' too."
        )
    _check_columns(path, headers[way], names)
    return way, headers[way]


def match_columns(cells: list[str], names: Names) -> dict[str, list[int]]:
    def having(wanted: list[str], among: list[str]) -> list[int]:
        return [column for column, name in enumerate(among) if name and name in wanted]

    folded, keys = list(map(fold, cells)), list(map(title_key, cells))
    given = {
        part: having([fold(name)], folded) or having([title_key(name)], keys)
        for part, name in names.items()
        if name and (name != NO_COLUMN or part not in _OPTIONAL)
    }
    # A column that is named for one part is not also another's by its usual name.
    for column in (n for part, at in given.items() if not part.startswith(_TESTED) for n in at):
        keys[column] = ""
    usual = {
        part: having([part], keys) or having(others.split(), keys)
        for part, others in _USUAL_NAMES.items()
    }
    return {part: given.get(part, []) if name else usual[part] for part, name in names.items()}


def _first_header(read: Reading, names: Names) -> Header | InputError:
    """The first row with all the needed columns, or else the one most like a header."""
    near = []
    try:
        with contextlib.closing(read()) as rows:
            for number, cells in itertools.islice(rows, _ROWS_BEFORE_HEADER):
                near.append(Header(number, cells, match_columns(cells, names)))
                if near[-1].is_whole:
                    break
    except InputError as error:  # With the wrong delimiter, a sound file may not parse.
        if not near:
            return error
    return max(near, key=_likeness, default=Header(0, [], match_columns([], names)))


def _likeness(header: Header) -> tuple[int, int, bool]:
    is_spaced = len(header.cells) == 1 and len(header.cells[0].split()) > 1
    return header.found, sum(bool(cell.strip()) for cell in header.cells), is_spaced


def _check_columns(path: epath.Path, header: Header, names: Names) -> None:
    titles = [shown(cell.strip(), 40) for cell in header.cells]
    if not any(titles):
        raise InputError(f"{path} is empty.")
    wanted = [p for p, name in names.items() if p not in _OPTIONAL or name not in ("", NO_COLUMN)]
    if absent := [part for part in wanted if not header.matches[part]]:
        lacks = " or ".join(repr(names[part]) if names[part] else part for part in absent)
        keys = " and ".join(f"data.{part}_column" for part in absent if not names[part])
        if set(PAIR_COLUMNS) <= set(absent) and keys:
            keys += " (or any number of label columns with data.columns)"
        raise NoColumnError(
            f"{path} has no column {lacks}; it has: {name_some(filter(None, titles), 30)}."
            + (f"\nName the right one with {keys}, or add a header row." if keys else "")
        )
    for part, columns in header.matches.items():
        if len(columns) > 1:
            raise InputError(
                f"{path} has several columns that could be the {part}: "
                f"{name_some(titles[column] for column in columns)}. "
                f"Rename one{'' if names[part] else f', or choose with data.{part}_column'}."
            )
    labels = header.labels
    if len(set(labels)) < len(labels):
        twice = "both the attribute and the object" if "object" in names else "two label columns"
        raise InputError(f"{path}: {titles[max(labels, key=labels.count)]} cannot be {twice}.")
