"""Reads labels from the names of folders: `wet_dog/1.jpg`, `train/wet dog/1.jpg` or nested."""

import collections
import dataclasses
import re
from collections.abc import Iterable

from etils import epath

from feature_extraction.common.errors import InputError, name_some, shown
from feature_extraction.common.folders import is_remote
from feature_extraction.common.lists import split_names
from feature_extraction.image_folders import walk_images
from hidc_tce_jax.data.labels import NamedPair
from hidc_tce_jax.data.listing import Listing, Row, split_named
from hidc_tce_jax.data.names import fold, tidy
from hidc_tce_jax.data.readers.nested_folders import WRAPPERS, Levels, read_nested_folders
from hidc_tce_jax.settings import DataSettings

_UT_ZAPPOS_CATEGORIES = {"Boots", "Sandals", "Shoes", "Slippers"}
_TABLE_ENDINGS = (".csv", ".tsv", ".xlsx", ".parquet", ".jsonl", ".json")


def read_image_folders(
    root: epath.Path, settings: DataSettings, known: Iterable[str] = ()
) -> Listing:
    """Lists the images. A model that will be scored on them gives its `known` first labels."""
    if is_remote(root):
        raise InputError(f"{root} is not a benchmark, and folders of images must be local.")
    walk = walk_images(root)
    locations = {name: _split_and_folder(name) for name in walk.images}
    folders = {folder for _, folder in locations.values()}
    pairs, levels = _parse_folders(folders), Levels(walk.images)
    notices = {"passed_over": walk.describe_others()}
    tables = [name for name in walk.others if name.lower().endswith(_TABLE_ENDINGS)]
    if _is_nested(levels, folders - {""}, set(pairs), settings, known, bool(tables)):
        return dataclasses.replace(read_nested_folders(root, levels, settings), notices=notices)
    if not pairs:
        raise InputError(_why_no_labels(root, folders, tables))
    rows, unlabelled = [], []
    for name, (split, folder) in locations.items():
        if folder not in pairs:
            rows.append(Row(name, ("", ""), fault="is not in a folder named attribute_object"))
        elif pairs[folder][0] == "adj":  # MIT-States names its photos without an attribute so.
            unlabelled.append(name)
        else:
            rows.append(Row(name, pairs[folder], split))
    if unlabelled:
        reason = "in folders named adj, without an attribute"
        notices["passed_over"].append(f"{len(unlabelled)} {reason}: {name_some(unlabelled, 3)}")
    if levels.are_crossed and settings.folders == "auto":
        folder, (attribute, object_) = min(pairs.items())
        notices["guessed_layout"] = [
            f"{folder}/ is {attribute} + {object_}. If the folders inside it are labels, set "
            "data.folders=nested"
        ]
    return Listing(root, root, rows, notices=notices)


def _is_nested(
    levels: Levels,
    folders: set[str],
    pairs: set[str],
    settings: DataSettings,
    known: Iterable[str],
    has_table: bool,
) -> bool:
    """Says whether each level is a column. `art_painting/dog/` and `wet_dog/front/` look alike."""
    if settings.folders != "auto":
        return settings.folders == "nested"
    named, count = len(split_names(settings.columns)), len(levels.of_labels)
    if folders >= _UT_ZAPPOS_CATEGORIES or count < (named or 2):
        return False
    # Beside a table, the columns are more likely its titles.
    if named and not has_table and (not pairs or named == count != 2):
        return True
    is_known = not set(map(fold, known)).isdisjoint(map(fold, folders))
    return is_known or (levels.are_crossed and 2 * len(pairs) <= len(folders))


def _split_and_folder(image: str) -> tuple[str, str]:
    """Returns the split's folder and the labels' folder above an image. Either may be empty."""
    split = ""
    for folder in image.split("/")[:-1]:
        if split_named(folder):
            split = folder
        elif folder.lower() not in WRAPPERS:
            return split, folder
    return split, ""


def _parse_folders(folders: Iterable[str]) -> dict[str, NamedPair]:
    """Returns each folder's pair. Where a name has several gaps, the other folders decide."""
    cuts = {folder: _cuts(tidy(folder)) for folder in folders}
    clear_cuts = [choices[0] for choices in cuts.values() if len(choices) == 1]
    attributes = {fold(attribute) for _, (attribute, _) in clear_cuts}
    objects = {fold(object_) for _, (_, object_) in clear_cuts}
    gaps = collections.Counter(gap for gap, _ in clear_cuts)
    usual_gap = " " if gaps[" "] > gaps["_"] else "_"

    def merit(gap: str, pair: NamedPair) -> tuple[bool, bool, int]:
        known_labels = (fold(pair[0]) in attributes) + (fold(pair[1]) in objects)
        return gap == "__", gap == usual_gap, known_labels

    pairs = {}
    for folder, choices in cuts.items():
        merits = [merit(*cut) for cut in choices]
        if merits and merits.count(max(merits)) == 1:
            _, pairs[folder] = choices[merits.index(max(merits))]
    return pairs


def _cuts(name: str) -> list[tuple[str, NamedPair]]:
    """Returns each gap inside the name, with the pair that a cut there would give."""
    return [
        (gap[0].strip() or " ", (name[: gap.start()], name[gap.end() :]))
        for gap in re.finditer(r"[_ ]+", name)
        if gap.start() and gap.end() < len(name)
    ]


def _why_no_labels(root: epath.Path, folders: set[str], tables: list[str]) -> str:
    if folders >= _UT_ZAPPOS_CATEGORIES:
        return (
            f"{root} holds UT-Zappos's photos without their labels. Unpack the split's archive "
            "into it, so that it has compositional-split-natural/ (docs/data.md)."
        )
    nearest = min(tables, key=lambda name: name.count("/"), default="")
    hint = f"name the table itself, such as {shown(nearest)}" if tables else "use a table"
    has = f"; it has {name_some(map(shown, sorted(folders - {''})))}" if folders - {""} else ""
    return (
        f"{root} has no folder named attribute_object{has}. Rename the folders, read each level "
        f"as a column with data.folders=nested, or {hint}."
    )
