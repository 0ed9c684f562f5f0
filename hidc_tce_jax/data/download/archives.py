"""Fetches and unpacks archives from addresses that may be dead, or may hold something else."""

import contextlib
import errno
import functools
import gzip
import lzma
import os
import pathlib
import posixpath
import re
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from etils import epath

from feature_extraction.common.errors import InputError, first_line
from feature_extraction.common.folders import whole_file
from feature_extraction.common.progress import progress_bar
from hidc_tce_jax.data.readers.text_files import compression_of, first_bytes

_CHUNK = 2**20
_SILENT_SECONDS = 60
_BUSY = (429, 500, 502, 503, 504)
# Photos hardly compress, and the split files about twenty-fold.
_MOST_GROWTH = 200
_DAMAGE = (
    EOFError,
    RuntimeError,  # A zip file has a password, or an unknown compression.
    UnicodeDecodeError,
    gzip.BadGzipFile,
    lzma.LZMAError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
)
# These mean a wrong offset, or names that cannot all be files. A full disk is no damage.
_DAMAGE_CODES = (errno.EINVAL, errno.EEXIST, errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG)


class BadArchiveError(InputError):
    """Says what is wrong, in words that follow the archive's name."""


class BrokenOffError(BadArchiveError):
    """The server began to answer, so another try may succeed."""


class UnreachableError(BadArchiveError):
    """The server did not answer, though it was tried several times."""


class _Member(NamedTuple):
    name: str
    size: int
    link: str | None
    open: Callable[[], Any] | None  # Only a plain file has one.


def stays_inside(name: str) -> bool:
    """Says whether a relative path stays below its folder, under Windows's rules too."""
    path = pathlib.PureWindowsPath(name)
    return not (path.anchor or ".." in path.parts or "\0" in name)


def is_url(source: str) -> bool:
    return bool(re.match(r"https?://", source, re.IGNORECASE))


def new_session() -> Any:
    """Returns a session that tries again if a request fails, or finds the server busy."""
    import requests
    import urllib3

    session = requests.Session()
    retry = urllib3.Retry(3, backoff_factor=0.2, status_forcelist=_BUSY, raise_on_status=False)
    for scheme in ("http://", "https://"):
        session.mount(scheme, requests.adapters.HTTPAdapter(max_retries=retry))
    return session


def download(url: str, path: epath.Path) -> None:
    """Saves the URL's content. The file appears only when it is whole."""
    with (
        new_session() as session,
        fetching(session, url) as (length, chunks),
        whole_file(path) as file,
        progress_bar(length // _CHUNK, 0, "MiB") as bar,
    ):
        for chunk in chunks:
            file.write(chunk)
            bar.update(file.tell() // _CHUNK - bar.n)


@contextlib.contextmanager
def fetching(session: Any, url: str) -> Iterator[tuple[int, Iterator[bytes]]]:
    """Gives the content's length, or 0 if the server does not say it, and its chunks."""
    import requests

    try:
        with session.get(url, stream=True, timeout=_SILENT_SECONDS) as response:
            if response.status_code != 200:
                raise BadArchiveError(f"answers {response.status_code} {response.reason}")
            length = response.headers.get("Content-Length", "")
            yield int(length) if length.isdecimal() else 0, response.iter_content(_CHUNK)
    except requests.exceptions.ChunkedEncodingError as error:
        raise BrokenOffError("broke off before the end of the file") from error
    except (requests.RequestException, ValueError) as error:  # The second is a malformed URL.
        if isinstance(error, InputError):
            raise
        cause: BaseException = error
        while cause.__context__:  # The outer ones speak of connection pools.
            cause = cause.__context__
        raise UnreachableError(f"cannot be reached: {first_line(cause)}") from error


def unpack(archive: epath.Path, folder: epath.Path, rename: Callable[[str], str | None]) -> None:
    """Writes each file under the name that `rename` gives it, and skips those that get none.

    Links are never made. An archive with any path or link that leaves its folder is refused.
    """
    room = _MOST_GROWTH * archive.stat().length + _CHUNK
    try:
        for member in _members(archive):
            name = member.name.replace("\\", "/")
            if not stays_inside(name):
                raise BadArchiveError(f"holds {name!r}, a path that leaves its folder")
            if member.link is not None and not stays_inside(os.path.normpath(member.link)):
                raise BadArchiveError(f"holds {name!r}, a link that leaves its folder")
            if (room := room - member.size) < 0:
                raise BadArchiveError(f"would unpack to over {_MOST_GROWTH} times its size")
            is_litter = "__MACOSX/" in name or name.rpartition("/")[2].startswith(".")
            if member.open and not is_litter and (target := rename(posixpath.normpath(name))):
                (folder / target).parent.mkdir(parents=True, exist_ok=True)
                with member.open() as source, open(folder / target, "wb") as file:
                    shutil.copyfileobj(source, file)
    except (*_DAMAGE, OSError) as error:
        if not isinstance(error, _DAMAGE) and error.errno not in _DAMAGE_CODES:
            raise
        raise BadArchiveError(f"is cut short or damaged: {first_line(error)}") from error


def _members(archive: epath.Path) -> Iterator[_Member]:
    """Returns the members. The content tells the format, since one tar file is called `.gz`."""
    start = first_bytes(archive)
    if start.startswith(b"PK"):
        return _zip_members(archive)
    # bzip2 is left out, since it reports damage as a bare OSError, like a full disk.
    if (compression := compression_of(archive)) in (gzip, lzma):
        return _tar_members(archive, compression.open)
    if start[257:262] == b"ustar":
        return _tar_members(archive, open)
    if start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        raise BadArchiveError("is a web page, not a zip or tar archive")
    raise BadArchiveError("is not a zip or tar archive")


def _zip_members(archive: epath.Path) -> Iterator[_Member]:
    with zipfile.ZipFile(os.fspath(archive)) as opened:
        for entry in opened.infolist():
            link, read = None, functools.partial(opened.open, entry)
            if stat.S_ISLNK(entry.external_attr >> 16):
                with read() as file:
                    target = os.fsdecode(file.read(4096))
                link = posixpath.join(posixpath.dirname(entry.filename), target)
            is_file = link is None and not entry.is_dir()
            yield _Member(entry.filename, entry.file_size, link, read if is_file else None)


def _tar_members(archive: epath.Path, decompress: Callable[..., Any]) -> Iterator[_Member]:
    with decompress(archive, "rb") as stream, tarfile.open(fileobj=stream, mode="r:") as opened:
        for entry in opened:
            # A symbolic link starts from its own folder, and a hard link from the archive's top.
            start = posixpath.dirname(entry.name) if entry.issym() else ""
            link = posixpath.join(start, entry.linkname) if entry.linkname else None
            read = functools.partial(opened.extractfile, entry) if entry.isfile() else None
            yield _Member(entry.name, entry.size, link, read)
        # tarfile takes a cut between two files for the end, and stops before gzip's checksum.
        if not stream.read(_CHUNK):
            raise EOFError("its end mark is missing")
        while stream.read(_CHUNK):
            pass
