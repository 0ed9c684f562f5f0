"""From `data.root` to audited labels with a split, whatever kind of source it names."""

import collections
import contextlib
import dataclasses
import logging
from collections.abc import Sequence
from typing import Literal, NamedTuple

import filelock
import numpy as np
from etils import epath

from feature_extraction.common.errors import InputError, name_some, shown
from feature_extraction.common.folders import as_path, cache_folder, is_remote
from feature_extraction.common.lists import split_names
from feature_extraction.store import read_stamps
from hidc_tce_jax.data.audit import image_files
from hidc_tce_jax.data.audit.findings import Findings, describe
from hidc_tce_jax.data.audit.rows import audit
from hidc_tce_jax.data.demo import draw_demo
from hidc_tce_jax.data.extraction import Pass, cached_store, planned_passes
from hidc_tce_jax.data.holdout import hold_out
from hidc_tce_jax.data.image_features import Stored, find_unusable
from hidc_tce_jax.data.labels import Labels, NamedPair
from hidc_tce_jax.data.listing import NO_COLUMN, SPLITS, Listing, Row
from hidc_tce_jax.data.names import fold
from hidc_tce_jax.data.readers.benchmark import is_benchmark, read_benchmark
from hidc_tce_jax.data.readers.header import PARTS, NoColumnError
from hidc_tce_jax.data.readers.image_folders import read_image_folders
from hidc_tce_jax.data.readers.metadata_folders import find_metadata, read_metadata
from hidc_tce_jax.data.readers.table import read_table
from hidc_tce_jax.data.readers.tfds import is_tfds, read_tfds
from hidc_tce_jax.data.splitting import make_split
from hidc_tce_jax.settings import DataSettings

_LOG = logging.getLogger(__name__)
_COLUMN_KEYS = tuple(f"{part}_column" for part in PARTS)

SplitBy = Literal["benchmark", "user", "us"]


class Audited(NamedTuple):
    images: epath.Path  # The folder that the labels' paths start from.
    labels: Labels
    findings: Findings
    groups: dict[str, str]  # Of the images that have one.
    split_by: SplitBy = "benchmark"


def read_labels(
    settings: DataSettings,
    features: Sequence[Stored],
    *,
    will_extract: bool = False,
    most: int | None = 10,
    listing: Listing | None = None,
) -> Audited:
    """Raises an error that names up to `most` faults of each kind, unless bad rows are skipped.

    With `features`, those are checked in place of the images. If it `will_extract`, the images that
    the cache already has features of are not opened. A `listing` takes the place of `data.root`.
    """
    planned = planned_passes(settings)[0] if will_extract else None
    if settings.demo and not listing:
        audited = _demo(settings)
    else:
        audited = _audited(listing or _read_listing(settings), settings, features, planned, most)
    labels = audited.labels
    if settings.holdout:
        labels = hold_out(labels, settings.holdout, settings.holdout_seed)
    vocabulary = labels.vocabulary
    if min(map(len, (vocabulary.attributes, vocabulary.objects, labels.splits["train"].pairs))) < 2:
        raise InputError("Training needs at least two attributes, two objects and two seen pairs.")
    return audited._replace(labels=labels)


def _demo(settings: DataSettings) -> Audited:
    if settings.root:
        raise InputError("The demo draws its own pictures. For data.root use another preset.")
    # The number changes whenever the pictures do.
    folder = cache_folder() / "demo-1"
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{folder}.lock"):
        return Audited(folder, draw_demo(folder), Findings(), {})


def _audited(
    listing: Listing,
    settings: DataSettings,
    features: Sequence[Stored],
    planned: Pass | None,
    most: int | None,
) -> Audited:
    findings = Findings()

    def check_files(files: list[str]) -> dict[str, dict[str, str]]:
        if features:
            reasons = [_bad_features(stored, files) for stored in features]
            return {"bad_features": dict(collections.ChainMap(*reasons))}
        return _bad_images(listing, files, planned, bool(settings.images))

    rows = audit(listing, check_files, set(map(fold, split_names(settings.blank_values))), findings)
    if findings.faults and not (settings.skip_bad_rows and rows):
        count = sum(map(len, findings.faults.values()))
        hint = "Mend them, or leave their rows out with data.skip_bad_rows=True"
        raise InputError(
            f"{listing.source} has {count} {'fault' if count == 1 else 'faults'}. "
            f"{hint if rows else 'No row is usable'}.\n"
            + describe(findings.faults | findings.notices, most)
        )
    if findings.faults:
        _LOG.warning("%s", describe(findings.faults, most))
        _LOG.warning("Left out %d of %d rows.", len(listing.rows) - len(rows), len(listing.rows))
    if findings.notices:
        _LOG.warning("%s", describe(findings.notices, most))
    split_by: SplitBy = "benchmark"
    if listing.pairs is None:
        rows.sort()  # So that the order of a table's rows changes nothing.
        split_by = "user" if rows[0].split else "us"
        rows = rows if rows[0].split else _with_new_split(rows, settings)
    groups = {row.image: row.group for row in rows if row.group}
    return Audited(listing.images, _as_labels(listing, rows), findings, groups, split_by)


