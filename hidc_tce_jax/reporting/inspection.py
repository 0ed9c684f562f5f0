"""The audit in full, without training: every finding, the counts, and the split as a table."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

from etils import epath

from feature_extraction.common.folders import as_path, is_remote
from hidc_tce_jax.data.audit.overview import overview
from hidc_tce_jax.data.copies import find_copies, note_copies
from hidc_tce_jax.data.image_features import open_features
from hidc_tce_jax.data.labels import PAIR_COLUMNS, Column, Labels
from hidc_tce_jax.data.listing import Table, cells_at, is_used
from hidc_tce_jax.data.names import title_key
from hidc_tce_jax.data.readers.products import split_photos
from hidc_tce_jax.data.sources import Audited, read_labels
from hidc_tce_jax.reporting.tables import check_new_table, write_table
from hidc_tce_jax.settings import DataSettings


def inspect_dataset(settings: DataSettings, output: str = "") -> dict[str, Any]:
    """Returns what `dataset --json` prints, and saves the split to `output` if that is named."""
    target = as_path(output) if output else None
    if target:
        check_new_table(target)
    audited = read_labels(settings, open_features(settings), most=None)
    if target:
        prefix = _path_between(target.parent, audited.images)
        if audited.table and (settings.columns or not audited.labels.vocabulary.is_pairs):
            # The same flags read this table again, so --images still says where the paths start.
            rows = _users_rows(audited, audited.table, "" if settings.images else prefix)
        else:
            rows = _standard_rows(audited, prefix)
        write_table(target, rows, replaces=False)
    return summarise(audited)


def summarise(audited: Audited) -> dict[str, Any]:
    findings = audited.findings
    if audited.split_by == "benchmark":  # Training does not look for a benchmark's copies.
        splits = _split_of_each(audited.labels)
        note_copies(find_copies(audited.images, list(splits), {}), splits, findings)
    return overview(audited.labels) | {"skipped": findings.faults, "notices": findings.notices}


def other_columns(audited: Audited, taken: Sequence[str]) -> tuple[list[str], dict[str, list[str]]]:
    """Returns the user's titles that are not `taken`, and each image's cells under them."""
    if not audited.table:
        return [], {}
    rows = dict(_cells_by_image(audited, audited.table))
    used = {n for cells in rows.values() for n, cell in enumerate(cells) if is_used(cell)}
    titles = {n: f"column {n + 1}" for n in used}
    titles |= {n: title for n, title in enumerate(audited.table.header.titles) if title.strip()}
    taken_keys = set(map(title_key, taken))
    columns = sorted(n for n, title in titles.items() if title_key(title) not in taken_keys)
    return [titles[n] for n in columns], {image: cells_at(rows[image], columns) for image in rows}


def _cells_by_image(audited: Audited, table: Table) -> Iterator[tuple[str, list[str]]]:
    """Yields each image that the audit kept, with its whole row or its product's first."""
    rows = dict(table.whole_rows())
    for row in audited.rows:
        yield row.image, rows[row.product.numbers[0] if row.product else row.number]


def _split_of_each(labels: Labels) -> dict[str, str]:
    return {file: name for name, split in labels.splits.items() for file in split.files}


def _path_between(folder: epath.Path, images: epath.Path) -> str:
    """Returns what makes an image's path start from the new table's folder."""
    if folder == images or is_remote(folder) or is_remote(images):
        return ""
    return os.path.relpath(os.path.realpath(images), os.path.realpath(folder))


def _standard_rows(audited: Audited, prefix: str) -> Iterator[list[str]]:
    """Yields the rows under the titles that need no flags, and then the user's other columns."""
    vocabulary = audited.labels.vocabulary
    groups = {row.image: row.group for row in audited.rows if row.group}
    titles = ["image", *(PAIR_COLUMNS if vocabulary.is_pairs else vocabulary.titles), "split"]
    other_titles, other_cells = other_columns(audited, [*titles, "group"])
    yield [*titles, *(["group"] if groups else []), *other_titles]
    for name, split in audited.labels.splits.items():
        for file, ids in zip(split.files, split.labels.tolist(), strict=True):
            labels = map(";".join, map(Column.words, vocabulary.columns, ids))
            group = [groups.get(file, "")] if groups else []
            yield [os.path.join(prefix, file), *labels, name, *group, *other_cells.get(file, [])]


def _users_rows(audited: Audited, table: Table, prefix: str) -> Iterator[list[str]]:
    """Yields the kept rows as the user has them, with their split."""
    header, splits = table.header, _split_of_each(audited.labels)
    titles = cells_at(header.titles, range(table.width()))  # A note may have no title.
    keys = [*map(title_key, titles), "split"]
    split_column = header.columns.get("split", keys.index("split"))
    if split_column == len(titles):
        titles.append("split")
    yield titles
    rows = [row for row in audited.rows if row.image in splits]
    kept = {n: row for row in rows if row.product for n in row.product.numbers}
    kept |= {row.number: row for row in rows}
    for number, cells in table.whole_rows():
        if row := kept.get(number):
            cells = cells_at(cells, range(len(titles)))
            cells[split_column] = splits[row.image]
            for column in table.label_cells.photo_columns if prefix else ():
                if column < len(cells):
                    photos = split_photos(cells[column].strip()) if row.product else [row.image]
                    cells[column] = ", ".join(os.path.join(prefix, photo) for photo in photos)
            yield cells
