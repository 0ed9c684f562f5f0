"""Lists a prepared tensorflow-datasets data set: a benchmark, or any with an image and labels."""

import contextlib
import json
import logging
import os
import re
from collections.abc import Collection

from etils import epath

from feature_extraction.common.errors import InputError, name_some, suggest
from feature_extraction.common.folders import as_path, is_remote, list_folder
from feature_extraction.common.lists import split_names
from hidc_tce_jax.data.listing import NO_COLUMN, Listing, Row, split_named
from hidc_tce_jax.data.readers.tfds_images import copy_images
from hidc_tce_jax.data.readers.tfds_records import Prepared, open_prepared
from hidc_tce_jax.settings import DataSettings

# Under this key of its metadata, a benchmark keeps what its examples cannot say.
BENCHMARK_KEY = "compositional_split"
DEFAULT_CONFIG_FILE = ".config/metadata.json"

_LOG = logging.getLogger(__name__)
_PREFIX = "tfds:"
_VERSION = re.compile(r"\d+\.\d+\.\d+")
_USUAL_NAMES = {
    "image": ("image", "img", "photo", "picture"),
    "attribute": ("attribute", "attr", "state", "adjective"),
    "object": ("object", "obj", "noun", "category", "class", "label"),
}


def default_data_dir() -> epath.Path:
    return as_path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets")


def is_tfds(root: str) -> bool:
    """Says whether this is `tfds:NAME`, or the folder of a prepared data set, config or version."""
    if root.startswith(_PREFIX):
        return True
    folder = as_path(root)
    if is_remote(folder):
        return _is_prepared(folder)
    return bool(_newest_version(folder) or _configs(folder))


def read_tfds(settings: DataSettings) -> Listing:
    prepared = open_prepared(_find_version(settings.root, settings.split))
    benchmark = prepared.metadata.get(BENCHMARK_KEY, {})
    if settings.split not in ("auto", benchmark.get("name")):
        raise InputError(
            f"{prepared.folder} does not hold a benchmark's {settings.split} split. Set data.split "
            "to auto, or give the path that python -m hidc_tce_jax.prepare prints."
        )
    image = _choose_feature(prepared, "image", settings.image_column, prepared.images)
    columns = _label_features(prepared, settings)
    group_feature, split_feature = (
        "" if name in ("", NO_COLUMN) else _choose_feature(prepared, role, name, prepared.labels)
        for role, name in [("group", settings.group_column), ("split", settings.split_column)]
    )
    if not benchmark:
        _LOG.info("Columns: image = %s, labels = %s", image, ", ".join(columns))
    images, examples = copy_images(prepared, image, keeps_names=bool(benchmark))
    is_split = len({shard.split for shard in prepared.shards}) > 1
    rows = []
    for position, (name, _, stored_split, values) in enumerate(examples, start=1):
        labels = tuple(values[column] for column in columns)
        split = values.get(split_feature, stored_split if is_split else "")
        group = values.get(group_feature, "")
        number = int(values["record"]) if benchmark else position
        rows.append(Row(name, labels, split_named(split) or split, group, number))
    if not benchmark:
        return Listing(prepared.folder, images, rows, columns=columns)
    rows += [
        Row(row["image"], (row["attribute"], row["object"]), row["split"], number=row["number"])
        for row in benchmark["rows_without_image"]
    ]
    rows.sort(key=lambda row: row.number)  # In this order, a seed trains as it does from a folder.
    pairs = {split: {(a, o) for a, o in listed} for split, listed in benchmark["pairs"].items()}
    return Listing(prepared.folder, images, rows, pairs)


def _label_features(prepared: Prepared, settings: DataSettings) -> tuple[str, ...]:
    roles = [("label", name) for name in split_names(settings.columns)]
    roles = roles or [("attribute", settings.attribute_column), ("object", settings.object_column)]
    chosen = tuple(_choose_feature(prepared, role, name, prepared.labels) for role, name in roles)
    if len(set(chosen)) < len(chosen):
        twice = "two label columns" if settings.columns else "both the attribute and the object"
        raise InputError(f"{prepared.folder}: {max(chosen, key=chosen.count)} cannot be {twice}.")
    return chosen


def _choose_feature(prepared: Prepared, role: str, given: str, features: Collection[str]) -> str:
    """Returns the feature that the user named for a role, or else the one with a usual name."""
    if not features:
        kind = "an image" if role == "image" else "a class label or text"
        raise InputError(f"{prepared.folder} has no feature that is {kind}, one an example.")
    if given in features:
        return given
    folded = {name.casefold(): name for name in features}
    for name in [given] if given else _USUAL_NAMES[role]:
        if name.casefold() in folded:
            return folded[name.casefold()]
    if given:
        problem = f"has no {role} feature {given!r}"
    elif role == "image" and len(features) == 1:
        return next(iter(features))
    else:
        problem = f"does not name its {role} feature. Set data.{role}_column"
    raise InputError(f"{prepared.folder} {problem}. {suggest(given, features)}")


def _find_version(root: str, split: str) -> epath.Path:
    """Returns one version's folder. TFDS's own search would ask its bucket for an unknown name."""
    if root.startswith(_PREFIX):
        name, _, version = root.removeprefix(_PREFIX).partition(":")
        folder = default_data_dir() / name
    else:
        folder, version = as_path(root), ""
    if is_remote(folder):
        raise InputError(f"A TFDS data set must be in a local folder. Copy or mount {folder}.")
    if configs := _configs(folder):
        folder /= _choose_config(folder, configs, split)
    if newest := _newest_version(folder / version):
        return newest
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
    if len(configs) == 1:
        return configs[0]
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        default = json.loads((folder / DEFAULT_CONFIG_FILE).read_bytes())["default_config_name"]
        if default in configs:
            return default
    raise InputError(f"{folder} has the configs {name_some(configs)}. Add one to data.root.")


def _configs(folder: epath.Path) -> list[str]:
    if not folder.is_dir() or not (folder / ".config").is_dir():
        return []
    return sorted(entry.name for entry in list_folder(folder) if _newest_version(entry))


def _newest_version(folder: epath.Path) -> epath.Path | None:
    if not folder.is_dir():
        return None
    if _is_prepared(folder):
        return folder
    versions = filter(_is_prepared, (v for v in folder.iterdir() if _VERSION.fullmatch(v.name)))
    return max(versions, key=lambda version: list(map(int, version.name.split("."))), default=None)


def _is_prepared(folder: epath.Path) -> bool:
    # Hugging Face's data sets have a dataset_info.json too, but no features.json.
    return all((folder / name).exists() for name in ("dataset_info.json", "features.json"))
