"""Labels as people type them: which spellings are one label, and where a cell's values part."""

import ast
import collections
import contextlib
import hashlib
import json
import logging
import re
import unicodedata
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

from feature_extraction.common.errors import name_some
from hidc_tce_jax.data.labels import SEVERAL

_LOG = logging.getLogger(__name__)
_INVISIBLE = dict.fromkeys(map(ord, "\0\ufeff\u200b"))
# pandas writes 4 as 4.0 in a column with a gap. Three zeros may stand for a thousand.
_WHOLE = re.compile(r"(-?\d+)\.00?")
_NUMBER = re.compile(r"[+-]?\d*[.,]?\d+")


def tidy(label: str) -> str:
    """Returns the label with single spaces, and without the invisible marks of copied text."""
    return " ".join(normalise(label).translate(_INVISIBLE).split())


def caseless(text: str) -> str:
    """Returns a key that is equal for texts that differ only in case or spacing."""
    return normalise(tidy(text).casefold())


def fold(label: str) -> str:
    """Returns a key that is equal for a label in any case or spacing, and for 4.0 and 4."""
    text = caseless(label)
    return whole[1] if text.endswith("0") and (whole := _WHOLE.fullmatch(text)) else text


def title_key(name: str) -> str:
    """Returns a key that is equal for a title in any case, spacing or punctuation."""
    return re.sub(r"[\W_]+", "", caseless(name))


def join_titles(titles: Iterable[str]) -> str:
    """Returns `data.columns`. Titles are matched without their punctuation, so a comma may go."""
    return ",".join(title.replace(",", " ") for title in titles)


def column_separators(separator: str) -> dict[str, str]:
    """Returns the signs by title if `separator` names columns, as in `Tags=|,Categories=,`."""
    if not re.match(r"[^=]*\w[^=]*=", separator):
        return {}
    return dict(part.partition("=")[::2] for part in re.split(r",(?=[^,=]*\w[^,=]*=)", separator))


def separator_of(separator: str, *titles: str) -> str:
    """Returns the signs that part the values of the column with one of these titles."""
    if not (by_title := column_separators(separator)):
        return separator
    keys = set(map(title_key, titles))
    return "".join(signs for title, signs in by_title.items() if title_key(title) in keys)


def split_cell(cell: str, separator: str) -> list[str]:
    """Returns a cell's values. A backslash keeps a separator in one, as in `Cups\\, Mugs`.

    Once a separator is named, a list that was saved as text counts too.
    """
    parts = cell.split(SEVERAL)
    if separator:
        sign = _sign_pattern(separator)
        parts = re.split(rf"(?<!\\){sign}|{SEVERAL}", cell)
        parts = [re.sub(rf"\\({sign})", r"\1", part) for part in parts]
        if cell.startswith("[") and cell.endswith("]"):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
                parts = [str(value) for value in _parse_list(cell) if value is not None]
    return [value for part in parts if (value := part.strip())]


def join_cell(values: Iterable[str], separator: str) -> str:
    """Returns the text that `split_cell` parts into these values."""
    if separator:
        values = (re.sub(_sign_pattern(separator), r"\\\g<0>", value) for value in values)
    return (separator.strip() or separator or ";")[0].join(values)


def _sign_pattern(separator: str) -> str:
    return f"[{re.escape(separator.replace(' ', '') or separator)}]"


def _parse_list(text: str) -> Any:
    """Returns the list that JSON, Python or pandas wrote as this text."""
    if '"' in text[:3]:
        return json.loads(text)
    # pandas prints an array without commas, and Python would join its texts into one.
    return ast.literal_eval(re.sub(r"""(?<=['"])\s+(?=['"])""", ", ", text))


def merge_spellings(labels: Iterable[str] | Mapping[str, int], kind: str) -> dict[str, str]:
    """Maps each spelling to the commonest of its label, and warns of the `kind` that it merged."""
    counts = collections.Counter(labels)
    alike: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for label, count in counts.items():
        alike[fold(label)][tidy(label)] += count
    # Of equally common spellings, lower case comes last in code-point order, and wins.
    chosen = {
        key: max(spellings, key=lambda name: (spellings[name], name))
        for key, spellings in alike.items()
    }
    merged = {label: chosen[fold(label)] for label in counts}
    changed = (old for old, new in sorted(merged.items()) if normalise(old).strip() != new)
    if notices := [f"{old!r} into {merged[old]!r}" for old in changed]:
        _LOG.warning(
            "Merged %s that differ only in case, spacing or a .0: %s", kind, name_some(notices, 10)
        )
    return merged


def find_similar(labels: Iterable[str]) -> list[list[str]]:
    """Returns the labels that differ only in punctuation or letter width. That may be meant."""
    alike: dict[object, list[str]] = collections.defaultdict(list)
    for label in sorted(labels):
        plain = unicodedata.normalize("NFKC", label).casefold()
        letters = "".join(s for s in plain if unicodedata.category(s)[0] not in "PZC")
        # Numbers are alike by value. They stay apart, since 1.1 and 1.10 may be two versions.
        value = Decimal(plain.replace(",", ".")) if _NUMBER.fullmatch(plain) else None
        alike[letters if value is None else value].append(label)
    return [group for group in alike.values() if len(group) > 1]


def normalise(text: str) -> str:
    """Returns the text with its accented letters composed. macOS stores them decomposed."""
    return unicodedata.normalize("NFC", text)


def draw(seed: int, *names: str) -> float:
    """Returns a number from 0 to 1 that looks random, and depends only on the arguments."""
    text = "\0".join([str(seed), *names]).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(text, digest_size=6).digest()) / 2**48
