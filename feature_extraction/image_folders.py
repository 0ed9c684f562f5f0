"""Finds the images below a folder, and accounts for everything else that is there."""

import array
import collections
import contextlib
import hashlib
import logging
import os
import posixpath
from typing import NamedTuple

from etils import epath

from feature_extraction.common.digests import file_state
from feature_extraction.common.errors import InputError, name_some, shown

_LOG = logging.getLogger(__name__)
_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".heic", ".heif", ".hif"),
    *(".bmp", ".gif", ".tif", ".tiff"),
)
_MAX_KINDS_LOGGED = 10


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


class Walk(NamedTuple):
    """What is below a folder, as sorted relative paths."""

    images: list[str]
    others: dict[str, str]  # Each entry that was passed over has a kind, such as "hidden".

    def describe_others(self) -> list[str]:
        """Returns a line for each kind, the commonest first."""
        by_kind = collections.defaultdict(list)
        for name, kind in self.others.items():
            by_kind[kind].append(name)
        kinds = sorted(by_kind.items(), key=lambda item: -len(item[1]))
        return [shown(f"{len(names)} {kind}: {name_some(names, 3)}", 400) for kind, names in kinds]


def find_images(folder: epath.Path) -> list[str]:
    """Returns the relative paths of the images below the folder, and logs the other entries."""
    walk = walk_images(folder)
    if walk.others:
        kinds = name_some(walk.describe_others(), _MAX_KINDS_LOGGED, "; ")
        _LOG.warning("Passed over in %s: %s", folder, kinds)
    return walk.images


def walk_images(folder: epath.Path) -> Walk:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder of images.")
    images, others = [], {}
    for parent, children, names in os.walk(folder, onerror=_raise, followlinks=True):
        prefix = epath.Path(parent).relative_to(folder)
        ancestors = [epath.Path(os.path.realpath(folder / p)) for p in (prefix, *prefix.parents)]
        for child in list(children):
            target = os.path.realpath(os.path.join(parent, child))
            # Links are followed, except those that lead back up and would never end.
            is_loop = any(ancestor.is_relative_to(target) for ancestor in ancestors)
            if is_loop or _is_hidden(child):
                others[f"{prefix / child}/"] = "leading back up" if is_loop else "hidden"
                children.remove(child)
        for name in names:
            path, suffix = (prefix / name).as_posix(), posixpath.splitext(name)[1].lower()
            if _is_hidden(name):
                others[path] = "hidden"
            elif suffix in _SUFFIXES:
                images.append(path)
            else:
                others[path] = f"ending in {suffix}" if suffix else "without an ending"
    walk = Walk(sorted(images), dict(sorted(others.items())))
    if not images:
        contents = f" It has {name_some(walk.describe_others(), 3, '; ')}." if others else ""
        raise InputError(f"{folder} holds no images ({', '.join(_SUFFIXES)}).{contents}")
    return walk


def folder_state(*folders: epath.Path) -> str:
    """Returns a digest that changes whenever an entry below the folders does."""
    digest, waiting, visited = hashlib.sha256(), list(map(os.fspath, folders)), set()
    while waiting:
        names, numbers = [waiting.pop()], array.array("Q")
        with contextlib.suppress(OSError), os.scandir(names[0]) as entries:
            for entry in entries:
                names.append(entry.name)
                try:
                    status = entry.stat()
                except OSError:  # The entry is a link that leads nowhere.
                    continue
                if not entry.is_dir():
                    numbers.extend(number % 2**64 for number in file_state(status))
                elif entry.name[0] != "." and (status.st_dev, status.st_ino) not in visited:
                    visited.add((status.st_dev, status.st_ino))
                    waiting.append(entry.path)
        digest.update(os.fsencode("\0".join(names)) + numbers.tobytes())
    return digest.hexdigest()


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _raise(error: OSError) -> None:
    raise error
