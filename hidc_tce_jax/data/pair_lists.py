"""Reads a list of attribute-object pairs, one a line."""

import csv
import itertools

from etils import epath

from feature_extraction.errors import InputError
from hidc_tce_jax.data import limits
from hidc_tce_jax.data.labels import NamedPair
from hidc_tce_jax.data.names import fold, tidy
from hidc_tce_jax.data.text import read_lines

_HEADERS = (("attribute", "object"), ("attr", "obj"))
_LINES_BEFORE_HEADER = 20


def read_pairs(path: epath.Path) -> set[NamedPair]:
    """Spaces part the two labels, unless every line has a tab, a semicolon or a comma for that."""
    if not path.exists() or path.is_dir():
        raise InputError(f"There is no pair list {path}.")
    if path.stat().length > limits.TABLE_BYTES:
        raise InputError(f"{path} is larger than the limit of {limits.TABLE_BYTES:,} bytes.")
    with path.open("rb") as file:
        lines = [own for own in read_lines(file) if own[1].strip(",; \t")]
    if header := _find_header(lines):
        start, delimiter, columns, width = header
        lines = lines[start:]
    else:
        fitting = (s for s in "\t;," if all(len(_cells(line, s)) == 2 for _, line in lines))
        delimiter, columns, width = next(fitting, " "), [0, 1], 2
    if not lines:
        raise InputError(f"{path} lists no pairs.")
    pairs = set()
    for number, line in lines:
        cells = _cells(line, delimiter)
        pair = [cells[column] for column in columns if column < len(cells) <= width]
        if len(pair) != 2 or not all(0 < len(label) <= limits.LABEL_LENGTH for label in pair):
            raise InputError(
                f"{path}, line {number}: expected an attribute and an object, each of at most "
                f"{limits.LABEL_LENGTH} characters, found {line[:60]!r}. If labels hold spaces, "
                "put a tab or a comma between the two on every line."
            )
        pairs.add((pair[0], pair[1]))
    return pairs


def _find_header(lines: list[tuple[int, str]]) -> tuple[int, str, list[int], int] | None:
    """Where the rows start, the delimiter, the two columns, and how many there are."""
    for start, (_, line) in enumerate(lines[:_LINES_BEFORE_HEADER], start=1):
        for delimiter, names in itertools.product("\t;, ", _HEADERS):
            cells = list(map(fold, _cells(line, delimiter)))
            if set(names) <= set(cells) and (delimiter != " " or len(cells) == 2):
                return start, delimiter, list(map(cells.index, names)), len(cells)
    return None


def _cells(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        return tidy(line).split()
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return []
    while cells and not cells[-1].strip():
        cells.pop()
    return list(map(tidy, cells))
