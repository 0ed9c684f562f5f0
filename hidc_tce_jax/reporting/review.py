"""The audit of labels against images: rows that are likely mislabelled, and near copies."""

from collections.abc import Iterator, Mapping
from typing import Any

from feature_extraction.common.folders import as_path, write_whole
from hidc_tce_jax.data.audit.near_copies import find_near_copies
from hidc_tce_jax.data.dataset import feature_source, with_features
from hidc_tce_jax.data.labels import Column
from hidc_tce_jax.data.names import join_cell, separator_of
from hidc_tce_jax.data.sources import Audited, read_labels
from hidc_tce_jax.methods import check_settings
from hidc_tce_jax.reporting.inspection import other_columns, summarise
from hidc_tce_jax.reporting.page.pages import check_page, render_suspects
from hidc_tce_jax.reporting.tables import Cell, check_new_table, write_table
from hidc_tce_jax.scoring.spec import ModelSpec
from hidc_tce_jax.training.config_files import load_config
from hidc_tce_jax.training.suspects import find_suspects

_TITLES = ("row", "image", "column", "label", "suggested", "label_probability", "probability")


def review_labels(overrides: Mapping[str, Any], output: str, report: str) -> dict[str, Any]:
    """Returns the audit's summary with the suspects, and writes the table and page that are named.

    It uses the recommended config's features, so that training then finds them in the cache.
    """
    table, page = (as_path(name) if name else None for name in (output, report))
    if table:
        check_new_table(table)
    if page:
        check_page(page)
    settings = check_settings(load_config("recommended", overrides))
    source = feature_source(settings.data)
    audited = read_labels(settings.data, source, most=None)
    dataset = with_features(audited, source, settings.data)
    files = dataset.labels.files()
    numbers = {row.image: row.number for row in audited.rows}

    def as_cell(column: Column, cell: int) -> str:
        return join_cell(column.words(cell), separator_of(settings.data.separator, column.name))

    suspects = [
        {
            "row": numbers.get(files[suspect.row]) or None,
            "image": files[suspect.row],
            "column": suspect.column.name,
            "label": as_cell(suspect.column, suspect.given),
            "suggested": as_cell(suspect.column, suspect.suggested),
            "label_probability": suspect.given_probability,
            "probability": suspect.probability,
        }
        for suspect in find_suspects(settings, dataset)
    ]
    scaled = ModelSpec.plan(settings, dataset).scaled
    copies = [copy._asdict() for copy in find_near_copies(dataset, scaled)]
    if table:
        write_table(table, _rows(audited, suspects), replaces=False)
    if page:
        page.parent.mkdir(parents=True, exist_ok=True)
        write_whole(page, render_suspects(audited.images, len(files), suspects, copies))
    return summarise(audited) | {"suspects": suspects, "near_copies": copies}


def _rows(audited: Audited, suspects: list[dict[str, Any]]) -> Iterator[list[Cell]]:
    titles, cells = other_columns(audited, _TITLES)
    yield [*_TITLES, *titles]
    for suspect in suspects:
        yield [*map(suspect.get, _TITLES), *cells.get(suspect["image"], ())]
