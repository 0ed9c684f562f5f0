"""Reads the published splits of MIT-States, UT-Zappos and C-GQA, beside their images."""

import logging
import os
import posixpath
from collections.abc import Callable, Iterator
from typing import NamedTuple

from etils import epath

from feature_extraction.common.errors import InputError, name_some
from feature_extraction.common.folders import is_remote
from feature_extraction.common.torch_file import read_torch_file
from hidc_tce_jax.data.labels import SPLITS, NamedPair
from hidc_tce_jax.data.listing import Listing, Row
from hidc_tce_jax.data.names import merge_spellings
from hidc_tce_jax.data.readers.pair_lists import read_pairs

_LOG = logging.getLogger(__name__)
_SAMPLED_IMAGES = 50


class SplitFiles(NamedTuple):
    folder: str  # It holds a pair list for each of `splits`.
    metadata: str
    splits: tuple[str, ...]


SPLIT_FILES = {
    "natural": SplitFiles(
        "compositional-split-natural", "metadata_compositional-split-natural.t7", SPLITS
    ),
    "old": SplitFiles("compositional-split", "metadata.t7", ("train", "test")),
}


class Record(NamedTuple):
    number: int
    image: str  # Its path in the field's layout.
    raw_image: str  # Its path in UT-Zappos's own download, if the metadata has one.
    pair: NamedPair
    split: str  # The old split's records have none.


def _in_raw_mit_states(record: Record) -> str:
    folder, name = posixpath.split(record.image)
    return posixpath.join(folder.replace("_", " "), name)


# The images may be in any of these folders, each with its own names. The field's layout is first.
_IMAGE_FOLDERS: list[tuple[str, Callable[[Record], str]]] = [
    ("images", lambda record: record.image),
    ("images", _in_raw_mit_states),
    ("release_dataset/images", _in_raw_mit_states),
    *((folder, lambda record: record.raw_image) for folder in ("ut-zap50k-images", "_images", "")),
]


def is_benchmark(root: epath.Path) -> bool:
    names = (name for files in SPLIT_FILES.values() for name in (files.folder, files.metadata))
    return any((root / name).exists() for name in names)


def read_benchmark(root: epath.Path, name: str, encoding: str = "") -> Listing:
    """Lists the split called "natural" or "old", or for "auto" the first that the folder has."""
    name = _choose_split(root, name)
    files = SPLIT_FILES[name]
    folder, metadata = root / files.folder, root / files.metadata
    pairs = {split: read_pairs(folder / f"{split}_pairs.txt", encoding) for split in files.splits}
    pairs, records = _with_one_spelling(pairs, list(read_records(metadata, name == "natural")))
    if name == "old":
        if both := pairs["train"] & pairs["test"]:
            raise InputError(
                f"{folder} lists {name_some(map(' '.join, sorted(both)))} for both training and "
                "test. In the old split every test pair must be unseen."
            )
        records = [
            record._replace(split="train" if record.pair in pairs["train"] else "test")
            for record in records
        ]
    listed = set().union(*pairs.values())
    kept = [r for r in records if "NA" not in (r.pair[0], r.split) and r.pair in listed]
    for number, image, _, pair, split in kept:
        if split not in pairs:
            raise InputError(
                f"{metadata}, record {number}: set is {split!r}; it must be train, val, test or NA."
            )
        if pair not in pairs[split] and pair not in pairs["train"]:
            raise InputError(
                f"{metadata}, record {number}: {image} is in {split}, but {' '.join(pair)} is not "
                f"in {split}_pairs.txt. List the pair or move the image."
            )
    if dropped := len(records) - len(kept):
        _LOG.info("Left out %d records that are marked NA or whose pair is not listed.", dropped)
    if empty := [split for split in pairs if not any(record.split == split for record in kept)]:
        raise InputError(f"{metadata} has no image for {name_some(empty)} among the listed pairs.")
    images, path_of = _find_images(root, kept)
    rows = [Row(path_of(record), record.pair, record.split, "", record.number) for record in kept]
    return Listing(metadata, images, rows, pairs)


def read_records(path: epath.Path, needs_set: bool) -> Iterator[Record]:
    entries = read_torch_file(path)
    keys = ["image", "attr", "obj", "set"] if needs_set else ["image", "attr", "obj"]
    if not isinstance(entries, list | tuple):
        raise InputError(f"{path} must hold a list of records with {', '.join(keys)}.")
    for number, entry in enumerate(entries, start=1):
        for key in keys:
            if not isinstance(entry, dict) or not isinstance(entry.get(key), str):
                raise InputError(f"{path}, record {number}: {key} is missing or is not text.")
        raw_key = "_image" if isinstance(entry.get("_image"), str) else "image"
        image, raw_image = (entry[key].replace("\\", "/") for key in ("image", raw_key))
        pair = entry["attr"].strip(), entry["obj"].strip()
        yield Record(number, image, raw_image, pair, entry["set"].strip() if needs_set else "")


def _with_one_spelling(
    pairs: dict[str, set[NamedPair]], records: list[Record]
) -> tuple[dict[str, set[NamedPair]], list[Record]]:
    """Returns the pair lists and the records, with each label in its commonest spelling."""
    every_pair = [record.pair for record in records if record.pair[0] != "NA"]
    every_pair += [pair for listed in pairs.values() for pair in listed]
    attributes = merge_spellings((attribute for attribute, _ in every_pair), "attributes")
    objects = merge_spellings((object_ for _, object_ in every_pair), "objects")
    respelt = {(a, o): (attributes[a], objects[o]) for a, o in every_pair}
    pairs = {split: {respelt[pair] for pair in listed} for split, listed in pairs.items()}
    return pairs, [r if r.pair[0] == "NA" else r._replace(pair=respelt[r.pair]) for r in records]


def _choose_split(root: epath.Path, name: str) -> str:
    choices = list(SPLIT_FILES) if name == "auto" else [name]
    for choice in choices:
        if (root / SPLIT_FILES[choice].folder).is_dir():
            return choice
    folders = " or ".join(f"{SPLIT_FILES[choice].folder}/" for choice in choices)
    raise InputError(f"{root} has no {folders}. Name the folder that holds it.")


def _find_images(
    root: epath.Path, records: list[Record]
) -> tuple[epath.Path, Callable[[Record], str]]:
    """Returns the folder that has most of a sample. None need have any, if features are given."""
    sample = [] if is_remote(root) else records[:: len(records) // _SAMPLED_IMAGES + 1]
    counts = [
        sum(os.path.isfile(root / folder / path_of(record)) for record in sample)
        for folder, path_of in _IMAGE_FOLDERS
    ]
    folder, path_of = _IMAGE_FOLDERS[counts.index(max(counts))]
    return root / folder, path_of
