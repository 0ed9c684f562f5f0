"""Reads a text file line by line, whatever its encoding and compression."""

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, Any, cast

from etils import epath

from feature_extraction.common.errors import InputError, first_line, name_some
from feature_extraction.common.folders import BinaryFile
from hidc_tce_jax.data import limits
from hidc_tce_jax.data.names import normalise

UNDECODABLE = "\ufffd"
ZIP_MARK = b"PK\x03\x04"
# Spreadsheets save in these. A few accents fit all Latin code pages alike, so Windows-1252, by far
# the commonest, is the only Latin one here but for its Turkish twin.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *(f"cp{page}" for page in (874, 932, 949, *range(1251, 1257))),
    *("gb18030", "big5"),
)
_COMPRESSIONS = {rb"\x1f\x8b": gzip, rb"BZh\d1AY&SY": bz2, rb"\xfd7zXZ\0": lzma}
_BYTES_AT_ONCE = 2**20


def first_bytes(path: epath.Path) -> bytes:
    """Returns enough of a file's start to tell its format."""
    with path.open("rb") as file:
        return file.read(512)


def compression_of(path: epath.Path) -> Any:
    """Returns the module that unpacks the file, or None."""
    start = first_bytes(path)
    return next((module for mark, module in _COMPRESSIONS.items() if re.match(mark, start)), None)


def full_ending(path: epath.Path) -> str:
    """Returns an ending such as .csv, or .csv.gz."""
    count = 2 if path.suffix.lower() in (".gz", ".bz2", ".xz") else 1
    return "".join(path.suffixes[-count:])


@contextlib.contextmanager
def open_unpacked(path: epath.Path) -> Iterator[BinaryFile]:
    with path.open("rb") as file:
        if not (compression := compression_of(path)):
            yield file
            return
        try:
            with compression.open(file) as unpacked:
                yield unpacked
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise InputError(f"{path} is damaged: {first_line(error)}.") from error


def read_unpacked(path: epath.Path) -> bytes:
    """Returns a table's bytes, unless they are more than the limit."""
    limits.check_table_size(path, path.stat().length)
    with open_unpacked(path) as file, io.BytesIO() as content:
        while content.write(file.read(_BYTES_AT_ONCE)):
            limits.check_table_size(path, content.tell())
        return content.getvalue()


def guess_encoding(content: bytes) -> str:
    import chardet  # It is slow to import, and seldom needed.

    guess = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS)
    # ASCII is taken for UTF-8, so that a filled copy can hold any label.
    return (guess["encoding"] or "utf-8").replace("ascii", "utf-8")


def describe_guess(encoding: str, labels: Iterable[str]) -> str:
    """Returns a phrase in which a wrong guess would show. Unicode is certain, and gets none."""
    if codecs.lookup(encoding).name.startswith("utf"):
        return ""
    examples = [repr(label) for label in dict.fromkeys(labels) if not label.isascii()]
    return f"read as {encoding}" + (f", which gives {name_some(examples, 3)}" if examples else "")


def decode_lines(file: BinaryFile, encoding: str) -> Iterator[str]:
    """Yields every line, with a line feed for any line ending. Bad bytes become `UNDECODABLE`."""
    try:
        with io.TextIOWrapper(cast(IO[bytes], file), encoding, "replace") as text:
            for line in text:
                # Joined files have a byte order mark in the middle. Old tools end with Control-Z.
                yield line.replace("\ufeff", "").replace("\x1a", "")
    except (LookupError, UnicodeError) as error:
        raise InputError(
            f"data.encoding is {encoding}, which cannot be used ({error}). Name one such as "
            "utf-8, utf-16-le, cp1252 or shift_jis."
        ) from error


def read_lines(file: BinaryFile, encoding: str) -> Iterator[tuple[int, str]]:
    """Yields the lines that are not blank, stripped and with their numbers."""
    for number, line in enumerate(decode_lines(file, encoding), start=1):
        if not line.isascii():
            line = normalise(line).replace("\u200b", "")
        if line := line.strip():
            yield number, line
