"""Finds a listing's faults, all in one pass, and gives the rows that have none."""

import collections
import functools
import heapq
from collections.abc import Callable, Iterable, Mapping, Sequence

from feature_extraction.common.errors import InputError, shown
from feature_extraction.common.folders import is_remote
from feature_extraction.common.lists import split_names
from hidc_tce_jax.data import limits
from hidc_tce_jax.data.audit.cells import CellReader, respelt, without_rare_labels
from hidc_tce_jax.data.audit.findings import Findings, name_row
from hidc_tce_jax.data.audit.image_files import find_paths
from hidc_tce_jax.data.audit.odd_labels import note_odd_labels
from hidc_tce_jax.data.labels import PAIR_COLUMNS, SEVERAL
from hidc_tce_jax.data.listing import Listing, Row, split_named
from hidc_tce_jax.data.names import caseless, draw, fold
from hidc_tce_jax.settings import DataSettings

# Given the files, it gives the bad ones with their reasons, by the kind of finding.
FileCheck = Callable[[list[str]], Mapping[str, Mapping[str, str]]]


def audit(
    listing: Listing,
    settings: DataSettings,
    check_files: FileCheck,
    findings: Findings,
    needs_pairs: bool = False,
) -> tuple[list[Row], bool]:
    """The rows, and whether they are pairs: two columns, with one value in every cell.

    A published split must stay as it is, so only its images can be at fault.
    """
    for kind, notices in listing.notices.items():
        findings.add(kind, notices, is_fault=False)
    is_users = listing.pairs is None
    names = listing.columns if settings.columns else PAIR_COLUMNS
    rows, are_pairs = listing.rows, True
    if is_users:
        rows, are_pairs = _usable_rows(listing, names, settings, needs_pairs, findings)
    if are_pairs:
        _check_pairs(listing, rows)
    else:
        _check_columns(listing, rows)
    trained = {row.labels for row in rows if row.split == "train"}
    agreeing = _agreeing_rows(rows, findings, is_users)
    bad: set[str] = set()
    for kind, reasons in check_files(list(dict.fromkeys(row.image for row in rows))).items():
        named = (name_row(row, reasons[row.image]) for row in rows if row.image in reasons)
        findings.add(kind, named, is_fault=True)
        bad.update(reasons)
    rows = [row for row in (agreeing if is_users else rows) if row.image not in bad]
    if any(row.split for row in rows):
        findings.add("groups_in_two_splits", _divided_groups(rows), is_fault=False)
        if are_pairs:
            rows = _with_trained_labels(
                rows, listing.pairs or {"train": trained}, is_users, findings
            )
    return rows, are_pairs


def _with_trained_labels(
    rows: list[Row],
    listed: Mapping[str, Iterable[Sequence[str]]],
    is_users: bool,
    findings: Findings,
) -> list[Row]:
    """A row without a split is trained on if its label needs that."""
    trained = {row.labels for row in rows if row.split in ("train", "")}
    imageless = map(" ".join, sorted(set(map(tuple, listed["train"])) - trained))
    findings.add("pairs_without_images", imageless, is_fault=False)
    known = [{pair[side] for pair in trained} for side in (0, 1)]
    for side, part in enumerate(PAIR_COLUMNS):
        images = collections.Counter(row.labels[side] for row in rows)
        every = images.keys() if is_users else {p[side] for pairs in listed.values() for p in pairs}
        named = (f"{part} {name} ({images[name]} held out)" for name in sorted(every - known[side]))
        findings.add("labels_absent_from_training", named, is_fault=is_users)
    return [
        r for r in rows if not is_users or (r.labels[0] in known[0] and r.labels[1] in known[1])
    ]


