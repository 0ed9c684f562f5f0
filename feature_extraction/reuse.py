"""Finds the rows that stores and feature files already have for a folder's images."""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from etils import epath

from feature_extraction.common.errors import InputError
from feature_extraction.common.folders import cache_folder, list_folder, read_arrays
from feature_extraction.store import (
    STORE_FORMAT,
    Features,
    Stamp,
    read_stamped,
    recipe_identity,
    shard_paths,
)

T = TypeVar("T")

# Reading this many shards' stamps takes about as long as computing one image.
_SHARDS_WORTH_AN_IMAGE = 32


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


def cached_stores() -> list[epath.Path]:
    """Those of training and of searches."""
    folders = [cache_folder() / kind for kind in ("features", "searched")]
    stores = (store for folder in filter(os.path.isdir, folders) for store in list_folder(folder))
    return sorted(filter(os.path.isdir, stores))


class KnownImages:
    """Finds images by their content among the stores that have this recipe, wherever they lie."""

    def __init__(self, recipe: Mapping[str, Any], stores: Iterable[epath.Path]) -> None:
        self._shards: list[epath.Path] = []
        for store in dict.fromkeys(stores):
            with contextlib.suppress(InputError, OSError):  # A damaged store only costs time.
                if recipe_identity(STORE_FORMAT.read(store)["recipe"]) == recipe_identity(recipe):
                    self._shards += shard_paths(store)

    @functools.cached_property
    def _places(self) -> dict[int, dict[str, tuple[int, int]]]:
        """By an image's size and digest, its shard and row."""
        places: dict[int, dict[str, tuple[int, int]]] = {}
        for number, shard in enumerate(self._shards):
            with contextlib.suppress(InputError, OSError):
                sizes, digests = read_arrays(shard, ["file_sizes", "file_digests"]).values()
                for row, (size, digest) in enumerate(zip(sizes.tolist(), digests, strict=True)):
                    places.setdefault(size, {})[str(digest)] = number, row
        return places

    def find(
        self, paths: Mapping[T, epath.Path], arrays: Sequence[str]
    ) -> Iterator[tuple[dict[T, Stamp], dict[str, np.ndarray]]]:
        """For each shard that has any of the images: their stamps, and their rows of `arrays`."""
        if len(self._shards) > _SHARDS_WORTH_AN_IMAGE * len(paths):
            return
        found: dict[int, dict[T, tuple[Stamp, int]]] = {}
        for key, path in paths.items() if self._shards else ():
            with contextlib.suppress(OSError, ValueError):
                if alike := self._places.get(os.stat(path).st_size):
                    stamp = read_stamped(path)[1]
                    if place := alike.get(stamp.digest):
                        found.setdefault(place[0], {})[key] = stamp, place[1]
        for number, images in found.items():
            try:
                stored = read_arrays(self._shards[number], arrays)
            except (InputError, OSError):
                continue
            rows = {name: x[[row for _, row in images.values()]] for name, x in stored.items()}
            if all(np.isfinite(x).all() for x in rows.values()):
                yield {key: stamp for key, (stamp, _) in images.items()}, rows
