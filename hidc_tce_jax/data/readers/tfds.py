"""Lists a prepared tensorflow-datasets data set: a benchmark, or any with an image and two labels.

Everything after this wants image files, so the encoded images are copied once into the cache.
"""

import collections
import contextlib
import hashlib
import json
import logging
import os
import re
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from etils import epath

from feature_extraction.common.cache_folder import cache_folder, in_turn, keep_copy, mark_used
from feature_extraction.common.digests import file_state
from feature_extraction.common.errors import InputError, name_some, suggest
from feature_extraction.common.folders import as_path, is_remote, list_folder, write_whole
from feature_extraction.common.lists import split_names
from feature_extraction.common.progress import progress_bar
from hidc_tce_jax.data.download.archives import stays_inside
from hidc_tce_jax.data.listing import NO_COLUMN, Listing, Row, split_named
from hidc_tce_jax.data.readers.tfds_records import Prepared, Shard, open_prepared
from hidc_tce_jax.settings import DataSettings

_LOG = logging.getLogger(__name__)
_PREFIX = "tfds:"
_VERSION = re.compile(r"\d+\.\d+\.\d+")
# Under this key of its metadata, a benchmark keeps what its examples cannot say.
BENCHMARK_KEY = "compositional_split"
_USUAL_NAMES = {
    "image": ("image", "img", "photo", "picture"),
    "attribute": ("attribute", "attr", "state", "adjective"),
    "object": ("object", "obj", "noun", "category", "class", "label"),
}
_WRITES_AT_ONCE = 16  # Each mostly waits for the disk.
_SUFFIXES = {b"\x89PNG": ".png", b"GIF8": ".gif", b"RIFF": ".webp"}


def default_data_dir() -> epath.Path:
    return as_path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets")


def is_tfds(root: str) -> bool:
    """Whether this is `tfds:NAME`, or the folder of a prepared data set, config or version."""
    if root.startswith(_PREFIX):
        return True
    folder = as_path(root)
    if is_remote(folder):
        return _is_prepared(folder)
    return bool(_newest_version(folder) or _configs(folder))


def read_tfds(settings: DataSettings) -> Listing:
    prepared = open_prepared(_find(settings.root, settings.split))
    benchmark = prepared.metadata.get(BENCHMARK_KEY)
    if settings.split != "auto" and settings.split != (benchmark or {}).get("name"):
        raise InputError(
            f"{prepared.folder} does not hold a benchmark's {settings.split} split. Set data.split "
            "to auto, or give the path that python -m hidc_tce_jax.prepare prints."
        )
    image = _choose(prepared, "image", settings.image_column, prepared.images)
    named = split_names(settings.columns)
    roles = [("attribute", settings.attribute_column), ("object", settings.object_column)]
    if named:
        roles = [("label", name) for name in named]
    columns = tuple(_choose(prepared, role, name, prepared.labels) for role, name in roles)
    if len(set(columns)) < len(columns):
        twice = "two label columns" if named else "both the attribute and the object"
        raise InputError(f"{prepared.folder}: {max(columns, key=columns.count)} cannot be {twice}.")
    group, split = (
        _choose(prepared, role, name, prepared.labels) if name not in ("", NO_COLUMN) else ""
        for role, name in [("group", settings.group_column), ("split", settings.split_column)]
    )
    if not benchmark:
        _LOG.info("Columns: image = %s, labels = %s", image, ", ".join(columns))
    images, examples = _export(prepared, image, keeps_names=bool(benchmark))
    is_split = len({shard.split for shard in prepared.shards}) > 1
    rows = []
    for number, (name, part, labels) in enumerate(examples, start=1):
        part = labels[split] if split else part if is_split else ""
        row = Row(name, tuple(labels[column] for column in columns), split_named(part) or part)
        place = int(labels["record"]) if benchmark else number
        rows.append(row._replace(group=labels[group] if group else "", number=place))
    if not benchmark:
        return Listing(prepared.folder, images, rows, columns=columns)
    # TFDS shuffles. In the metadata's order, a seed trains as it does from a folder.
    rows += [
        Row(row["image"], (row["attribute"], row["object"]), row["split"], number=row["number"])
        for row in benchmark["rows_without_image"]
    ]
    rows.sort(key=lambda row: row.number)
    pairs = {part: {(a, o) for a, o in listed} for part, listed in benchmark["pairs"].items()}
    return Listing(prepared.folder, images, rows, pairs)


def _is_prepared(folder: epath.Path) -> bool:
    # Hugging Face's data sets have a dataset_info.json too.
    return all((folder / name).exists() for name in ("dataset_info.json", "features.json"))


def _newest_version(folder: epath.Path) -> epath.Path | None:
    if not folder.is_dir():
        return None
    if _is_prepared(folder):
        return folder
    names = [n for n in os.listdir(folder) if _VERSION.fullmatch(n) and _is_prepared(folder / n)]
    return folder / max(names, key=lambda n: [*map(int, n.split("."))]) if names else None


def _configs(folder: epath.Path) -> list[str]:
    if not folder.is_dir() or not (folder / ".config").is_dir():
        return []
    return sorted(entry.name for entry in list_folder(folder) if _newest_version(entry))


