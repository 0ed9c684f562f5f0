"""Scores what `predict` answers on a new labelled table."""

import collections
import dataclasses
import logging
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from feature_extraction.common.errors import InputError
from hidc_tce_jax.data.labels import BLANK, Column
from hidc_tce_jax.data.names import fold, tidy
from hidc_tce_jax.evaluation.results import in_percent
from hidc_tce_jax.model.predictions import checked_thresholds, explain, known_cells
from hidc_tce_jax.model.tables import NewTable
from hidc_tce_jax.scoring.metrics import answer_metrics, kinds_of_images
from hidc_tce_jax.scoring.predictor import Predictor

_LOG = logging.getLogger(__name__)


def evaluate_table(
    table: NewTable, predictor: Predictor, precision: float | None
) -> dict[str, Any]:
    """Returns the metrics that docs/evaluation.md describes. A product counts as one image."""
    spec, source, cells = predictor.trained.spec, table.listing.source, table.cells
    thresholds = checked_thresholds(predictor, precision)
    trained = spec.settings.data.root
    if trained and os.path.abspath(trained) == str(source):
        _LOG.warning("The model was trained on %s, so these figures flatter it.", trained)
    products = [product for product, values in cells.items() if any(values)]
    if not products:
        raise InputError(f"{source} has no label in these columns, so nothing to score.")
    if len(products) < len(cells):
        _LOG.warning("%d rows have no label, and are not scored.", len(cells) - len(products))
    photos, features, predictor = table.read_photos(products, predictor)
    explain(predictor)

    encoded = [_encode(c, [cells[p][n] for p in photos]) for n, c in enumerate(predictor.columns)]
    columns, by_column, unknown_values, is_unknown = zip(*encoded, strict=True)
    labels, unknown = np.column_stack(by_column), np.any(is_unknown, axis=0)
    kinds = {k: images & ~unknown for k, images in kinds_of_images(spec, columns, labels).items()}
    kinds["unknown"] = unknown
    answers = predictor.answers(features)
    return {
        "method": spec.settings.method,
        "preset": spec.settings.preset,
        "seed": predictor.trained.best.seed,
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
