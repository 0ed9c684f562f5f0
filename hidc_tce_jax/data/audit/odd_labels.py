"""Labels that are probably not what their table's maker meant. They are kept, with a notice."""

import contextlib
import re
from collections.abc import Callable, Mapping

from hidc_tce_jax.data.audit.findings import Findings
from hidc_tce_jax.data.names import find_similar, fold

# What pandas, R, SQL and spreadsheets write for no value, and their errors.
_BLANK_LIKE = re.compile(
    r"[-?.\u2013\u2014]+|<?na>?|#?n/a|n\.a\.?|nan|null|none|\\n|#[\w/]+[!?]|\[]|{}"
)
_LIST = re.compile(r"""\[.*]|{.*}|\(['"].*\)|.+[;|].*""")


def note_odd_labels(
    part: str, counts: Mapping[str, int], has_blanks: bool, findings: Findings
) -> None:
    """`counts` is each label's rows. `has_blanks` is whether the user lists what means blank."""
    folded = set(map(fold, counts))

    def note(kind: str, is_odd: Callable[[str], object], advice: str = "") -> None:
        named = (
            f"{part} {label!r} ({count} {'row' if count == 1 else 'rows'}){advice}"
            for label, count in sorted(counts.items())
            if is_odd(label)
        )
        findings.add(kind, named, is_fault=False)

    def is_list(label: str) -> bool:
        # These signs are in ordinary names too, so they count only between other labels.
        parts = set(map(fold, re.split(r"[,/]", label)))
        is_blank = _BLANK_LIKE.fullmatch(fold(label))
        return not is_blank and bool(_LIST.fullmatch(label) or (len(parts) > 1 and parts <= folded))

    advice = "" if has_blanks else "; if it is blank, list it in data.blank_values"
    note("blank_like_labels", lambda label: _BLANK_LIKE.fullmatch(fold(label)), advice)
    if part != "group":
        note("several_values", is_list, "; to part them, set data.separator")
        note("garbled_labels", _is_garbled)
        similar = (", ".join(map(repr, group)) for group in find_similar(counts))
        findings.add("similar_labels", similar, is_fault=False)


def _is_garbled(label: str) -> bool:
    """UTF-8 that was read in a Windows encoding, here or before the table was saved."""
    for encoding in ("cp1252", "cp1250", "cp1251"):
        with contextlib.suppress(UnicodeError):
            return label.encode(encoding).decode() != label
    return False
