"""Labels that are probably not what their table's maker meant. They are kept, with a notice."""

import contextlib
import re
from collections.abc import Callable, Mapping

from hidc_tce_jax.data.audit.findings import Findings
from hidc_tce_jax.data.names import find_similar, fold

# pandas, R, SQL and spreadsheets write these for no value, or for an error.
_BLANK_LIKE = re.compile(
    r"[-?.\u2013\u2014]+|<?na>?|#?n/a|n\.a\.?|nan|null|none|\\n|#[\w/]+[!?]|\[]|{}"
)
_LIST = re.compile(r"""\[.*]|{.*}|\(['"].*\)|.+[;|].*""")


def note_odd_labels(
    column: str, row_counts: Mapping[str, int], has_blank_values: bool, findings: Findings
) -> None:
    """Adds a notice for each label that looks blank, like a list, garbled, or like another."""
    folded = set(map(fold, row_counts))

    def note(kind: str, is_odd: Callable[[str], bool], advice: str = "") -> None:
        for label in sorted(filter(is_odd, row_counts)):
            rows = "1 row" if row_counts[label] == 1 else f"{row_counts[label]} rows"
            findings.note(kind, [f"{column} {label!r} ({rows}){advice}"])

    def looks_like_list(label: str) -> bool:
        # Commas and slashes are in ordinary names too, so they count only between other labels.
        parts = set(map(fold, re.split(r"[,/]", label)))
        joins_labels = len(parts) > 1 and parts <= folded
        return not _looks_blank(label) and (joins_labels or bool(_LIST.fullmatch(label)))

    advice = "" if has_blank_values else "; if it is blank, list it in data.blank_values"
    note("blank_like_labels", _looks_blank, advice)
    if column != "group":
        note("several_values", looks_like_list, "; to part them, set data.separator")
        note("garbled_labels", _looks_garbled)
        findings.note("similar_labels", (", ".join(map(repr, g)) for g in find_similar(row_counts)))


def _looks_blank(label: str) -> bool:
    return bool(_BLANK_LIKE.fullmatch(fold(label)))


def _looks_garbled(label: str) -> bool:
    """Says whether it is UTF-8 that was read in a Windows encoding, here or before it was saved."""
    for encoding in ("cp1252", "cp1250", "cp1251"):
        with contextlib.suppress(UnicodeError):
            return label.encode(encoding).decode() != label
    return False
