"""The audit in full, without training: every finding, the counts, and the split as a table."""

import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any

from etils import epath

from feature_extraction.common.folders import as_path, is_remote
from hidc_tce_jax.data.audit.findings import Findings, describe
from hidc_tce_jax.data.audit.image_files import find_copies
from hidc_tce_jax.data.audit.overview import overview, shortcomings
from hidc_tce_jax.data.image_features import open_features
from hidc_tce_jax.data.labels import PAIR_COLUMNS, Column
from hidc_tce_jax.data.readers.header import title_key
from hidc_tce_jax.data.sources import Audited, read_labels
from hidc_tce_jax.reporting.tables import check_new_table, write_table
from hidc_tce_jax.settings import DataSettings

_LOG = logging.getLogger(__name__)


def inspect_dataset(settings: DataSettings, output: str = "") -> dict[str, Any]:
    target = as_path(output) if output else None
    if target:
        check_new_table(target)
    audited = read_labels(settings, open_features(settings), most=None)
    if target:
        has_titles = audited.table and (settings.columns or audited.labels.vocabulary.columns)
        rows = (
            _users_rows(audited, settings, target.parent)
            if has_titles
            else _rows(audited, target.parent)
        )
        write_table(target, rows)
    return summarise(audited)


def summarise(audited: Audited) -> dict[str, Any]:
    labels, findings = audited.labels, audited.findings
    if not is_remote(audited.images):
        split_of = {file: name for name, split in labels.splits.items() for file in split.files}
        copies, extra = find_copies(audited.images, split_of), Findings()
        named = (", ".join(f"{file} ({split_of[file]})" for file in group) for group in copies)
        extra.add("copies_in_two_splits", named, is_fault=False)
        findings.notices |= extra.notices
        if copies:
            _LOG.warning("%s", describe(extra.notices, 10))
    return overview(labels) | {
        "skipped": findings.faults,
        "notices": findings.notices,
        "warnings": shortcomings(labels),
    }


def other_columns(audited: Audited, taken: Sequence[str]) -> tuple[list[str], dict[str, list[str]]]:
    """The user's titles, apart from those that are `taken`, and each image's cells under them."""
    if not (table := audited.table):
        return [], {}
    keys = {"", *map(title_key, taken)}
    places = [n for n, title in enumerate(table.titles) if title_key(title) not in keys]
    images = {row.number: row.image for row in audited.rows}
    return [table.titles[n] for n in places], {
        images[number]: [cells[n] if n < len(cells) else "" for n in places]
        for number, cells in table.read()
        if number in images
    }


def _start(audited: Audited, folder: epath.Path) -> str:
    """Paths start from the new table's `folder`, so that it can take the old one's place."""
    if folder == audited.images or is_remote(folder) or is_remote(audited.images):
        return ""
    return os.path.relpath(os.path.realpath(audited.images), os.path.realpath(folder))


def _rows(audited: Audited, folder: epath.Path) -> Iterator[list[str]]:
    """Under the titles that need no flags, and then the user's other columns."""
    start, columns = _start(audited, folder), audited.labels.vocabulary.as_columns
    names = [c.name for c in audited.labels.vocabulary.columns] or list(PAIR_COLUMNS)
    titles = ["image", *names, "split", *["group"] * bool(audited.groups)]
    others, cells = other_columns(audited, [*titles, "group"])
    yield titles + others
    for name, split in audited.labels.splits.items():
        for file, ids in zip(split.files, split.labels.tolist(), strict=True):
            labels = map(";".join, map(Column.words, columns, ids))
            row = [os.path.join(start, file), *labels, name, audited.groups.get(file, "")]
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
    place = next(iter(named), len(table.titles)) if table.split is None else table.split
    titles = table.titles + ["split"] * (place == len(table.titles))
    yield titles
    for number, found in table.read():
        if number in images:
            cells = (found + [""] * len(titles))[: len(titles)]
            cells[place] = split_of[images[number]]
            if start:
                cells[table.image] = os.path.join(start, images[number])
            yield cells
