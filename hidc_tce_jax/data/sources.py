"""From `data.root` to audited labels with a split, whatever kind of source it names."""

import collections
import contextlib
import dataclasses
import logging
from collections.abc import Sequence
from typing import NamedTuple

from etils import epath

from feature_extraction.common.cache_folder import cache_folder
from feature_extraction.common.errors import InputError, name_some, shown
from feature_extraction.common.folders import is_remote
from feature_extraction.common.lists import split_names
from hidc_tce_jax.data import limits
from hidc_tce_jax.data.assigning import SplitBy
from hidc_tce_jax.data.audit import image_files
from hidc_tce_jax.data.audit.findings import Findings, describe
from hidc_tce_jax.data.audit.rows import audit
from hidc_tce_jax.data.copies import find_copies, note_copies, split_with_copies
from hidc_tce_jax.data.demo import draw_demo
from hidc_tce_jax.data.extraction import Extraction
from hidc_tce_jax.data.held_words import hold_out_words
from hidc_tce_jax.data.holdout import hold_out
from hidc_tce_jax.data.image_features import Stored, find_unusable, stored_digests
from hidc_tce_jax.data.labels import SPLITS, Labels, NamedPair, Vocabulary, encode_cells
from hidc_tce_jax.data.listing import NO_COLUMN, Listing, Row, Table
from hidc_tce_jax.data.readers.choosing import noting_unused, read_listing
from hidc_tce_jax.data.splitting import NoSplitError
from hidc_tce_jax.settings import DataSettings

FeaturesFrom = Sequence[Stored] | Extraction

_LOG = logging.getLogger(__name__)


class Audited(NamedTuple):
    images: epath.Path  # The folder that the labels' paths start from.
    labels: Labels
    findings: Findings
    groups: dict[str, str]  # Of the images that have one.
    split_by: SplitBy = "benchmark"
    table: Table | None = None  # If the source is one table.
    rows: Sequence[Row] = ()
    held_rows: Sequence[Row] = ()  # Those of `data.holdout_words`, which are in no split.
    has_copies: bool = False  # Whether identical files were kept together.


def read_labels(
    settings: DataSettings,
    source: FeaturesFrom,
    *,
    most: int | None = 10,
    listing: Listing | None = None,
    needs_pairs: bool = False,
) -> Audited:
    """Raises an error that names up to `most` faults of each kind, unless bad rows are skipped.

    Stored features are checked in place of the images. Before an extraction, the images that
    the cache already has features of are not decoded. A `listing` takes the place of `data.root`.
    A method that `needs_pairs` makes faults of blank cells and of several values.
    """
    needs_pairs = needs_pairs or bool(settings.holdout_words)
    _check_settings(settings, needs_pairs)
    if settings.demo and not listing:
        audited = _demo(settings)
    else:
        listing = listing or read_listing(settings)
        audited = _audited(listing, settings, source, most, needs_pairs)
    labels = audited.labels
    if settings.holdout:
        labels = hold_out(labels, settings.holdout, settings.holdout_seed, audited.groups)
    vocabulary, seen = labels.vocabulary, labels.splits["train"].pairs
    if not vocabulary.is_pairs and all(len(column.values) < 2 for column in vocabulary.columns):
        raise InputError("Training needs a column with at least two values.")
    if vocabulary.is_pairs and min(map(len, (vocabulary.attributes, vocabulary.objects, seen))) < 2:
        raise InputError("Training needs at least two attributes, two objects and two seen pairs.")
    return audited._replace(labels=labels)


def _check_settings(settings: DataSettings, needs_pairs: bool) -> None:
    count = len(split_names(settings.columns))
    if count and (settings.attribute_column or settings.object_column):
        raise InputError(
            "data.columns takes the place of data.attribute_column and data.object_column. "
            "Give one or the other."
        )
    if count > limits.COLUMNS:
        raise InputError(f"data.columns names {count} columns; the limit is {limits.COLUMNS}.")
    if settings.holdout_words and (settings.demo or count not in (0, 2)):
        raise InputError("data.holdout_words needs data of pairs, other than the demo.")
    if needs_pairs and count not in (0, 2):
        raise InputError(
            f"This method takes two columns, an attribute and an object, and data.columns names "
            f"{count}. The config recommended takes any number."
        )
    if settings.merge_rare and not settings.min_count:
        raise InputError("data.merge_rare needs data.min_count, which says what is rare.")


def _demo(settings: DataSettings) -> Audited:
    if settings.root:
        raise InputError("The demo draws its own pictures. For data.root use another preset.")
    # The number changes whenever the pictures do.
    folder = cache_folder() / "demo-1"
    return Audited(folder, draw_demo(folder), Findings(), {})


