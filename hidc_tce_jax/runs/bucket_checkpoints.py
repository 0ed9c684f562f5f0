"""Copies checkpoints to and from a bucket.

A bucket cannot rename, so a checkpoint is copied file by file, and counts once its marker is there.
"""

import contextlib
import pathlib
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from etils import epath

from feature_extraction.common.buckets import BucketPath
from feature_extraction.common.folders import list_folder

MARKER = "commit_success.txt"  # Orbax writes it last, in a local folder too.


def whole_checkpoints(folder: epath.Path) -> list[int]:
    """Returns the numbers of the checkpoints that have their marker, in a bucket or locally."""
    if isinstance(folder, BucketPath):
        names = [path.parent.name for path in folder.files() if _is_marker(path, folder)]
    else:  # A copy of a bucket's run may hold a broken upload too.
        names = [path.name for path in list_folder(folder) if (path / MARKER).exists()]
    return [int(name) for name in names if name.isdecimal()]


def _is_marker(path: epath.Path, folder: epath.Path) -> bool:
    # Each item of a checkpoint has a file of the same name, one level down.
    return path.name == MARKER and path.parent.parent == folder


def upload(staged: pathlib.Path, folder: BucketPath) -> None:
    """Replaces the checkpoints. Wherever this stops, each marker stands for a whole one."""
    target, before = folder / staged.name, folder.files()

    def delete(paths: list[BucketPath]) -> None:
        _for_each(BucketPath.unlink, (path for path in paths if _is_marker(path, folder)))
        _for_each(BucketPath.unlink, (path for path in paths if not _is_marker(path, folder)))

    def send(name: str) -> None:
        (target / name).write_bytes((staged / name).read_bytes())

    names = {path.relative_to(staged).as_posix() for path in staged.rglob("*") if path.is_file()}
    delete([path for path in before if target in path.parents])  # Left by a killed upload.
    _for_each(send, sorted(names - {MARKER}))
    send(MARKER)
    others = (path for path in before if target not in path.parents)
    delete([path for path in others if path.relative_to(folder).parts[0].isdecimal()])


@contextlib.contextmanager
def local_copy(source: epath.Path) -> Iterator[epath.Path]:
    """Yields the checkpoint itself if it is local, and otherwise a temporary copy."""
    if not isinstance(source, BucketPath):
        yield source
        return
    with tempfile.TemporaryDirectory() as staging:

        def fetch(path: BucketPath) -> None:
            local = pathlib.Path(staging, path.relative_to(source))
            local.parent.mkdir(parents=True, exist_ok=True)
            local.write_bytes(path.read_bytes())

        # The marker is deleted first, so if it is still there at the end, no file was missed.
        _for_each(fetch, source.files())
        fetch(source / MARKER)
        yield epath.Path(staging)


def _for_each(request: Callable[[Any], None], items: Iterable[Any]) -> None:
    """Makes several requests at a time, because the files are small and most time is waiting."""
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(request, items))
