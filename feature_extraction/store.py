"""The feature store: a manifest, and shards that are never rewritten. See docs/reference.md."""

import dataclasses
import fnmatch
import hashlib
import itertools
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath
from jaxtyping import Float

from feature_extraction.common.digests import file_digests
from feature_extraction.common.errors import InputError, name_some, suggest
from feature_extraction.common.folders import FolderFormat, list_folder, read_arrays, write_arrays

STORE_FORMAT = FolderFormat("feature store", "store.json", version=2)
_STAMP_ARRAYS = ("file_sizes", "file_times", "file_digests")
_DIGITS = 16  # Of an image's SHA-256.


class Stamp(NamedTuple):
    """The state of an image file when its features were computed."""

    size: int
    time: int
    digest: str


def read_stamped(path: epath.Path) -> tuple[bytes, Stamp]:
    time = os.stat(path).st_mtime_ns
    content = path.read_bytes()
    return content, Stamp(len(content), time, _digest(content))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_DIGITS]


def image_digests(sources: Sequence[object]) -> list[str]:
    """Returns the digest of each path's or bytes' content, and empty text for anything else."""
    of_files = iter(file_digests([one for one in sources if isinstance(one, os.PathLike)]))

    def digest(source: object) -> str:
        if isinstance(source, os.PathLike):
            return next(of_files)[:_DIGITS]
        return _digest(source) if isinstance(source, bytes) else ""

    return list(map(digest, sources))


@dataclasses.dataclass(frozen=True)
class Features:
    """One row of `features` for each relative path in `files`.

    `recipe` gives the backbone, the weights and the preprocessing. Only a store records it; for
    an `.npz` or `.t7` file it is None. `arrays` names the arrays that stand side by side in a row.
    `digests` tell what each image's content was, and are a store's alone too.
    """

    features: Float[np.ndarray, "images size"]
    files: list[str]
    recipe: dict[str, Any] | None = None
    arrays: tuple[str, ...] = ("features",)
    digests: list[str] | None = None


def recipe_identity(recipe: Mapping[str, Any]) -> str:
    """Equal for recipes that give the same features. Weights count by content: a file may move."""
    parts = [recipe["backbone"], recipe["weights_sha256"], recipe["preprocessing"]]
    parts += [recipe[key] for key in ("network", "poolings", "tuned", "blocks") if key in recipe]
    return json.dumps(parts, sort_keys=True)


def read_digests(store: epath.Path) -> dict[str, str]:
    """Returns the newest digest of each file that has a row in a shard."""
    digests: dict[str, str] = {}
    for shard in _read_shards(shard_paths(store), ["file_digests"]):
        digests.update(zip(shard["files"].tolist(), shard["file_digests"].tolist(), strict=True))
    return digests


def copy_rows(store: epath.Path, arrays: Sequence[str], digests: Mapping[str, str]) -> set[str]:
    """Gives files the rows that the store has for their content, and returns those files."""
    names: dict[str, list[str]] = {}
    for name, digest in digests.items():
        names.setdefault(digest, []).append(name)
    copied: set[str] = set()
    for path in shard_paths(store):
        (shard,) = _read_shards([path], _STAMP_ARRAYS)
        held = enumerate(shard["file_digests"].tolist())
        if rows := {name: row for row, digest in held for name in names.pop(digest, ())}:
            (values,) = _read_shards([path], arrays)
            stamps = {n: Stamp(*(shard[k][row] for k in _STAMP_ARRAYS)) for n, row in rows.items()}
            taken = {name: values[name][list(rows.values())] for name in arrays}
            write_shard(store, next_shard_number(store), stamps, taken)
            copied.update(rows)
    return copied


def next_shard_number(store: epath.Path) -> int:
    paths = shard_paths(store)
    return int(paths[-1].stem) + 1 if paths else 0


def write_shard(
    store: epath.Path, number: int, stamps: Mapping[str, Stamp], arrays: Mapping[str, np.ndarray]
) -> None:
    columns = dict(zip(_STAMP_ARRAYS, zip(*stamps.values(), strict=True), strict=True))
    (store / "shards").mkdir(exist_ok=True)
    write_arrays(store / f"shards/{number:06d}.npz", {"files": list(stamps), **columns, **arrays})


