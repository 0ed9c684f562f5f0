"""Reads the published splits of MIT-States, UT-Zappos and C-GQA, beside their images."""

import logging
import os
import posixpath
from collections.abc import Callable, Iterator
from typing import Any

from etils import epath

from feature_extraction.common.errors import InputError, name_some
from feature_extraction.common.folders import is_remote
from feature_extraction.common.torch_file import read_torch_file
from hidc_tce_jax.data.labels import NamedPair
from hidc_tce_jax.data.listing import Listing, Row
from hidc_tce_jax.data.names import merge_spellings
from hidc_tce_jax.data.readers.pair_lists import read_pairs

Record = dict[str, str]

_LOG = logging.getLogger(__name__)
# For each split: its folder of pair lists, its metadata, and its parts.
LAYOUTS = {
    "natural": (
        "compositional-split-natural",
        "metadata_compositional-split-natural.t7",
        ("train", "val", "test"),
    ),
    "old": ("compositional-split", "metadata.t7", ("train", "test")),
}


def _as_listed(record: Record) -> str:
    return record["image"]


def _in_raw_mit_states(record: Record) -> str:
    folder, name = posixpath.split(record["image"])
    return posixpath.join(folder.replace("_", " "), name)


def _in_raw_ut_zappos(record: Record) -> str:
    return record.get("_image", record["image"])


# Where the images may be, and how a record names one there. The field's own layout is first.
_PLACES: list[tuple[str, Callable[[Record], str]]] = [
    ("images", _as_listed),
    *((folder, _in_raw_mit_states) for folder in ("images", "release_dataset/images")),
    *((folder, _in_raw_ut_zappos) for folder in ("ut-zap50k-images", "_images", "")),
]


def is_benchmark(root: epath.Path) -> bool:
    return any((root / name).exists() for layout in LAYOUTS.values() for name in layout[:2])


def read_benchmark(root: epath.Path, split: str, encoding: str = "") -> Listing:
    """`split` is "natural", "old", or "auto" for the first of these that the folder has."""
    split = _choose_split(root, split)
    folder, metadata_name, parts = LAYOUTS[split]
    metadata = root / metadata_name
    pairs = {part: read_pairs(root / folder / f"{part}_pairs.txt", encoding) for part in parts}
    records = dict(read_records(metadata, needs_set=split == "natural"))
    pairs = _merge_spellings(pairs, list(records.values()))
    if split == "old" and (both := pairs["train"] & pairs["test"]):
        raise InputError(
            f"{root / folder} lists {name_some(map(' '.join, sorted(both)))} for both training and "
            "test. In the old split every test pair must be unseen."
        )
    listed = set().union(*pairs.values())
    kept = {}
    for number, record in records.items():
        pair = (record["attr"], record["obj"])
        by_pair = "train" if pair in pairs["train"] else "test"
        part = record["set"] if split == "natural" else by_pair
        if "NA" in (record["attr"], part) or pair not in listed:
            continue
        if part not in parts:
            raise InputError(
                f"{metadata}, record {number}: set is {part!r}; it must be train, val, test or NA."
            )
        if pair not in pairs[part] and pair not in pairs["train"]:
            raise InputError(
                f"{metadata}, record {number}: {record['image']} is in {part}, but "
                f"{' '.join(pair)} is not in {part}_pairs.txt. List the pair or move the image."
            )
        kept[number] = {**record, "set": part}
    if dropped := len(records) - len(kept):
        _LOG.info("Left out %d records that are marked NA or whose pair is not listed.", dropped)
    filled = {record["set"] for record in kept.values()}
    if empty := [part for part in parts if part not in filled]:
        raise InputError(f"{metadata} has no image for {name_some(empty)} among the listed pairs.")
    images, name_of = _find_images(root, list(kept.values()))
    rows = [Row(name_of(r), (r["attr"], r["obj"]), r["set"], number=n) for n, r in kept.items()]
    return Listing(metadata, images, rows, pairs)


def read_records(path: epath.Path, needs_set: bool) -> Iterator[tuple[int, Record]]:
    """Numbered records with `image`, `attr`, `obj`, and `set` and `_image` where they are given."""
    records: Any = read_torch_file(path)
    keys = ["image", "attr", "obj", "set"] if needs_set else ["image", "attr", "obj"]
    if not isinstance(records, list | tuple):
        raise InputError(f"{path} must hold a list of records with {', '.join(keys)}.")
    for number, record in enumerate(records, start=1):
        for key in keys:
            if not isinstance(record, dict) or not isinstance(record.get(key), str):
                raise InputError(f"{path}, record {number}: {key} is missing or is not text.")
        paths = (key for key in ("image", "_image") if isinstance(record.get(key), str))
        texts = {key: record[key].strip() for key in keys}
        yield number, texts | {key: record[key].replace("\\", "/") for key in paths}


def _merge_spellings(
    pairs: dict[str, set[NamedPair]], records: list[Record]
) -> dict[str, set[NamedPair]]:
    """Gives the pair lists, and changes the records, so that each label has one spelling."""
    labelled = [record for record in records if record["attr"] != "NA"]
    every = [(record["attr"], record["obj"]) for record in labelled]
    every += [pair for listed in pairs.values() for pair in listed]
    attributes = merge_spellings((a for a, _ in every), "attributes")
    objects = merge_spellings((o for _, o in every), "objects")
    for record in labelled:
        record.update(attr=attributes[record["attr"]], obj=objects[record["obj"]])
    return {part: {(attributes[a], objects[o]) for a, o in named} for part, named in pairs.items()}


def _choose_split(root: epath.Path, split: str) -> str:
    choices = list(LAYOUTS) if split == "auto" else [split]
    for choice in choices:
        if (root / LAYOUTS[choice][0]).is_dir():
            return choice
    folders = " or ".join(f"{LAYOUTS[choice][0]}/" for choice in choices)
    raise InputError(f"{root} has no {folders}. Name the folder that holds it.")


def _find_images(
    root: epath.Path, records: list[Record]
) -> tuple[epath.Path, Callable[[Record], str]]:
    """The place that has most of a sample, if any has: features may stand in for the images."""
    sample = [] if is_remote(root) else records[:: len(records) // 50 + 1]
    places = [(root / folder, name_of) for folder, name_of in _PLACES]
    return max(
        places, key=lambda place: sum(os.path.isfile(place[0] / place[1](r)) for r in sample)
    )
