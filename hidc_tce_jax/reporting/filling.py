"""Writes a user's table back, with the model's answers in its blank cells."""

import dataclasses
import logging
from typing import Any

import numpy as np
from etils import epath

from feature_extraction.common.errors import InputError
from feature_extraction.common.folders import as_path
from hidc_tce_jax.data.audit.cells import CellReader
from hidc_tce_jax.data.audit.findings import describe, name_row
from hidc_tce_jax.data.audit.image_files import path_finder
from hidc_tce_jax.data.listing import NO_COLUMN, Listing
from hidc_tce_jax.data.readers.choosing import read_listing
from hidc_tce_jax.model.completing import Completer, known_cells
from hidc_tce_jax.model.listed_features import listed_features
from hidc_tce_jax.model.opening import Learnt
from hidc_tce_jax.reporting.rewriting import Changes, rewrite_table
from hidc_tce_jax.reporting.tables import check_new_table
from hidc_tce_jax.settings import DataSettings

_LOG = logging.getLogger(__name__)


def fill_table(
    learnt: Learnt,
    source: str,
    output: str,
    reading: dict[str, str],
    *,
    unseen_share: float | None = None,
    precision: float | None = None,
    skip_bad: bool = False,
) -> epath.Path:
    """The table is read as the model's was, but for the data settings in `reading`."""
    path, columns = as_path(source), learnt.fitted.spec.vocabulary.as_columns
    if path.is_dir():
        raise InputError(f"--fill takes a table, and {path} is a folder.")
    target = as_path(output) if output else path.with_name(f"{path.stem}.filled{path.suffix}")
    check_new_table(target, also=path.suffix.lower())
    complete, settings = (
        Completer(learnt, unseen_share, precision),
        _settings(learnt, source, reading),
    )
    listing = read_listing(settings)
    readers = [CellReader(column.name, settings) for column in columns]
    _refuse_faults(listing, skip_bad)
    cells = {
        row: [reader.values(text) for reader, text in zip(readers, row.labels, strict=True)]
        for row in listing.rows
        if row.image and not row.fault
    }
    rows, table = [row for row, own in cells.items() if not all(own)], listing.table
    assert table
    titles = [f"{title}_probability" for title in listing.columns]
    # A table that was filled before has these already.
    every = table.titles + [title for title in titles if title not in table.titles]
    beside = list(map(every.index, titles))
    changes: Changes = {table.header_number: dict(zip(beside, titles, strict=True))}
    if rows:
        find = path_finder(listing.images, looks_below=bool(settings.images))
        named = {name_row(row): row for row in rows}
        images = [(name, listing.images / find(row.image)) for name, row in named.items()]
        found = listed_features(images, learnt.backbones, skip_bad)
        rows = [named[name] for name in found.files]
        given = [known_cells(one, [cells[row][n] for row in rows]) for n, one in enumerate(columns)]
        answers, probabilities, is_accepted = complete(found.features, np.array(given, np.int32).T)
        for place, column in enumerate(columns):
            blank = [n for n, row in enumerate(rows) if not cells[row][place]]
            filled = [n for n in blank if is_accepted[n, place]]
            if blank:
                _LOG.info("%s: filled %d of %d blank cells.", column.name, len(filled), len(blank))
            for n in filled:
                changes.setdefault(rows[n].number, {}).update(
                    {
                        table.labels[place]: column.words(int(answers[n, place])),
                        beside[place]: round(float(probabilities[n, place]), 4),
                    }
                )
    else:
        _LOG.warning("%s has no blank cell in these columns.", path)
    rewrite_table(path, table, changes, settings.separator, target)
    return target


def _settings(learnt: Learnt, source: str, reading: dict[str, str]) -> DataSettings:
    spec = learnt.fitted.spec
    trained = spec.settings.data
    kept = ("image_column", "separator", "blank_values", "images")
    # Titles are matched without their punctuation, so a comma in one may go.
    names = [column.name for column in spec.vocabulary.as_columns]
    if not spec.vocabulary.columns:  # Earlier releases kept the titles only as settings.
        names = [trained.attribute_column or names[0], trained.object_column or names[1]]
    columns = ",".join(name.replace(",", " ") for name in names)
    settings = DataSettings(
        root=source, columns=columns, split_column=NO_COLUMN, group_column=NO_COLUMN
    )
    given: Any = {key: getattr(trained, key) for key in kept} | {
        k: v for k, v in reading.items() if v
    }
    return dataclasses.replace(settings, **given)


def _refuse_faults(listing: Listing, skip_bad: bool) -> None:
    bad = [name_row(r, r.fault or "has no image") for r in listing.rows if r.fault or not r.image]
    if bad and not skip_bad:
        raise InputError(
            f"{listing.source} has rows that cannot be filled. To leave them as they are, add "
            "--skip_bad_images.\n" + describe({"bad_rows": bad}, 10)
        )
    if notices := describe(listing.notices | {"bad_rows": bad}, 10):
        _LOG.warning("%s", notices)
