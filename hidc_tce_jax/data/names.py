"""Labels as people type them: which spellings are one label, and how to show one safely."""

import ast
import collections
import contextlib
import hashlib
import json
import logging
import re
import unicodedata
from collections.abc import Iterable, Mapping

from feature_extraction.common.errors import name_some
from hidc_tce_jax.data.labels import SEVERAL

_LOG = logging.getLogger(__name__)
_INVISIBLE = dict.fromkeys(map(ord, "\0\ufeff\u200b"))


def tidy(label: str) -> str:
    """With single spaces, and without the invisible marks that copying from a page leaves."""
    return " ".join(normalise(label).translate(_INVISIBLE).split())


def fold(label: str) -> str:
    """Equal for labels that differ only in case or spacing."""
    return normalise(tidy(label).casefold())


def split_cell(cell: str, separator: str) -> list[str]:
    """Its values. Once a separator is named, a list that was saved as text counts too."""
    if separator and cell.startswith("[") and cell.endswith("]"):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
            listed = json.loads(cell) if '"' in cell[:3] else ast.literal_eval(_with_commas(cell))
            cell = SEVERAL.join(str(value) for value in listed if value is not None)
    signs = (separator.replace(" ", "") or separator) + SEVERAL
    return [value for part in re.split(f"[{re.escape(signs)}]", cell) if (value := part.strip())]


def _with_commas(listed: str) -> str:
    """pandas prints an array without commas, and Python would join its texts into one."""
    return re.sub(r"""(?<=['"])\s+(?=['"])""", ", ", listed)


def merge_spellings(labels: Iterable[str] | Mapping[str, int], kind: str) -> dict[str, str]:
    """For each spelling, the commonest of those that fold alike. `kind` is for the notice."""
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
            "Merged %s that differ only in case or spacing: %s", kind, name_some(notices, 10)
        )
    return merged


def find_similar(labels: Iterable[str]) -> list[list[str]]:
    """Labels that differ only in punctuation or letter width. That may be meant, as in 1.5, 15."""
    alike = collections.defaultdict(list)
    for label in sorted(labels):
        plain = unicodedata.normalize("NFKC", label).casefold()
        alike["".join(s for s in plain if unicodedata.category(s)[0] not in "PZC")].append(label)
    return [group for group in alike.values() if len(group) > 1]


def normalise(text: str) -> str:
    """One spelling for accented letters, which macOS stores decomposed."""
    return unicodedata.normalize("NFC", text)


def draw(seed: int, *names: str) -> float:
    """A number from 0 to 1 that looks random, and depends on nothing but these."""
    text = "\0".join([str(seed), *names]).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(text, digest_size=6).digest()) / 2**48
