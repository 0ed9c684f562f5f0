"""Folders that survive a kill: whole-file writes, a versioned manifest, one writer at a time."""

import atexit
import contextlib
import dataclasses
import functools
import io
import json
import logging
import os
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, TYPE_CHECKING, Any

import filelock
import numpy as np
from etils import epath

from feature_extraction.common.buckets import BucketPath
from feature_extraction.common.errors import InputError, first_line

PathLike = str | os.PathLike[str]
if TYPE_CHECKING:
    BinaryFile = IO[bytes] | io.BufferedIOBase
else:  # The tests check annotations at run time, when an archive's member is no IO[bytes].
    BinaryFile = io.IOBase

_LOG = logging.getLogger(__name__)
_LOCK = ".lock"
_PARTIAL = ".partial"
NPZ_FAULTS = (ValueError, EOFError, zipfile.BadZipFile, zlib.error)


def is_remote(path: PathLike) -> bool:
    return "://" in str(path)


def as_path(path: PathLike) -> epath.Path:
    """Expands `~`, which a shell leaves alone after `--flag=`, and makes a local path absolute."""
    if not is_remote(path):
        return epath.Path(os.path.abspath(os.path.expanduser(path)))
    if not re.match(r"gs://[^/]", str(path)):
        raise InputError(f"{path} is neither a local path nor of the form gs://BUCKET/NAME.")
    return BucketPath(path)


def cache_folder() -> epath.Path:
    """Where it cannot be made, a temporary folder stands in for it."""
    folder = as_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "hidc_tce_jax"
    nearest = next(above for above in (folder, *folder.parents) if os.path.exists(above))
    if os.path.isdir(nearest) and (nearest == folder or os.access(nearest, os.W_OK)):
        return folder
    return _stand_in(folder)


@functools.cache
def _stand_in(folder: epath.Path) -> epath.Path:
    _LOG.warning("%s cannot be made, so nothing is kept. XDG_CACHE_HOME names its place.", folder)
    temporary = tempfile.mkdtemp(prefix="hidc_tce_jax-")
    atexit.register(shutil.rmtree, temporary, ignore_errors=True)
    return epath.Path(temporary)


@contextlib.contextmanager
def local_file(path: epath.Path) -> Iterator[str]:
    """For libraries that take only a local file's name."""
    if not is_remote(path):
        yield os.fspath(path)
        return
    with tempfile.NamedTemporaryFile() as copy:
        copy.write(path.read_bytes())
        copy.flush()
        yield copy.name


def list_folder(folder: epath.Path) -> list[epath.Path]:
    """The entries, or none without the folder. epath's glob would misread a path like `a[1]`."""
    return list(folder.iterdir()) if folder.exists() else []


def remove_folder(folder: epath.Path) -> None:
    """Deletes a folder with all that is in it, if there is one."""
    if isinstance(folder, BucketPath):
        for file in folder.files():
            file.unlink()
    elif folder.exists():
        shutil.rmtree(folder)


def write_whole(path: epath.Path, content: bytes) -> None:
    with whole_file(path) as file:
        file.write(content)


@contextlib.contextmanager
def whole_file(path: epath.Path) -> Iterator[IO[bytes]]:
    """Writes so that a reader, even after a kill, sees all of the old file or all of the new."""
    if is_remote(path):
        yield (buffer := io.BytesIO())
        path.write_bytes(buffer.getvalue())
        return
    partial = path.with_name(path.name + _PARTIAL)
    try:
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except BaseException as error:
        with contextlib.suppress(OSError):  # It would only keep a full disk full.
            os.unlink(partial)
        if isinstance(error, OSError):
            error.filename = os.fspath(path)
        raise


def write_arrays(path: epath.Path, arrays: Mapping[str, Any]) -> None:
    with whole_file(path) as file:
        np.savez(file, allow_pickle=False, **arrays)


def read_arrays(path: epath.Path, names: Iterable[str]) -> dict[str, np.ndarray]:
    """Reads the named arrays of an `.npz` file."""
    try:
        # Fetched whole: an archive takes many seeks, and zipfile reports a lost one as damage.
        file = io.BytesIO(path.read_bytes()) if is_remote(path) else path.open("rb")
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        raise InputError(f"There is no file {path}.") from None
    try:
        with file, np.lib.npyio.NpzFile(file) as archive:
            held = archive.files
            arrays = {name: archive[name] if name in held else None for name in names}
    except NPZ_FAULTS as error:
        if "allow_pickle" in str(error):
            raise InputError(
                f"{path} holds pickled Python objects, which could run code. "
                "Save text as np.array(names, dtype=str) and numbers as plain arrays."
            ) from error
        raise InputError(f"{path} is damaged or not an .npz file: {first_line(error)}.") from error
    if missing := [name for name, array in arrays.items() if array is None]:
        raise InputError(f"{path} lacks {', '.join(missing)}; it holds: {', '.join(held)}.")
    return {name: array for name, array in arrays.items() if array is not None}


@dataclasses.dataclass(frozen=True)
class FolderFormat:
    """A kind of folder, marked by a JSON manifest that carries its format version."""

    kind: str
    manifest: str
    version: int

    def is_at(self, folder: epath.Path) -> bool:
        return (folder / self.manifest).exists()

    def write(self, folder: epath.Path, fields: Mapping[str, Any]) -> None:
        manifest = {"format": self.kind, "format_version": self.version, **fields}
        write_whole(folder / self.manifest, (json.dumps(manifest, indent=1) + "\n").encode())

    def read(self, folder: epath.Path) -> dict[str, Any]:
        path = folder / self.manifest
        if not self.is_at(folder):
            reason = f"it has no {self.manifest}" if folder.exists() else "it does not exist"
            raise InputError(f"{folder} is not a {self.kind}: {reason}.")
        try:
            manifest = json.loads(path.read_bytes())
            is_newer = manifest["format_version"] > self.version
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged: {first_line(error)}.") from error
        if is_newer:
            raise InputError(
                f"{folder} has format version {manifest['format_version']}, and this release "
                f"reads up to {self.version}. Upgrade hidc_tce_jax."
            )
        return manifest

    def check_usable(self, folder: epath.Path) -> None:
        """Refuses a path that holds something other than a folder of this kind."""
        if isinstance(folder, BucketPath):
            folder.check_bucket()
        if not folder.exists() or self.is_at(folder):
            return
        ours = (_LOCK, self.manifest + _PARTIAL, ".DS_Store")
        if not folder.is_dir() or any(entry.name not in ours for entry in folder.iterdir()):
            raise InputError(
                f"{folder} holds other files and is not a {self.kind}. Name a new or empty folder."
            )

    @contextlib.contextmanager
    def claim(self, folder: epath.Path) -> Iterator[None]:
        """Makes this process the folder's only writer. The system frees the lock on any exit.

        A bucket has no such lock, so there a second writer is not refused.
        """
        self.check_usable(folder)
        folder.mkdir(parents=True, exist_ok=True)
        if is_remote(folder):
            yield
            return
        try:
            held = filelock.FileLock(os.fspath(folder / _LOCK)).acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(
                f"Another process is writing to {folder}. Wait for it, or name another folder."
            ) from None
        with held:
            yield