def _read_listing(settings: DataSettings) -> Listing:
    if not settings.root:
        raise InputError("This preset needs data. Add --config.data.root=FOLDER.")
    if is_tfds(settings.root):
        listing = _noting_unused(read_tfds(settings), settings, "sheet", "encoding", "images")
    elif not (root := as_path(settings.root)).exists():
        raise InputError(f"{root} does not exist. Name a table, a folder of images or a benchmark.")
    elif not root.is_dir():
        listing = read_table(root, settings)
    elif is_benchmark(root):
        listing = read_benchmark(root, settings.split, settings.encoding)
        listing = _noting_unused(listing, settings, *_COLUMN_KEYS, "sheet", "images")
    else:
        listing = _read_folder(root, settings)
    if settings.split != "auto" and not any(row.split for row in listing.rows):
        raise InputError(
            f"{listing.source} lacks the published {settings.split} split. Unpack that beside the "
            "images (docs/data.md), or use the preset custom, which makes a split."
        )
    if settings.split_column == NO_COLUMN:
        rows = [row._replace(split="") for row in listing.rows]
        return dataclasses.replace(listing, rows=rows, pairs=None)
    return listing


def _read_folder(root: epath.Path, settings: DataSettings) -> Listing:
    lacking = None
    if tables := find_metadata(root):
        try:
            return _noting_unused(read_metadata(root, tables, settings), settings, "images")
        except NoColumnError as error:
            if any(getattr(settings, key) for key in _COLUMN_KEYS[:3]):
                raise
            lacking = error
    try:
        listing = read_image_folders(root)
    except InputError as error:
        raise lacking or error from None
    # Folders such as batch_1 and batch_2 are no labels.
    if (
        lacking
        and min(len({row[side] for row in listing.rows if row[side]}) for side in (1, 2)) < 2
    ):
        raise lacking
    return _noting_unused(listing, settings, *_COLUMN_KEYS, "sheet", "encoding", "images")


def _noting_unused(listing: Listing, settings: DataSettings, *keys: str) -> Listing:
    unused = [f"data.{key}" for key in keys if getattr(settings, key) not in ("", NO_COLUMN)]
    return dataclasses.replace(listing, notices=listing.notices | {"unused_settings": unused})


def _bad_features(features: Stored, files: list[str]) -> dict[str, str]:
    reasons = find_unusable(features, files)
    if len(reasons) == len(files) > 0:
        raise InputError(
            f"{features.path} has usable features for none of the {len(files)} images: "
            f"{files[0]} {reasons[files[0]]}. Extract them from this data set's images."
        )
    return reasons


def _bad_images(
    listing: Listing, files: list[str], planned: Pass | None, is_folder_named: bool
) -> dict[str, dict[str, str]]:
    folder = listing.images
    if is_remote(folder):
        _LOG.info("The images are in a bucket, so they are not checked.")
        return {}
    missing = image_files.explain_missing(folder, files)
    if len(missing) == len(files) > 0 and not any(missing.values()):
        held = sorted(shown(entry.name) for entry in folder.iterdir()) if folder.is_dir() else []
        state = f"holds {name_some(held, 3) or 'nothing'}" if folder.is_dir() else "does not exist"
        hint = "Name their folder with data.images"
        if listing.pairs or listing.source.is_dir():
            hint = "Put the images there"
        elif is_folder_named:
            hint = "Make the table's paths start from it"
        raise InputError(
            f"None of the {len(files)} images of {listing.source} is in {folder}, as in "
            f"{files[0]!r}. That folder {state}. {hint}, or set data.features."
        )
    extracted = {}
    with contextlib.suppress(InputError):  # Extraction will say so, after the audit has spoken.
        extracted = read_stamps(cached_store(folder, *planned)) if planned else {}
    present = [name for name in files if name not in missing]
    corrupt = image_files.find_corrupt(folder, present, extracted)
    return {"missing_images": missing, "corrupt_images": corrupt}


def _with_new_split(rows: list[Row], settings: DataSettings) -> list[Row]:
    def numbered(names: list[str] | list[tuple[str, str]]) -> np.ndarray:
        numbers: dict[object, int] = {}
        return np.array([numbers.setdefault(name, len(numbers)) for name in names])

    labels = np.stack(
        [numbered([r.attribute for r in rows]), numbered([r.object for r in rows])], 1
    )
    groups = numbered([(row.group, "" if row.group else row.image) for row in rows])
    sides = make_split(labels, groups, settings.unseen_share, settings.split_seed).tolist()
    _LOG.info("Made a split with seed %d.", settings.split_seed)
    return [Row(*row[:3], SPLITS[side], *row[4:]) for row, side in zip(rows, sides, strict=True)]


def _as_labels(listing: Listing, rows: list[Row]) -> Labels:
    images: dict[str, list[tuple[str, NamedPair]]] = {split: [] for split in SPLITS}
    for row in rows:
        images[row.split].append((row.image, (row.attribute, row.object)))
    pairs = listing.pairs or {
        s: {pair for _, pair in labelled} for s, labelled in images.items() if labelled
    }
    if empty := [split for split in dict.fromkeys(["train", *pairs]) if not images[split]]:
        raise InputError(f"{listing.source} has no usable image for {' or '.join(empty)}.")
    return Labels.from_names(pairs, images)
