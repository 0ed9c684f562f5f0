"""The numbers of a model of many columns, as what `predict` returns."""

from typing import Any

import numpy as np
from jaxtyping import Float

from feature_extraction.store import Features
from hidc_tce_jax.data.labels import Column
from hidc_tce_jax.model.answering import ranked_values
from hidc_tce_jax.scoring.accepting import Threshold
from hidc_tce_jax.scoring.column_predictor import ColumnPredictor


def value_probabilities(
    predictor: ColumnPredictor, features: Float[np.ndarray, "images size"], place: int
) -> Float[np.ndarray, "images values"]:
    by_value = predictor.columns[place].by_value
    chunks = predictor.cell_probabilities(features)
    return np.concatenate([by_value(tables[place]).clip(max=1) for tables in chunks])


def describe_columns(
    predictor: ColumnPredictor, found: Features, top_k: int, thresholds: list[Threshold] | None
) -> list[dict[str, Any]]:
    columns, ranked = predictor.columns, []
    for tables in predictor.cell_probabilities(found.features):
        for rows in zip(*map(Column.by_value, columns, tables), strict=True):
            pairs = zip(columns, rows, strict=True)
            ranked.append({one.name: ranked_values(one.values, row, top_k) for one, row in pairs})
    best = (part.tolist() for part in predictor.combinations(found.features))
    answers: list[dict[str, Any]] = []
    for name, each, cells, probability, is_unseen in zip(found.files, ranked, *best, strict=True):
        values = {
            column.name: column.words(cell) if column.sets else column.values[cell]
            for column, cell in zip(columns, cells, strict=True)
        }
        combination = {"values": values, "probability": probability, "seen": not is_unseen}
        answers.append({"image": name, "columns": each, "combination": combination})
    if thresholds:
        familiar = predictor.calibration.is_familiar(found.features).tolist()
        for answer, is_familiar in zip(answers, familiar, strict=True):
            is_sure = answer["combination"]["probability"] >= thresholds[0].probability
            answer |= {"accepted": is_familiar and is_sure, "familiar": is_familiar}
            for (first, *_), own in zip(answer["columns"].values(), thresholds[1:], strict=True):
                first["accepted"] = is_familiar and first["probability"] >= own.probability
    return answers
