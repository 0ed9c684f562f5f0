"""Scores what `predict` answers on a new labelled table."""

import collections
import dataclasses
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from feature_extraction.common.errors import InputError
from hidc_tce_jax.data.labels import BLANK, Column
from hidc_tce_jax.data.names import fold, tidy
from hidc_tce_jax.data.readers.dataframe import is_dataframe, read_dataframe
from hidc_tce_jax.data.readers.root import read_listing
from hidc_tce_jax.evaluation.results import in_percent
from hidc_tce_jax.model.loaded_model import LoadedModel
from hidc_tce_jax.model.predictions import checked_thresholds, explain, known_cells
from hidc_tce_jax.model.tables import read_cells, row_images, table_settings
from hidc_tce_jax.scoring.metrics import answer_metrics, kinds_of_images
from hidc_tce_jax.scoring.predictor import Predictor

_LOG = logging.getLogger(__name__)


def evaluate_table(
    loaded: LoadedModel,
    predictor: Predictor,
    data: Any,
    reading: Mapping[str, Any],
    precision: float | None,
    skip_bad: bool,
) -> dict[str, Any]:
    """Returns the metrics that docs/evaluation.md describes."""
    spec, is_path = loaded.trained.spec, isinstance(data, str | os.PathLike)
    if not is_path and not is_dataframe(data):
        raise InputError(
            "The data must be a table's path, a folder, or a pandas or Polars DataFrame; this is "
            f"a {type(data).__name__}."
        )
    thresholds = checked_thresholds(predictor, precision)
    settings = table_settings(spec, os.fspath(data) if is_path else "", reading)
    known = spec.vocabulary.columns[0].values
    listing = read_listing(settings, known) if is_path else read_dataframe(data, settings)
    trained = spec.settings.data.root
    if trained and os.path.abspath(trained) == str(listing.source):
        _LOG.warning("The model was trained on %s, so these figures flatter it.", trained)
    cells = read_cells(listing, settings, skip_bad)
    rows = [row for row, values in cells.items() if any(values)]
    if not rows:
        raise InputError(f"{listing.source} has no label in these columns, so nothing to score.")
    if len(rows) < len(cells):
        _LOG.warning("%d rows have no label, and are not scored.", len(cells) - len(rows))
    predictor.check_count(len(rows))
    rows, features = row_images(loaded, listing, rows, settings, skip_bad)
    explain(predictor)

    encoded = [_encode(c, [cells[row][n] for row in rows]) for n, c in enumerate(predictor.columns)]
    columns, by_column, unknown_values, is_unknown = zip(*encoded, strict=True)
    labels, unknown = np.column_stack(by_column), np.any(is_unknown, axis=0)
    kinds = {k: images & ~unknown for k, images in kinds_of_images(spec, columns, labels).items()}
    kinds["unknown"] = unknown
    answers = predictor.answers(features)
    return {
        "method": spec.settings.method,
        "preset": spec.settings.preset,
        "seed": loaded.trained.best.seed,
        "unseen_share": predictor.unseen_share,
        "deployed_bias": predictor.chosen_bias,
        "images": {name: int(images.sum()) for name, images in kinds.items()},
        "unknown_values": {c.name: v for c, v in zip(columns, unknown_values, strict=True) if v},
        **in_percent(
            answer_metrics(predictor, features, answers, columns, labels, kinds, thresholds)
        ),
    }


def _encode(
    column: Column, cells: Sequence[Sequence[str]]
) -> tuple[Column, Int[np.ndarray, " rows"], dict[str, int], Bool[np.ndarray, " rows"]]:
    """Returns the column with the cells that it lacked, and each row's cell. Then the values that
    the model does not know, with their counts, and which rows have one."""
    numbers = {fold(value): number for number, value in enumerate(column.values)}
    encoded = known_cells(column, cells)
    added: dict[tuple[int, ...], int] = {}
    unknown: collections.Counter[str] = collections.Counter()
    is_unknown = np.zeros(len(cells), bool)
    for row, values in enumerate(cells):
        if values and encoded[row] == BLANK:
            members = tuple(sorted({numbers.get(fold(value), BLANK) for value in values}))
            encoded[row] = added.setdefault(members, len(column.cells) + len(added))
            unknown.update(tidy(value) for value in values if fold(value) not in numbers)
            is_unknown[row] = BLANK in members
    extended = dataclasses.replace(column, sets=column.sets + tuple(added))
    return extended, np.array(encoded), dict(unknown.most_common()), is_unknown
