"""Writes a user's table back, with the model's answers in its blank cells."""

import logging

import numpy as np
from etils import epath

from feature_extraction.common.errors import InputError
from feature_extraction.common.folders import as_path
from hidc_tce_jax.data.readers.choosing import read_listing
from hidc_tce_jax.model.answering import checked_thresholds
from hidc_tce_jax.model.completing import complete, known_cells
from hidc_tce_jax.model.opening import Learnt
from hidc_tce_jax.model.tables import read_cells, row_images, table_settings
from hidc_tce_jax.reporting.rewriting import Changes, rewrite_table
from hidc_tce_jax.reporting.tables import check_new_table

_LOG = logging.getLogger(__name__)


def fill_table(
    learnt: Learnt,
    source: str,
    output: str,
    reading: dict[str, str],
    *,
    candidates: str | None = None,
    bias: float | None = None,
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
    predictor = learnt.predictor(candidates, bias, unseen_share)
    thresholds = checked_thresholds(predictor, precision, for_filling=True)
    settings = table_settings(learnt.fitted.spec, source, reading)
    listing = read_listing(settings)
    cells = read_cells(listing, settings, skip_bad)
    rows, table = [row for row, own in cells.items() if not all(own)], listing.table
    assert table
    titles = [f"{title}_probability" for title in listing.columns]
    # A table that was filled before has these already.
    every = table.titles + [title for title in titles if title not in table.titles]
    beside = list(map(every.index, titles))
    changes: Changes = {table.header_number: dict(zip(beside, titles, strict=True))}
    if rows:
        rows, features = row_images(learnt, listing, rows, settings, skip_bad)
        given = [known_cells(one, [cells[row][n] for row in rows]) for n, one in enumerate(columns)]
        answers, probabilities, is_accepted = complete(
            predictor, features, np.array(given, np.int32).T, thresholds
        )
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
