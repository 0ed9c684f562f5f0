"""Reads the folder layout of MIT-States, UT-Zappos and C-GQA, with either split."""

import collections
import logging
from collections.abc import Iterator
from typing import Any

from etils import epath

from feature_extraction.errors import InputError, name_some
from feature_extraction.torch_file import read_torch_file
from hidc_tce_jax.data.labels import Labels, NamedPair
from hidc_tce_jax.data.text import normalise, read_lines

_LOG = logging.getLogger(__name__)
# For each split: its folder of pair lists, its metadata, and its parts.
_LAYOUTS = {
    "natural": (
        "compositional-split-natural",
        "metadata_compositional-split-natural.t7",
        ("train", "val", "test"),
    ),
    "old": ("compositional-split", "metadata.t7", ("train", "test")),
}


def read_benchmark(root: epath.Path, split: str) -> Labels:
    """`split` is "natural", "old", or "auto" for the first of these that the folder has."""
    split = _choose_split(root, split)
    folder, metadata_name, parts = _LAYOUTS[split]
    pairs = {part: read_pairs(root / folder / f"{part}_pairs.txt") for part in parts}
    if split == "old" and (both := pairs["train"] & pairs["test"]):
        raise InputError(
            f"{root / folder} lists {_name_pairs(both)} for both training and test. "
            "In the old split every test pair must be unseen."
        )
    metadata = root / metadata_name
    listed = set().union(*pairs.values())
    images: dict[str, list[tuple[str, NamedPair]]] = {part: [] for part in parts}
    dropped = 0
    for number, record in _read_records(metadata, needs_set=split == "natural"):
        pair = (record["attr"], record["obj"])
        by_pair = "train" if pair in pairs["train"] else "test"
        part = record["set"] if split == "natural" else by_pair
        if "NA" in (record["attr"], part) or pair not in listed:
            dropped += 1
        elif part not in parts:
            raise InputError(
                f"{metadata}, record {number}: set is {part!r}; it must be train, val, test or NA."
            )
        elif pair not in pairs[part] and pair not in pairs["train"]:
            raise InputError(
                f"{metadata}, record {number}: {record['image']} is in {part}, but "
                f"{' '.join(pair)} is not in {part}_pairs.txt. List the pair or move the image."
            )
        else:
            images[part].append((record["image"].replace("\\", "/"), pair))
    if dropped:
        _LOG.info("Left out %d records that are marked NA or whose pair is not listed.", dropped)
    if empty := [part for part in parts if not images[part]]:
        raise InputError(f"{metadata} has no image for {name_some(empty)} among the listed pairs.")
    _warn_of_gaps(pairs, images)
    return Labels.from_names(pairs, images)


def read_pairs(path: epath.Path) -> set[NamedPair]:
    if not path.exists():
        raise InputError(f"There is no pair list {path}.")
    pairs = set()
    with path.open("rb") as file:
        for number, line in read_lines(file):
            words = line.split()
            if len(words) != 2:
                raise InputError(
                    f"{path}, line {number}: expected an attribute and an object with a space "
                    f"between them, found {line[:60]!r}."
                )
            pairs.add((words[0], words[1]))
    if not pairs:
        raise InputError(f"{path} lists no pairs.")
    return pairs


def _choose_split(root: epath.Path, split: str) -> str:
    if not root.is_dir():
        problem = "is not a folder" if root.exists() else "does not exist"
        raise InputError(f"{root} {problem}. Set data.root to a benchmark folder (docs/data.md).")
    choices = list(_LAYOUTS) if split == "auto" else [split]
    for choice in choices:
        if (root / _LAYOUTS[choice][0]).is_dir():
            return choice
    folders = " or ".join(f"{_LAYOUTS[choice][0]}/" for choice in choices)
    raise InputError(f"{root} has no {folders}. Set data.root to the folder that holds it.")


def _read_records(path: epath.Path, needs_set: bool) -> Iterator[tuple[int, dict[str, str]]]:
    records: Any = read_torch_file(path)
    keys = ["image", "attr", "obj"] + ["set"] * needs_set
    if not isinstance(records, list | tuple):
        raise InputError(f"{path} must hold a list of records with {', '.join(keys)}.")
    for number, record in enumerate(records, start=1):
        for key in keys:
            if not isinstance(record, dict) or not isinstance(record.get(key), str):
                raise InputError(f"{path}, record {number}: {key} is missing or is not text.")
        names = {key: normalise(record[key]).strip() for key in keys}
        yield number, {**names, "image": record["image"]}


def _warn_of_gaps(
    pairs: dict[str, set[NamedPair]], images: dict[str, list[tuple[str, NamedPair]]]
) -> None:
    """Published splits have such faults, so they are named and not refused."""
    trained = {pair for _, pair in images["train"]}
    if imageless := pairs["train"] - trained:
        _LOG.warning("Training pairs without a training image: %s", _name_pairs(imageless))
    for position, kind in enumerate(("Attributes", "Objects")):
        named = {pair[position] for listed in pairs.values() for pair in listed}
        if absent := named - {pair[position] for pair in trained}:
            _LOG.warning("%s without a training image: %s", kind, name_some(sorted(absent)))
    splits = collections.Counter(name for part in images.values() for name in dict(part))
    if shared := [name for name, count in splits.items() if count > 1]:
        _LOG.warning("Images in more than one split: %s", name_some(shared))


def _name_pairs(pairs: set[NamedPair]) -> str:
    return name_some(" ".join(pair) for pair in sorted(pairs))
