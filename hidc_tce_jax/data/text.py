"""Reads a text file line by line, however it was saved."""

import codecs
import io
import unicodedata
from collections.abc import Iterator
from typing import IO, cast

from feature_extraction.folders import BinaryFile


def normalise(text: str) -> str:
    """One spelling for accented letters, which macOS stores decomposed."""
    return unicodedata.normalize("NFC", text)


def decode_lines(file: BinaryFile) -> Iterator[str]:
    """Every line, ending in a line feed if in anything. Takes UTF-8, UTF-16 and Windows-1252."""
    encoding = _encoding(file.read(4))
    file.seek(0)
    errors = "surrogateescape" if encoding == "utf-8" else "replace"
    with io.TextIOWrapper(cast(IO[bytes], file), encoding, errors) as text:
        for line in text:
            if not line.isascii():
                line = _repair(line).replace("\ufeff", "")
            yield line.replace("\x1a", "")  # Control-Z ends a file in old Windows tools.


def read_lines(file: BinaryFile) -> Iterator[tuple[int, str]]:
    """The numbered, stripped lines that are not blank."""
    for number, line in enumerate(decode_lines(file), start=1):
        if not line.isascii():
            line = normalise(line).replace("\u200b", "")
        if line := line.strip():
            yield number, line


def _encoding(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if start[1::2] == b"\0\0":
        return "utf-16-le"
    return "utf-16-be" if start[::2] == b"\0\0" else "utf-8"


def _repair(line: str) -> str:
    """Reads a line that was not UTF-8 as Windows-1252."""
    try:
        line.encode()
    except UnicodeEncodeError:
        return line.encode(errors="surrogateescape").decode("cp1252", errors="replace")
    return line
