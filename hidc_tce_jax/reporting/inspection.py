"""The audit in full, without training: every finding, the counts, and the split as a table."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

from etils import epath

from feature_extraction.common.folders import as_path, is_remote
from hidc_tce_jax.data.audit.overview import overview, shortcomings
from hidc_tce_jax.data.copies import find_copies, note_copies
from hidc_tce_jax.data.image_features import open_features
from hidc_tce_jax.data.labels import PAIR_COLUMNS, Column
from hidc_tce_jax.data.listing import is_used
from hidc_tce_jax.data.names import title_key
from hidc_tce_jax.data.sources import Audited, read_labels
from hidc_tce_jax.reporting.tables import check_new_table, write_table
from hidc_tce_jax.settings import DataSettings


def inspect_dataset(settings: DataSettings, output: str = "") -> dict[str, Any]:
    target = as_path(output) if output else None
    if target:
        check_new_table(target)
    audited = read_labels(settings, open_features(settings), most=None)
    if target:
        has_titles = audited.table and (settings.columns or not audited.labels.vocabulary.is_pairs)
        rows = (
            _users_rows(audited, settings, target.parent)
            if has_titles
            else _rows(audited, target.parent)
        )
        write_table(target, rows, replaces=False)
    return summarise(audited)


def summarise(audited: Audited) -> dict[str, Any]:
    labels, findings = audited.labels, audited.findings
    if audited.split_by == "benchmark":  # Training does not look for a benchmark's copies.
        split_of = {file: name for name, split in labels.splits.items() for file in split.files}
        note_copies(find_copies(audited.images, list(split_of), {}), split_of, findings)
    return overview(labels) | {
        "skipped": findings.faults,
        "notices": findings.notices,
        "warnings": shortcomings(labels),
    }


def other_columns(audited: Audited, taken: Sequence[str]) -> tuple[list[str], dict[str, list[str]]]:
    """The user's titles, apart from those that are `taken`, and each image's cells under them."""
    if not (table := audited.table):
        return [], {}
    keys, images = set(map(title_key, taken)), {row.number: row.image for row in audited.rows}
    rows = {images[number]: cells for number, cells in table.read() if number in images}
    used = {n for cells in rows.values() for n, cell in enumerate(cells) if is_used(cell)}
    titles = {n: f"column {n + 1}" for n in used} | {
        n: x for n, x in enumerate(table.titles) if x.strip()
    }
    places = sorted(n for n, title in titles.items() if title_key(title) not in keys)
    return [titles[n] for n in places], {
        image: [cells[n] if n < len(cells) else "" for n in places] for image, cells in rows.items()
    }


def _start(audited: Audited, folder: epath.Path) -> str:
    """Paths start from the new table's `folder`, so that it can take the old one's place."""
    if folder == audited.images or is_remote(folder) or is_remote(audited.images):
        return ""
    return os.path.relpath(os.path.realpath(audited.images), os.path.realpath(folder))


def _rows(audited: Audited, folder: epath.Path) -> Iterator[list[str]]:
    """Under the titles that need no flags, and then the user's other columns."""
    start, columns = _start(audited, folder), audited.labels.vocabulary.columns
    names = list(
        PAIR_COLUMNS if audited.labels.vocabulary.is_pairs else audited.labels.vocabulary.titles
    )
    groups = {row.image: row.group for row in audited.rows if row.group}
    titles = ["image", *names, "split", *(["group"] if groups else [])]
    others, cells = other_columns(audited, [*titles, "group"])
    yield titles + others
    for name, split in audited.labels.splits.items():
        for file, ids in zip(split.files, split.labels.tolist(), strict=True):
            labels = map(";".join, map(Column.words, columns, ids))
            row = [os.path.join(start, file), *labels, name, groups.get(file, "")]
            yield row[: len(titles)] + cells.get(file, [])


def _users_rows(
    audited: Audited, settings: DataSettings, folder: epath.Path
) -> Iterator[list[str]]:
    """The kept rows as the user has them, with their split. The same flags read them again."""
    table, start = audited.table, "" if settings.images else _start(audited, folder)
    assert table
    split_of = {file: name for name, split in audited.labels.splits.items() for file in split.files}
    images = {row.number: row.image for row in audited.rows if row.image in split_of}
    named = [n for n, title in enumerate(table.titles) if title_key(title) == "split"]
    width = max(len(table.titles), table.used_width())  # A note may stand in an untitled column.
    place = next(iter(named), width) if table.split is None else table.split
    titles = (
        table.titles + [""] * (width - len(table.titles)) + (["split"] if place == width else [])
    )
    yield titles
    for number, found in table.read():
        if number in images:
            cells = (found + [""] * len(titles))[: len(titles)]
            cells[place] = split_of[images[number]]
            if start:
                cells[table.image] = os.path.join(start, images[number])
            yield cells
