"""Reads a text file line by line, however it was saved."""

import codecs
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import IO, cast

from feature_extraction.common.errors import InputError, name_some
from feature_extraction.common.folders import BinaryFile
from hidc_tce_jax.data.names import normalise

UNDECODABLE = "\ufffd"
# What spreadsheets save. The detector's other encodings would only be more ways to be wrong.
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "mac-roman"),
    *(f"cp{page}" for page in (874, 932, 949, *range(1250, 1258))),
    *("gb18030", "big5"),
)
_LINES_OF_EVIDENCE = 2000
# A few accents fit several encodings about as well, and this one is by far the commonest.
_HEAD_START = {"Windows-1252": 0.01}


def guess_encoding(file: BinaryFile, most_lines: int | None = None) -> str:
    """From the words that are not ASCII: a table's paths and numbers would drown them."""
    sample = file.read(4096)
    file.seek(0)
    if not re.match(b"\xff\xfe|\xfe\xff|.?\0", sample):  # UTF-16 cannot be cut into words.
        lines = (line for line in itertools.islice(file, most_lines) if not line.isascii())
        words = re.findall(rb"[0-9?-\xff]+", b" ".join(itertools.islice(lines, _LINES_OF_EVIDENCE)))
        sample = b" ".join(word for word in dict.fromkeys(words) if not word.isascii())
        file.seek(0)
    import chardet  # Slow to import, and seldom needed.

    guesses = chardet.detect_all(sample, ignore_threshold=True, include_encodings=_ENCODINGS)
    best = max(guesses, key=lambda g: g["confidence"] + _HEAD_START.get(g["encoding"] or "", 0))
    return best["encoding"] or "utf-8"


def describe_guess(encoding: str, labels: Iterable[str]) -> str:
    """What a user needs to see a wrong guess. Empty if the encoding is Unicode, and so certain."""
    if codecs.lookup(encoding).name.startswith("utf"):
        return ""
    examples = [repr(label) for label in dict.fromkeys(labels) if not label.isascii()]
    return f"read as {encoding}" + (f", which gives {name_some(examples, 3)}" if examples else "")


def decode_lines(file: BinaryFile, encoding: str) -> Iterator[str]:
    """Every line, ending in a line feed if in anything. Bad bytes become `UNDECODABLE`."""
    try:
        with io.TextIOWrapper(cast(IO[bytes], file), encoding, "replace") as text:
            for line in text:
                # Joined files have a mark in the middle. Control-Z ends one in old Windows tools.
                yield line.replace("\ufeff", "").replace("\x1a", "")
    except (LookupError, UnicodeError) as error:
        raise InputError(
            f"data.encoding is {encoding}, which cannot be used ({error}). Name one such as "
            "utf-8, utf-16-le, cp1252 or shift_jis."
        ) from error


def read_lines(file: BinaryFile, encoding: str) -> Iterator[tuple[int, str]]:
    """The numbered, stripped lines that are not blank."""
    for number, line in enumerate(decode_lines(file, encoding), start=1):
        if not line.isascii():
            line = normalise(line).replace("\u200b", "")
        if line := line.strip():
            yield number, line
