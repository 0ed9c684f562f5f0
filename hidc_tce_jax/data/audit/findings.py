"""What an audit finds, gathered so that all of it is named at once."""

import dataclasses
from collections.abc import Iterable

from feature_extraction.common.errors import shown
from hidc_tce_jax.data.listing import Row

TITLES = {
    "bad_rows": "Rows that cannot be used",
    "missing_images": "Missing images",
    "corrupt_images": "Images that cannot be read",
    "bad_features": "Images without usable features",
    "conflicting_labels": "Images with conflicting labels",
    "images_in_two_splits": "Images in more than one split",
    "labels_absent_from_training": "Labels without a training image",
    "pairs_without_images": "Training pairs without a training image",
    "guessed_encoding": "Files whose encoding was guessed",
    "guessed_layout": "Folders that were read as pairs",
    "passed_over": "Passed over",
    "unused_settings": "Settings that this kind of data does not use",
    "unmet_conditions": "Values in data.where that no row has",
    "rare_labels": "Labels with fewer rows than data.min_count",
    "short_rows": "Rows with fewer cells than the others, so that their labels may have moved",
    "blank_like_labels": "Labels that may stand for a blank cell, taken as they are",
    "several_values": "Labels that look like several values, each taken as one label",
    "garbled_labels": "Labels that look wrongly decoded",
    "similar_labels": "Labels that look alike, kept apart",
    "products_without_photo": "Products without a photo, left out",
    "shared_photos": "Photos that products with different labels share, left out",
    "repeated_rows": "Repeated rows, counted once",
    "rows_without_group": "Rows without a group, each split by itself",
    "groups_in_two_splits": "Groups in more than one split",
    "copies_in_one_split": "Identical files, kept in one split",
    "copies_in_two_splits": "Identical files in more than one split",
}


@dataclasses.dataclass
class Findings:
    """Faults stop training unless their rows are skipped. Notices do not. Keys are `TITLES`'s."""

    faults: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    notices: dict[str, list[str]] = dataclasses.field(default_factory=dict)

    def add(self, kind: str, items: Iterable[str], *, is_fault: bool) -> None:
        if named := [shown(item, 400) for item in items]:
            (self.faults if is_fault else self.notices).setdefault(kind, []).extend(named)

    def note(self, kind: str, items: Iterable[str]) -> None:
        self.add(kind, items, is_fault=False)


def name_row(row: Row, text: str = "") -> str:
    start = f"row {row.number}: " if row.number else ""
    return start + " ".join(filter(None, [shown(row.image), text]))


def describe(findings: dict[str, list[str]], most: int | None) -> str:
    """Returns the text for all kinds of finding, with up to `most` items of each."""
    kinds = filter(findings.get, TITLES)
    return "\n".join(describe_items(TITLES[kind], findings[kind], most) for kind in kinds)


def describe_items(title: str, items: list[str], most: int | None) -> str:
    listed = items[:most]
    if len(listed) < len(items):
        listed.append(f"and {len(items) - len(listed)} more")
    return "\n  ".join([f"{title} ({len(items)}):", *listed])