def _find(root: str, split: str) -> epath.Path:
    """The folder of one version. TFDS's own search would ask its bucket for an unknown name."""
    version = ""
    if root.startswith(_PREFIX):
        name, _, version = root.removeprefix(_PREFIX).partition(":")
        folder = default_data_dir() / name
    else:
        folder = as_path(root)
    if is_remote(folder):
        raise InputError(f"A TFDS data set must be in a local folder. Copy or mount {folder}.")
    if configs := _configs(folder):
        folder /= _choose_config(folder, configs, split)
    if found := _newest_version(folder / version):
        return found
    raise InputError(
        f"There is no prepared TFDS data set in {folder / version}. Prepare it first, or set "
        "TFDS_DATA_DIR to the folder that holds it (docs/data.md)."
    )


def _choose_config(folder: epath.Path, configs: list[str], split: str) -> str:
    if split != "auto" and set(configs) <= {"natural", "old"}:
        if split not in configs:
            raise InputError(
                f"{folder} has no {split} split. Add it with python -m hidc_tce_jax.prepare "
                f"{folder.name} --split={split} --data_dir={folder.parent}"
            )
        return split
    try:
        default = json.loads((folder / ".config/metadata.json").read_bytes())["default_config_name"]
    except (OSError, ValueError, KeyError, TypeError):
        default = None
    if default in configs or len(configs) == 1:
        return default if default in configs else configs[0]
    raise InputError(f"{folder} has the configs {name_some(configs)}. Add one to data.root.")


def _choose(prepared: Prepared, role: str, given: str, features: Iterable[str]) -> str:
    known = list(features)
    if not known:
        kind = "an image" if role == "image" else "a class label or text"
        raise InputError(f"{prepared.folder} has no feature that is {kind}, one an example.")
    if given in known:
        return given
    folded = {name.casefold(): name for name in known}
    for name in [given] if given else _USUAL_NAMES[role]:
        if name.casefold() in folded:
            return folded[name.casefold()]
    if role == "image" and not given and len(known) == 1:
        return known[0]
    problem = f"does not name its {role} feature. Set data.{role}_column"
    if given:
        problem = f"has no {role} feature {given!r}"
    raise InputError(f"{prepared.folder} {problem}. {suggest(given, known)}")


def _export(
    prepared: Prepared, image: str, keeps_names: bool
) -> tuple[epath.Path, list[tuple[str, str, dict[str, str]]]]:
    """The folder of images, and each example's file, split and labels. Resumes where it stopped."""
    files = sorted(entry for entry in list_folder(prepared.folder) if entry.name[0] != ".")
    stamps = [(file.name, file_state(os.stat(file))) for file in files]
    key = hashlib.sha256(json.dumps([str(prepared.folder), image, stamps]).encode()).hexdigest()
    cache = cache_folder() / "tfds" / key[:16]
    images = cache / "images"
    images.mkdir(parents=True, exist_ok=True)
    mark_used(cache)
    with in_turn(cache):
        listed = {shard: _read_index(cache, shard) for shard in prepared.shards}
        if pending := [shard for shard in listed if len(listed[shard]) != shard.length]:
            _LOG.info("Copying the images of %s to %s", prepared.folder, images)
            total = sum(shard.length for shard in listed)
            with progress_bar(total, total - sum(s.length for s in pending), "image") as bar:
                for shard in pending:
                    listed[shard] = _export_shard(prepared, shard, image, images, keeps_names)
                    write_whole(_index(cache, shard), json.dumps(listed[shard]).encode())
                    bar.update(shard.length)
    return images, [
        (name, s.split, labels) for s, examples in listed.items() for name, labels, _ in examples
    ]


def _index(cache: epath.Path, shard: Shard) -> epath.Path:
    return cache / f"{shard.path.name}.json"


def _read_index(cache: epath.Path, shard: Shard) -> list[Any]:
    """Returns the examples of a shard whose files are whole in the cache, each with its size."""
    listed, images = [], os.fspath(cache / "images")
    with contextlib.suppress(OSError, ValueError):
        for name, labels, size in json.loads(_index(cache, shard).read_bytes()):
            if os.path.getsize(f"{images}/{name}") == size:
                listed.append((name, labels, size))
    return listed


def _export_shard(
    prepared: Prepared, shard: Shard, image: str, images: epath.Path, keeps_names: bool
) -> list[Any]:
    listed, started = [], set()
    writes: collections.deque[Future] = collections.deque()
    with ThreadPoolExecutor(_WRITES_AT_ONCE) as pool:
        for position, (content, labels) in enumerate(prepared.read(shard, image), shard.start):
            numbered = f"{shard.split}/{position:06}{_SUFFIXES.get(content[:4], '.jpg')}"
            name = labels["image/filename"] if keeps_names else numbered
            if not stays_inside(name):
                raise InputError(f"{shard.path} names {name!r}, which leaves its folder.")
            if name not in started:
                started.add(name)
                writes.append(pool.submit(keep_copy, images / name, content))
            if len(writes) > 2 * _WRITES_AT_ONCE:
                writes.popleft().result()
            listed.append((name, labels, len(content)))
        for write in writes:
            write.result()
    return listed