def read_store(store: epath.Path, wanted: Sequence[str]) -> Features:
    manifest = STORE_FORMAT.read(store)
    hint = "Run the same feature_extraction command again to finish it."
    if manifest["files"] is None:
        raise InputError(f"The store {store} is not finished. {hint}")
    arrays = choose_arrays(manifest["arrays"], wanted, str(store))
    rows = {name: row for row, name in enumerate(manifest["files"])}
    features = np.empty((len(rows), sum(manifest["arrays"][name] for name in arrays)), np.float32)
    missing, digests = set(rows), [""] * len(rows)
    for shard in _read_shards(shard_paths(store), [*arrays, "file_digests"]):
        joined = np.concatenate([shard[name] for name in arrays], axis=1)
        stamped = shard["files"].tolist(), shard["file_digests"].tolist()
        for name, digest, values in zip(*stamped, joined, strict=True):
            if name in rows:
                features[rows[name]], digests[rows[name]] = values, digest
                missing.discard(name)
    if missing:
        raise InputError(f"{store} has lost the rows of {name_some(sorted(missing), 3)}. {hint}")
    return Features(features, manifest["files"], manifest["recipe"], arrays, digests)


def read_in_blocks(
    store: epath.Path, wanted: Sequence[str], files: Sequence[str], size: int
) -> Iterator[Float[np.ndarray, "_ size"]]:
    """The rows of `files`, in their order, for a store that need not fit in memory."""
    widths, paths = STORE_FORMAT.read(store)["arrays"], shard_paths(store)
    arrays, rows = choose_arrays(widths, wanted, str(store)), {n: r for r, n in enumerate(files)}
    places = np.full((len(files) + 1, 2), -1)  # Each one's shard and row. The last is for others.
    for number, shard in enumerate(_read_shards(paths, ())):
        for place, name in enumerate(shard["files"].tolist()):
            places[rows.get(name, -1)] = number, place
    if missing := [files[row] for row in np.flatnonzero(places[:-1, 0] < 0).tolist()]:
        raise InputError(f"{store} has no rows for {name_some(missing, 3)}. Extract them.")
    for start in range(0, len(files), size):
        numbers, own = places[:-1][start : start + size].T
        block = np.empty((len(own), sum(widths[name] for name in arrays)), np.float32)
        for number in np.unique(numbers):
            (shard,), taken = _read_shards([paths[number]], arrays), numbers == number
            block[taken] = np.hstack([shard[name][own[taken]] for name in arrays])
        if not (is_finite := np.isfinite(block).all(axis=1)).all():
            broken = itertools.compress(files[start:], np.ravel(~is_finite))
            raise InputError(
                f"{store} has NaN or infinite features for {name_some(broken)}. Extract them again."
            )
        yield block


def choose_arrays(held: Collection[str], wanted: Sequence[str], source: str) -> tuple[str, ...]:
    """`wanted` has names, shell patterns, or "all". A pattern's matches are sorted."""
    chosen: list[str] = []
    for pattern in wanted or [""]:
        matches = sorted(fnmatch.filter(held, "*" if pattern == "all" else pattern))
        if not matches:
            raise InputError(f"{source} has no array {pattern}. {suggest(pattern, held)}")
        chosen += matches
    return tuple(dict.fromkeys(chosen))


def shard_paths(store: epath.Path) -> list[epath.Path]:
    paths = (p for p in list_folder(store / "shards") if re.fullmatch(r"\d+\.npz", p.name))
    return sorted(paths, key=lambda path: int(path.stem))


def _read_shards(
    paths: Sequence[epath.Path], names: Sequence[str]
) -> Iterator[dict[str, np.ndarray]]:
    for path in paths:
        try:
            yield read_arrays(path, ["files", *names])
        except InputError as error:
            raise InputError(f"{error} Delete that shard and extract again.") from error