def _usable_rows(
    listing: Listing,
    names: Sequence[str],
    settings: DataSettings,
    needs_pairs: bool,
    findings: Findings,
) -> tuple[list[Row], bool]:
    """With one spelling for each path, label, split and group."""
    rows, blanks = listing.rows, set(map(fold, split_names(settings.blank_values)))
    if 0 < settings.sample < len(rows):
        order = functools.partial(draw, settings.split_seed, "sample")
        rows = heapq.nsmallest(settings.sample, rows, key=lambda row: order(row.image))
        rows.sort(key=lambda row: row.number)
    folded = {
        text: caseless(text) for text in {text for row in rows for text in (row.split, row.group)}
    }
    folded |= {text: "" for text, plain in folded.items() if fold(plain) in blanks}
    splits = {text: split_named(text) for text in {row.split for row in rows}}
    # Users leave rows out by skipping those without a split, so that must not add them.
    skips = settings.skip_bad_rows and not (settings.columns or settings.keep_split)
    needs_split = skips and any(map(folded.get, splits))
    readers = [
        CellReader(name, settings, title)
        for name, title in zip(names, listing.columns, strict=True)
    ]
    texts = [{row.labels[place] for row in rows} for place in range(len(names))]
    sizes = {len(r.values(text)) for r, own in zip(readers, texts, strict=True) for text in own}
    # Without data.columns a blank cell is a fault, unless there are cells with several values.
    is_one = sizes <= {1} if settings.columns else sizes <= {0, 1}
    are_pairs = len(names) == 2 and (needs_pairs or is_one)
    bad_cells = [
        {text: why for text in own if (why := reader.fault(text, are_pairs))}
        for reader, own in zip(readers, texts, strict=True)
    ]
    has_bad_cells = any(bad_cells)
    paths = find_paths(listing.images, (row.image for row in rows), bool(settings.images))

    def fault(row: Row) -> str:
        if row.fault or not row.image:
            return row.fault or "has no image"
        if is_remote(paths[row.image]):
            return "is a link; download it, and name its folder with data.images"
        if has_bad_cells and (why := next(filter(None, map(dict.get, bad_cells, row.labels)), "")):
            return why
        if (folded[row.split] or needs_split) and not splits[row.split]:
            return f"has the split {shown(row.split, 40)!r}, not train, val or test"
        return ""

    faults = list(map(fault, rows))
    named = (name_row(row, reason) for row, reason in zip(rows, faults, strict=True) if reason)
    findings.add("bad_rows", named, is_fault=True)
    rows = [row for row, reason in zip(rows, faults, strict=True) if not reason]
    spellings = [
        reader.spell((row.labels[place] for row in rows), findings)
        for place, reader in enumerate(readers)
    ]
    groups = collections.Counter(row.group for row in rows if folded[row.group])
    note_odd_labels("group", groups, bool(blanks), findings)
    if groups:
        alone = (name_row(row) for row in rows if not folded[row.group] and not splits[row.split])
        findings.add("rows_without_group", alone, is_fault=False)
    rows = [
        Row(paths[image], labels, splits[split], folded[group], number)
        for image, labels, split, group, number, _ in respelt(rows, spellings)
    ]
    return without_rare_labels(rows, names, settings, are_pairs, findings), are_pairs


def _check_pairs(listing: Listing, rows: list[Row]) -> None:
    pairs = {row.labels for row in rows}.union(*(listing.pairs or {}).values())
    attributes, objects = (len({pair[side] for pair in pairs}) for side in (0, 1))
    if max(attributes, objects) > limits.LABELS or attributes * objects > limits.PAIRS:
        raise InputError(
            f"{listing.source} has {attributes:,} attributes and {objects:,} objects. The limit is "
            f"{limits.LABELS:,} of each, and {limits.PAIRS:,} combinations. Check the columns."
        )


def _check_columns(listing: Listing, rows: list[Row]) -> None:
    sizes = {}
    for place, name in enumerate(listing.columns):
        cells = {row.labels[place] for row in rows} - {""}
        sizes[name] = len(cells.union(*(cell.split(SEVERAL) for cell in cells)))
        if rows and not cells:
            raise InputError(f"{listing.source} has no value in {name}. Leave that column out.")
    if sum(sizes.values()) > limits.LABELS:
        most = max(sizes, key=sizes.__getitem__)
        raise InputError(
            f"{listing.source} has {sum(sizes.values()):,} different values and sets of values, "
            f"{sizes[most]:,} of them in {most}. The limit is {limits.LABELS:,}. Leave that column "
            "out, or drop its rare values with data.min_count."
        )


def _agreeing_rows(rows: list[Row], findings: Findings, is_users: bool) -> list[Row]:
    """One row for each image, but none for an image whose rows disagree."""
    first: dict[str, Row] = {}
    repeated: dict[str, list[Row]] = {}
    for row in rows:
        if row.image in first:
            repeated.setdefault(row.image, [first[row.image]]).append(row)
        else:
            first[row.image] = row
    for image, repeats in repeated.items():
        labels = {row.labels for row in repeats}
        splits = {row.split for row in repeats} - {""}
        if len(labels) > 1:
            versions = _versions((" ".join(r.labels).replace(SEVERAL, ";"), r) for r in repeats)
            findings.add("conflicting_labels", [f"{image}: {versions}"], is_fault=is_users)
        if len(splits) > 1:
            versions = _versions((row.split, row) for row in repeats)
            findings.add("images_in_two_splits", [f"{image}: {versions}"], is_fault=is_users)
        if len(labels) > 1 or len(splits) > 1:
            del first[image]
        elif is_users:
            first[image] = max(repeats, key=lambda row: row.split)
            findings.add("repeated_rows", map(name_row, repeats[1:]), is_fault=False)
    return list(first.values())


def _versions(said: Iterable[tuple[str, Row]]) -> str:
    first: dict[str, Row] = {}
    for text, row in said:
        first.setdefault(text, row)
    return ", ".join(f"{text} (row {r.number})" if r.number else text for text, r in first.items())


def _divided_groups(rows: list[Row]) -> list[str]:
    found = {(row.group, row.split) for row in rows if row.group and row.split}
    places = collections.Counter(group for group, _ in found)
    return sorted(group for group, count in places.items() if count > 1)
