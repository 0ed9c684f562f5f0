"""The error for mistakes that a user can mend, and help in wording it."""

import difflib
from collections.abc import Iterable, Mapping


class InputError(ValueError):
    """A fault in a user's files or settings. Commands print it without a traceback.

    Example:
        >>> try:
        ...     load_features("missing")
        ... except InputError as error:
        ...     print(error)
        There is no feature store or file .../missing.
    """


def name_some(items: Iterable[object], limit: int = 5, between: str = ", ") -> str:
    """Lists the first few items and counts the rest."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return between.join(names[:limit]) + rest


def require(arguments: Mapping[str, object]) -> None:
    """Refuses empty arguments. Each is named by its key, such as "--workdir=RUN"."""
    if missing := [usage for usage, value in arguments.items() if not value]:
        raise InputError(f"Give {' and '.join(missing)}.")


def suggest(wrong: str, known: Iterable[str]) -> str:
    """Returns a sentence that offers the nearest known name, or else all of them."""
    names = sorted(known)
    nearest = difflib.get_close_matches(wrong, names, n=1, cutoff=0.75)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(names)}."


def first_line(error: BaseException) -> str:
    """Returns a library's error, cut to fit inside a message of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__


def shown(text: str, longest: int = 200) -> str:
    """Returns a user's text for a terminal: cut short, and with control characters spelt out."""
    text = text if len(text) <= longest else text[:longest] + "..."
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
