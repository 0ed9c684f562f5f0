"""The files behind a data set's rows: where each is, and whether it opens."""

import collections
import contextlib
import functools
import os
import posixpath
import re
import urllib.parse
from collections.abc import Iterable, Sequence

from etils import epath

from feature_extraction.common.cores import map_files
from feature_extraction.common.errors import InputError, name_some
from feature_extraction.common.folders import is_remote
from feature_extraction.common.progress import progress_bar
from feature_extraction.images import check_image
from feature_extraction.walking import has_image_suffix, walk_images
from hidc_tce_jax.data.names import caseless, fold, normalise

_FILES_WORTH_A_BAR = 2000


def find_paths(folder: epath.Path, paths: Iterable[str], is_named: bool) -> dict[str, str]:
    """Returns each of a table's paths as the disk has it, from `folder` if below it.

    If the user named the folder, a link or another machine's path stands for the file there that
    has its end, unless a different path does too.
    """
    find = _Folder(folder, looks_below=is_named).find
    found = {path: find(path) for path in dict.fromkeys(paths)}
    if not is_named or is_remote(folder):
        return found
    lost, ends = set(find_missing(folder, found.values())), {}
    claims = collections.defaultdict(set, {name: {name} for name in found.values()})
    for path in (path for path, name in found.items() if path and name in lost):
        # Label Studio puts the path of a file that it does not store in the query.
        plain = re.sub(r"^.*[?&]d=", "/", path.replace("\\", "/"))
        plain = urllib.parse.urlsplit(plain).path if is_remote(plain) else plain
        parts = plain.split("/")
        is_foreign = not parts[0] or parts[0].endswith(":")
        tails = ["/".join(parts[cut:]) for cut in range(1, len(parts))]
        for tail in tails if is_foreign or not os.path.exists(folder / parts[0]) else ():
            names = [find(tail), find(urllib.parse.unquote(tail))]
            # A relative path's folders may be labels, so its bare name must not lead to another.
            names = [name for name in names if is_foreign or name.count("/") == tail.count("/")]
            if names := [name for name in names if not find_missing(folder, [name])]:
                ends[path] = names[0]
                claims[names[0]].add(plain)
                break
    return found | {path: name for path, name in ends.items() if len(claims[name]) == 1}


class _Folder:
    """Finds a table's paths in a folder. Each of its listings is read once.

    An id such as 1000 stands for the one image whose name it is without the ending. If it
    `looks_below`, a bare id or name that the folder lacks may be in any folder inside it.
    """

    def __init__(self, folder: epath.Path, looks_below: bool) -> None:
        self._folder, self._looks_below = folder, looks_below
        self._root = os.fspath(folder).rstrip("/") + "/"
        self._entries, self._by_id = functools.cache(self._list), functools.cache(self._list_ids)

    def find(self, path: str) -> str:
        """Returns the path in one spelling: as the disk has it, from the folder if below it."""
        if not path or is_remote(path):
            return path
        found = self._on_disk(posixpath.normpath(path.replace("\\", "/")).removeprefix(self._root))
        parent, name = posixpath.split(found)
        if name in self._entries(parent and parent + "/")[0] and (
            has_image_suffix(name) or os.path.isfile(os.path.join(self._root, found))
        ):
            return found
        images = self.candidates(parent, name)
        if not images and not parent and (whole := fold(name)) != caseless(name):
            return self.find(whole)  # pandas writes the id 1000 as 1000.0 if the column has a gap.
        return posixpath.join(parent, images[0]) if len(images) == 1 else found

    def candidates(self, parent: str, name: str) -> Sequence[str]:
        """Returns the images that an id or a bare name could mean."""
        images = () if has_image_suffix(name) else self._by_id(parent).get(_plain(name), ())
        if self._looks_below and not parent and not images:
            return self._below.get(_plain(name), ())
        return images

    def _on_disk(self, path: str) -> str:
        # Windows and macOS ignore case, and macOS spells accents its own way. Linux does neither.
        found = "/" if path.startswith("/") else ""
        for name in filter(None, path.split("/")):
            exact, alike = self._entries(found)
            others = () if name in exact else alike.get(_plain(name), ())
            found += (others[0] if len(others) == 1 else name) + "/"
        return found.removesuffix("/")

    def _list(self, parent: str) -> tuple[set[str], dict[str, list[str]]]:
        names, alike = [], collections.defaultdict(list)
        with contextlib.suppress(OSError, ValueError):
            names = [] if is_remote(self._root) else os.listdir(os.path.join(self._root, parent))
        for name in names:
            alike[_plain(name)].append(name)
        return set(names), alike

    def _list_ids(self, parent: str) -> dict[str, list[str]]:
        images = collections.defaultdict(list)
        for name in filter(has_image_suffix, sorted(self._entries(parent)[0])):
            images[_plain(name.rpartition(".")[0])].append(name)
        return images

    @functools.cached_property
    def _below(self) -> dict[str, list[str]]:
        """Every image at any depth, by its name with and without the ending."""
        images = collections.defaultdict(list)
        with contextlib.suppress(InputError, OSError):
            for path in () if is_remote(self._folder) else walk_images(self._folder).images:
                name = _plain(posixpath.basename(path))
                for key in (name, name.rpartition(".")[0]):
                    images[key].append(path)
        return images


def _plain(name: str) -> str:
    return normalise(name).casefold()


def explain_missing(folder: epath.Path, files: Iterable[str], looks_below: bool) -> dict[str, str]:
    """Returns the files that are not there, each with the images that its id could mean."""
    finder, reasons = _Folder(folder, looks_below), {}
    for name in find_missing(folder, files):
        images = finder.candidates(*posixpath.split(name))
        reasons[name] = f"could be any of {name_some(images)}" if len(images) > 1 else ""
    return reasons


def find_missing(folder: epath.Path, files: Iterable[str]) -> list[str]:
    root = os.fspath(folder)
    return [name for name in files if not os.path.isfile(os.path.join(root, name))]


def find_corrupt(folder: epath.Path, new: Sequence[str]) -> dict[str, str]:
    """Returns the files that cannot be decoded, with the reasons."""
    with progress_bar(len(new), 0, "image", hidden=len(new) < _FILES_WORTH_A_BAR) as bar:
        bar.set_description_str("Checking", refresh=False)
        reasons = map_files(lambda name: check_image(folder / name), new, bar.update)
    return {name: reason for name, reason in zip(new, reasons, strict=True) if reason}
