"""The files behind a data set's rows: where each is, and whether it opens."""

import collections
import contextlib
import functools
import itertools
import os
import posixpath
import re
import urllib.parse
from collections.abc import Iterable, Sequence

from etils import epath

from feature_extraction.common.errors import InputError, name_some
from feature_extraction.common.folders import is_remote
from feature_extraction.common.progress import progress_bar
from feature_extraction.decoding import check_images, paths_in
from feature_extraction.image_folders import has_image_suffix, walk_images
from hidc_tce_jax.data.download.archives import is_url, stays_inside
from hidc_tce_jax.data.download.photos import file_name
from hidc_tce_jax.data.names import caseless, fold, normalise

LINK_WITHOUT_FILE = (
    "is a link without a file of its own; name a folder with data.images that has one, or add "
    "data.download to fetch it there"
)
_FILES_WORTH_A_BAR = 2000


def find_paths(folder: epath.Path, paths: Iterable[str], is_named: bool) -> dict[str, str]:
    """Returns each of a table's paths as the disk has it, from `folder` if below it.

    If the user named the folder, a link stands for its download there. Failing that, a link or
    another machine's path stands for the file that has its end, unless a different one does too.
    """
    finder = _PathFinder(folder, looks_below=is_named)
    on_disk = {path: finder.find(path) for path in dict.fromkeys(paths)}
    if not is_named or is_remote(folder):
        return on_disk
    claims = collections.defaultdict(set, {name: {name} for name in on_disk.values()})
    by_end = {}
    for path, name in on_disk.items():
        if is_url(path) and finder.exists(file_name(path)):
            on_disk[path] = file_name(path)
        elif path and not finder.exists(name) and (end := _find_foreign(finder, path)):
            by_end[path] = end
            # Shopify adds a version to a photo's link. Any other query may choose the photo.
            claims[end].add(urllib.parse.unquote(re.sub(r"^https?:|\?v=\d+$", "", path)))
    return on_disk | {path: end for path, end in by_end.items() if len(claims[end]) == 1}


def _find_foreign(finder: "_PathFinder", path: str) -> str:
    plain = _without_link(path)
    query = path.partition("?")[2].replace("/", "%2F")  # wget keeps it in the file's name.
    return (query and finder.find_by_end(f"{plain}?{query}")) or finder.find_by_end(plain)


def _without_link(path: str) -> str:
    """Returns the path in a link. Label Studio puts that of a local file in the query."""
    path = re.sub(r"^.*/\?(.*&)?d=", "/", path.replace("\\", "/"))
    return re.sub(r"^(\w+:)?//[^/]*([^?#]*).*", r"\2", path)


class _PathFinder:
    """Finds a table's paths in a folder, and lists each folder that it looks into only once.

    An id such as 1000 stands for the one image whose name it is without the ending. If the finder
    `looks_below`, a bare id or name that the folder lacks may be in any folder inside it.
    """

    def __init__(self, folder: epath.Path, looks_below: bool) -> None:
        self._folder, self._looks_below = folder, looks_below
        self._root = os.fspath(folder).rstrip("/") + "/"
        self._names = functools.cache(self._list_names)
        self._ids = functools.cache(self._list_ids)

    def exists(self, path: str) -> bool:
        return os.path.isfile(os.path.join(self._root, path))

    def find(self, path: str) -> str:
        """Returns the path in one spelling: as the disk has it, from the folder if below it."""
        if not path or is_remote(path):
            return path
        path = posixpath.normpath(path.replace("\\", "/"))
        path = self._as_on_disk(path.removeprefix(self._root))
        parent, name = posixpath.split(path)
        is_listed = name in self._names(parent).get(_plain(name), ())
        if is_listed and (has_image_suffix(name) or self.exists(path)):
            return path
        images = self.candidates(parent, name)
        if not images and not parent and fold(name) != caseless(name):
            return self.find(fold(name))  # pandas writes the id 1000 as 1000.0 beside a gap.
        return posixpath.join(parent, images[0]) if len(images) == 1 else path

    def find_by_end(self, path: str) -> str:
        """Returns the file that the longest end of another machine's path names, or empty text."""
        top, *parts = path.split("/")
        is_absolute = not top or top.endswith(":")
        if not is_absolute and os.path.exists(self._folder / top):
            return ""
        for end in ("/".join(parts[cut:]) for cut in range(len(parts))):
            for name in (self.find(end), self.find(urllib.parse.unquote(end))):
                # A relative path's folders may be labels, so its name must not lead to another.
                is_as_deep = is_absolute or name.count("/") == end.count("/")
                if is_as_deep and stays_inside(name) and self.exists(name):
                    return name
        return ""

    def candidates(self, parent: str, name: str) -> Sequence[str]:
        """Returns the images that an id or a bare name could mean."""
        images = () if has_image_suffix(name) else self._ids(parent).get(_plain(name), ())
        if self._looks_below and not parent and not images:
            return self._images_below.get(_plain(name), ())
        return images

    def _as_on_disk(self, path: str) -> str:
        # Windows and macOS ignore case, and macOS spells accents its own way. Linux does neither.
        spelt = "/" if path.startswith("/") else ""
        for name in filter(None, path.split("/")):
            alike = self._names(spelt).get(_plain(name), ())
            spelt = posixpath.join(spelt, alike[0] if len(alike) == 1 else name)
        return spelt

    def _list_names(self, parent: str) -> dict[str, list[str]]:
        """Returns a folder's entries, by their plain spelling."""
        names = collections.defaultdict(list)
        if not is_remote(self._root):
            with contextlib.suppress(OSError, ValueError):
                for name in os.listdir(os.path.join(self._root, parent)):
                    names[_plain(name)].append(name)
        return names

    def _list_ids(self, parent: str) -> dict[str, list[str]]:
        """Returns a folder's images, by their plain name without the ending."""
        images = collections.defaultdict(list)
        for name in sorted(itertools.chain.from_iterable(self._names(parent).values())):
            if has_image_suffix(name):
                images[_plain(name.rpartition(".")[0])].append(name)
        return images

    @functools.cached_property
    def _images_below(self) -> dict[str, list[str]]:
        """Lists every image at any depth, by its plain name with and without the ending."""
        images = collections.defaultdict(list)
        if not is_remote(self._root):
            with contextlib.suppress(InputError, OSError):
                for path in walk_images(self._folder).images:
                    name = _plain(posixpath.basename(path))
                    images[name].append(path)
                    images[name.rpartition(".")[0]].append(path)
        return images


def _plain(name: str) -> str:
    return normalise(name).casefold()


def explain_missing(folder: epath.Path, files: Iterable[str], looks_below: bool) -> dict[str, str]:
    """Returns the files that are not there, each with the images that its id could mean."""
    finder, reasons = _PathFinder(folder, looks_below), {}
    for name in itertools.filterfalse(finder.exists, files):
        images = finder.candidates(*posixpath.split(name))
        reasons[name] = f"could be any of {name_some(images)}" if len(images) > 1 else ""
    return reasons


def find_corrupt(folder: epath.Path, files: Sequence[str]) -> dict[str, str]:
    """Returns the files that cannot be decoded, with the reasons."""
    with progress_bar(len(files), 0, "image", hidden=len(files) < _FILES_WORTH_A_BAR) as bar:
        bar.set_description_str("Checking", refresh=False)
        reasons = check_images(paths_in(folder, files), bar.update)
    return {name: reason for name, reason in zip(files, reasons, strict=True) if reason}