def _audited(
    listing: Listing,
    settings: DataSettings,
    source: FeaturesFrom,
    most: int | None,
    needs_pairs: bool,
) -> Audited:
    findings = Findings()
    extraction, features = (source, ()) if isinstance(source, Extraction) else (None, source)

    def check_files(files: list[str]) -> dict[str, dict[str, str]]:
        if features:
            reasons = [_bad_features(stored, files) for stored in features]
            return {"bad_features": dict(collections.ChainMap(*reasons))}
        return _bad_images(listing, files, extraction, bool(settings.images))

    if settings.split_column == NO_COLUMN:
        rows = [row._replace(split="") for row in listing.rows]
        listing = dataclasses.replace(listing, rows=rows, pairs=None)
    if listing.pairs:
        listing = noting_unused(listing, settings, "sample", "min_count", "keep_split")
    rows, are_pairs = audit(listing, settings, check_files, findings, needs_pairs)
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
    if not rows:
        raise InputError(f"{listing.source} has no row left. Lower data.min_count.")
    held: list[Row] = []
    if settings.holdout_words:
        listing, rows, held = hold_out_words(listing, rows, settings.holdout_words)
        _LOG.info("%d rows have the held-out words, and are in no split.", len(held))
    groups = {row.image: row.group for row in rows if row.group}
    if listing.pairs is not None:
        labels = _as_pairs(listing, rows)
        return Audited(listing.images, labels, findings, groups, "benchmark", None, rows, held)
    files = [row.image for row in rows]
    recorded = stored_digests(features[0], files) if features else {}
    copies = find_copies(listing.images, files, recorded)
    joined = copies if settings.group_copies else []
    try:
        grouped, split_by = split_with_copies(rows, joined, listing.images, settings, are_pairs)
    except NoSplitError:
        if needs_pairs or not settings.columns:
            raise
        are_pairs = False  # As when one column's values are kinds of the other's.
        grouped, split_by = split_with_copies(rows, joined, listing.images, settings, are_pairs)
    note_copies(copies, {row.image: row.split for row in grouped}, findings)
    # The rows keep the user's own groups, for the tables that are written from them.
    rows = [row._replace(group=groups.get(row.image, "")) for row in grouped] if joined else grouped
    groups = {row.image: row.group for row in grouped if row.group}
    labels = _as_pairs(listing, rows) if are_pairs else _as_columns(listing, rows)
    return Audited(
        listing.images, labels, findings, groups, split_by, listing.table, rows, held, bool(joined)
    )


def _bad_features(features: Stored, files: list[str]) -> dict[str, str]:
    reasons = find_unusable(features, files)
    if len(reasons) == len(files) > 0:
        raise InputError(
            f"{features.path} has usable features for none of the {len(files)} images: "
            f"{files[0]} {reasons[files[0]]}. Extract them from this data set's images."
        )
    return reasons


def _bad_images(
    listing: Listing, files: list[str], extraction: Extraction | None, is_folder_named: bool
) -> dict[str, dict[str, str]]:
    folder = listing.images
    if is_remote(folder):
        _LOG.info("The images are in a bucket, so they are not checked.")
        return {}
    missing = image_files.explain_missing(folder, files, is_folder_named)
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
    new = [name for name in files if name not in missing]
    with contextlib.suppress(InputError):  # Extraction will say so, after the audit has spoken.
        new = extraction.lacks(folder, new) if extraction else new
    corrupt = image_files.find_corrupt(folder, new)
    return {"missing_images": missing, "corrupt_images": corrupt}


def _as_columns(listing: Listing, rows: list[Row]) -> Labels:
    vocabulary, ids = encode_cells(listing.columns, [row.labels for row in rows])
    labels = Labels.from_ids(vocabulary, [r.image for r in rows], ids, [r.split for r in rows])
    if "train" not in labels.splits:
        raise InputError(f"{listing.source} has no usable image for train.")
    return labels


def _as_pairs(listing: Listing, rows: list[Row]) -> Labels:
    images: dict[str, list[tuple[str, NamedPair]]] = {split: [] for split in SPLITS}
    for row in rows:
        images[row.split].append((row.image, (row.labels[0], row.labels[1])))
    pairs = listing.pairs or {
        s: {pair for _, pair in labelled} for s, labelled in images.items() if labelled
    }
    if empty := [split for split in dict.fromkeys(["train", *pairs]) if not images[split]]:
        raise InputError(f"{listing.source} has no usable image for {' or '.join(empty)}.")
    labels = Labels.from_names(pairs, images)
    words = labels.vocabulary
    return Labels(
        Vocabulary.of_pairs(words.attributes, words.objects, listing.columns), labels.splits
    )
