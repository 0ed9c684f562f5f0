"""The SHA-256 of local files. Those of large requests are remembered while a file is untouched."""

import collections
import contextlib
import gzip
import hashlib
import json
import os
import time
import zlib
from collections.abc import Sequence

from etils import epath

from feature_extraction.common.cache_folder import cache_folder, mark_used
from feature_extraction.common.cores import map_files
from feature_extraction.common.folders import PathLike, write_whole
from feature_extraction.common.progress import progress_bar

Record = dict[str, list[str]]  # By a file's name in its folder: its state, and its digest.

_BYTES_WORTH_A_RECORD = 10**7
_FILES_WORTH_A_BAR = 50_000
# File times are coarse, so a file that changed just now could change again and keep them.
_SETTLING_SECONDS = 2


def file_state(status: os.stat_result) -> tuple[int, ...]:
    """Returns numbers that any write or renaming changes, even one that restores the time."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def file_digests(paths: Sequence[PathLike]) -> list[str]:
    """Returns each file's digest, or empty text if it cannot be read."""
    names, statuses, settled = (
        [os.fspath(path) for path in paths],
        {},
        time.time() - _SETTLING_SECONDS,
    )
    for path in names:
        with contextlib.suppress(OSError, ValueError):
            statuses[path] = os.stat(path)
    is_large = sum(status.st_size for status in statuses.values()) > _BYTES_WORTH_A_RECORD
    folders = set(map(os.path.dirname, statuses)) if is_large else ()
    records = {folder: _read_record(folder) for folder in folders}
    digests = {}
    for path, status in statuses.items():
        folder, name = os.path.split(path)
        state, digest = records.get(folder, {}).get(name, ("", ""))
        if state == str(file_state(status)):
            digests[path] = digest
    unknown = [path for path in statuses if path not in digests]
    learnt: dict[str, Record] = collections.defaultdict(dict)
    for path, digest in zip(unknown, _read_digests(unknown), strict=True):
        digests[path] = digest
        if is_large and digest and statuses[path].st_ctime < settled:
            folder, name = os.path.split(path)
            learnt[folder][name] = [str(file_state(statuses[path])), digest]
    for folder, record in learnt.items():
        with contextlib.suppress(OSError):
            _record_path(folder).parent.mkdir(parents=True, exist_ok=True)
            content = json.dumps(records[folder] | record).encode()
            write_whole(_record_path(folder), gzip.compress(content, 1))
    return [digests.get(path, "") for path in names]


def _record_path(folder: str) -> epath.Path:
    return cache_folder() / "digests" / f"{hashlib.sha256(os.fsencode(folder)).hexdigest():.32}.gz"


def _read_record(folder: str) -> Record:
    """A damaged record fails gzip's checksum, and counts as empty."""
    with contextlib.suppress(OSError, EOFError, ValueError, zlib.error):
        mark_used(path := _record_path(folder))
        return json.loads(gzip.decompress(path.read_bytes()))
    return {}


def _read_digests(paths: Sequence[str]) -> list[str]:
    def digest(path: str) -> str:
        with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
        return ""

    with progress_bar(len(paths), 0, "file", hidden=len(paths) < _FILES_WORTH_A_BAR) as bar:
        return map_files(digest, paths, bar.update)
