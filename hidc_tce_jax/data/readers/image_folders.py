"""Reads labels from the names of folders: `wet_dog/1.jpg`, or `train/wet dog/1.jpg`."""

import collections
import re
from collections.abc import Iterable

from etils import epath

from feature_extraction.common.errors import InputError, name_some, shown
from feature_extraction.common.folders import is_remote
from feature_extraction.walking import walk_images
from hidc_tce_jax.data.labels import NamedPair
from hidc_tce_jax.data.listing import Listing, Row, split_named
from hidc_tce_jax.data.names import fold, tidy

_WRAPPERS = ("images", "release_dataset", "ut-zap50k-images")
_UT_ZAPPOS_CATEGORIES = {"Boots", "Sandals", "Shoes", "Slippers"}
_TABLE_ENDINGS = (".csv", ".tsv", ".xlsx", ".parquet", ".jsonl", ".json")


def read_image_folders(root: epath.Path) -> Listing:
    if is_remote(root):
        raise InputError(f"{root} is not a benchmark, and folders of images must be local.")
    walk = walk_images(root)
    places = {name: _place(name) for name in walk.images}
    folders = {folder for _, folder in places.values()}
    pairs = _parse_folders(folders)
    if not pairs:
        raise InputError(_why_no_labels(root, folders, walk.others))
    # MIT-States keeps the photos that have no attribute in folders like "adj dog".
    plain = {folder for folder, (attribute, _) in pairs.items() if attribute == "adj"}
    passed_over = walk.describe_others()
    if left_out := [name for name, (_, folder) in places.items() if folder in plain]:
        passed_over.append(
            f"{len(left_out)} in folders named adj, without an attribute: {name_some(left_out, 3)}"
        )
    rows = [
        Row(name, pairs[folder], split)
        if folder in pairs
        else Row(name, ("", ""), fault="is not in a folder named attribute_object")
        for name, (split, folder) in places.items()
        if folder not in plain
    ]
    return Listing(root, root, rows, notices={"passed_over": passed_over})


def _place(name: str) -> tuple[str, str]:
    """The split and the label folder that an image is below, or empty text."""
    split = ""
    for folder in name.split("/")[:-1]:
        if split_named(folder):
            split = folder
        elif folder.lower() not in _WRAPPERS:
            return split, folder
    return split, ""


def _parse_folders(folders: Iterable[str]) -> dict[str, NamedPair]:
    """Where a name could be cut in several places, the other folders decide."""
    cuts = {folder: _cuts(tidy(folder)) for folder in folders}
    plain = [ways[0] for ways in cuts.values() if len(ways) == 1]
    attributes, objects = ({fold(pair[side]) for _, pair in plain} for side in (0, 1))
    signs = collections.Counter(sign for sign, _ in plain)
    usual = " " if signs[" "] > signs["_"] else "_"

    def merit(sign: str, pair: NamedPair) -> tuple[bool, bool, int]:
        known = (fold(pair[0]) in attributes) + (fold(pair[1]) in objects)
        return sign == "__", sign == usual, known

    pairs = {}
    for folder, ways in cuts.items():
        merits = [merit(*cut) for cut in ways]
        if merits and merits.count(max(merits)) == 1:
            pairs[folder] = ways[merits.index(max(merits))][1]
    return pairs


def _cuts(name: str) -> list[tuple[str, NamedPair]]:
    return [
        (gap[0].strip() or " ", (name[: gap.start()], name[gap.end() :]))
        for gap in re.finditer(r"[_ ]+", name)
        if gap.start() and gap.end() < len(name)
    ]


def _why_no_labels(root: epath.Path, folders: set[str], others: Iterable[str]) -> str:
    if folders >= _UT_ZAPPOS_CATEGORIES:
        return (
            f"{root} holds UT-Zappos's photos without their labels. Unpack the split's archive "
            "into it, so that it has compositional-split-natural/ (docs/data.md)."
        )
    tables = [name for name in others if name.lower().endswith(_TABLE_ENDINGS)]
    nearest = min(tables, key=lambda name: name.count("/"), default="")
    hint = f"name the table itself, such as {shown(nearest)}" if tables else "use a table"
    has = f"; it has {name_some(map(shown, sorted(folders - {''})))}" if folders - {""} else ""
    return f"{root} has no folder named attribute_object{has}. Rename the folders, or {hint}."
