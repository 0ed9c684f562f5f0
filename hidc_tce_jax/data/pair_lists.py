"""Reads a list of attribute-object pairs, one a line."""

import csv

from etils import epath

from feature_extraction.errors import InputError
from hidc_tce_jax.data import limits
from hidc_tce_jax.data.labels import NamedPair
from hidc_tce_jax.data.names import fold, tidy
from hidc_tce_jax.data.text import read_lines

_HEADERS = (["attribute", "object"], ["attr", "obj"])
_LINES_BEFORE_HEADER = 20


def read_pairs(path: epath.Path) -> set[NamedPair]:
    """Spaces part the two labels, unless every line has a tab, a semicolon or a comma for that."""
    if not path.exists() or path.is_dir():
        raise InputError(f"There is no pair list {path}.")
    if path.stat().length > limits.TABLE_BYTES:
        raise InputError(f"{path} is larger than the limit of {limits.TABLE_BYTES:,} bytes.")
    with path.open("rb") as file:
        lines = _below_header([own for own in read_lines(file) if own[1].strip(",; \t")])
    if not lines:
        raise InputError(f"{path} lists no pairs.")
    fitting = (sign for sign in "\t;," if all(len(_cells(line, sign)) == 2 for _, line in lines))
    delimiter = next(fitting, " ")
    pairs = set()
    for number, line in lines:
        cells = _cells(line, delimiter)
        if len(cells) != 2 or max(map(len, cells)) > limits.LABEL_LENGTH:
            raise InputError(
                f"{path}, line {number}: expected an attribute and an object, each of at most "
                f"{limits.LABEL_LENGTH} characters, found {line[:60]!r}. If labels hold spaces, "
                "put a tab or a comma between the two on every line."
            )
        pairs.add((cells[0], cells[1]))
    return pairs


def _below_header(lines: list[tuple[int, str]]) -> list[tuple[int, str]]:
    for position, (_, line) in enumerate(lines[:_LINES_BEFORE_HEADER], start=1):
        if any(_cells(fold(line), sign) in _HEADERS for sign in ";, "):
            return lines[position:]
    return lines


def _cells(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        return line.split()
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return []
    return [cell for cell in map(tidy, cells) if cell]
