"""Finds the rows that stores and feature files already have for a folder's images."""

import contextlib
import os
from collections.abc import Sequence

from etils import epath

from feature_extraction.store import Features, Stamp, read_stamped


def match_by_content(
    stamps: dict[str, Stamp], root: epath.Path, folder: epath.Path, names: Sequence[str]
) -> dict[str, str]:
    """For each image that a store has as it is now, its name there. That starts from `root`.

    An image that was moved or copied is found too, at the cost of reading it.
    """
    start = os.path.join(root, "")
    by_digest = {stamp.digest: stored for stored, stamp in stamps.items()}
    sizes = {stamp.size for stamp in stamps.values()}
    found = {}
    for name in names:
        path = folder / name
        stored = os.fspath(path).removeprefix(start)
        with contextlib.suppress(OSError):  # A file that cannot be read has no row.
            if stored in stamps and stamps[stored].matches(path):
                found[name] = stored
            elif os.stat(path).st_size in sizes:
                digest = read_stamped(path)[1].digest
                if digest in by_digest:
                    found[name] = by_digest[digest]
    return found


def match_by_name(loaded: Features, folder: epath.Path, names: Sequence[str]) -> dict[str, str]:
    """The same for a file without stamps, which was made from `folder` or from one above it."""
    known, parts = set(loaded.files), folder.parts
    starts = [os.path.join(*parts[cut:], "") for cut in range(len(parts), -1, -1)]
    start = max(starts, key=lambda start: sum(start + name in known for name in names))
    return {name: start + name for name in names if start + name in known}
