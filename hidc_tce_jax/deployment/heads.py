"""The end of an exported function: from one image's features to what `predict` answers.

A `Posterior` reads its answers with NumPy, which cannot be exported. These are its last steps in
JAX; all before them is the code that `predict` runs.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from hidc_tce_jax.data.labels import BLANK, Column
from hidc_tce_jax.methods.contract import Method
from hidc_tce_jax.scoring.posterior import SeenUnseenMixture
from hidc_tce_jax.scoring.predictor import Predictor
from hidc_tce_jax.scoring.rejection import Threshold, is_accepted

_PAIR_OUTPUTS = ("probabilities", "attribute_probabilities", "object_probabilities")
_LOWEST_LOG_WEIGHT = -1e4  # It is finite, since a runtime may turn an infinite one into NaN.


class Head(NamedTuple):
    """A function from one image's features to the outputs, and what names their values."""

    function: Callable[[Float[Array, " size"]], OrderedDict[str, Array]]  # JAX would sort a dict.
    metadata: dict[str, Any]


class _Answer(NamedTuple):
    tables: dict[str, Array]  # Outputs of probabilities. The last are those of the columns' values.
    cells: Int[Array, " columns"]  # The best combination.
    probability: Float[Array, ""]
    values: Int[Array, " columns"]


def make_head(
    predictor: Predictor, precision: float | None, thresholds: Sequence[Threshold] | None
) -> Head:
    spec, columns = predictor.trained.spec, predictor.columns
    detector = predictor.calibration.familiarity
    answer_for, metadata = (_of_pairs if predictor.has_pairs else _of_columns)(predictor)
    # With a blank row, which no answer equals, a zero-shot model has something to compare too.
    seen = np.vstack([spec.pairs["train"], np.full(len(columns), BLANK)]).astype(np.int32)

    def function(features: Float[Array, " size"]) -> OrderedDict[str, Array]:
        answer = answer_for(((features - spec.feature_mean) / spec.feature_scale)[None])
        tables = list(answer.tables.values())[-len(columns) :]
        probabilities = jnp.stack([table[answer.values[n]] for n, table in enumerate(tables)])
        outputs = answer.tables | {
            "combination": answer.cells,
            "combination_probability": answer.probability,
            "combination_seen": (answer.cells[None] == seen).all(axis=1).any(),
            "values": answer.values,
            "values_probability": probabilities,
        }
        if detector:
            outputs["familiar"] = detector.admits(features[None])[0]
        if thresholds:
            by_target = jnp.append(answer.probability, probabilities)
            accepted = is_accepted(by_target[None], thresholds, outputs["familiar"][None])[0]
            outputs |= {"accepted": accepted[0], "values_accepted": accepted[1:]}
        return OrderedDict(outputs)

    labels = [{"name": c.name, "values": c.values, "cells": _cell_names(c)} for c in columns]
    return Head(function, metadata | {"labels": labels, "precision": precision})


def _cell_names(column: Column) -> Sequence[Any]:
    return list(map(column.words, range(len(column.cells)))) if column.sets else column.values


def _of_pairs(predictor: Predictor) -> tuple[Callable[[Array], _Answer], dict[str, Any]]:
    trained, pairs = predictor.trained, predictor.pairs
    temperature = predictor.calibration.temperature
    score = trained.scorer.as_function(trained.weights, pairs)
    attributes, objects = (column.values for column in predictor.columns)
    # The favoured side keeps its bare scores, which a large bias would swallow in float32.
    offsets = predictor.bias * predictor.is_unseen
    offsets = (offsets - offsets.max()).astype(np.float32)
    seen_first = np.argsort(predictor.is_unseen, kind="stable")  # This order breaks a tie.
    # A pair that is no candidate has the place after the last.
    places = np.full((len(attributes), len(objects)), len(pairs))
    places[*pairs.T] = np.arange(len(pairs))

    def answer_for(features: Float[Array, "1 size"]) -> _Answer:
        scores = score(features)[0] + offsets
        probabilities = jax.nn.softmax(scores / temperature, where=scores > -np.inf)
        grid = jnp.pad(probabilities, (0, 1))[places]
        tables = probabilities, grid.sum(axis=1), grid.sum(axis=0)
        best = jnp.asarray(pairs[seen_first])[scores[seen_first].argmax()]
        return _Answer(
            dict(zip(_PAIR_OUTPUTS, tables, strict=True)), best, probabilities.max(), best
        )

    return answer_for, {
        "pairs": [[attributes[a], objects[o]] for a, o in pairs.tolist()],
        "seen": (~predictor.is_unseen).tolist(),
        "attributes": attributes,
        "objects": objects,
        "temperature": temperature,
        "bias": predictor.bias,
    }


def _of_columns(predictor: Predictor) -> tuple[Callable[[Array], _Answer], dict[str, Any]]:
    columns = {f"column_{n}": column for n, column in enumerate(predictor.columns, start=1)}
    log_weights = np.array([[0, predictor.mixture_bias]])
    log_weights = (log_weights - log_weights.max()).clip(_LOWEST_LOG_WEIGHT).astype(np.float32)

    def weighted(log_masses: Float[Array, "n 2"]) -> Float[Array, " n"]:
        return jax.nn.logsumexp(log_masses + log_weights, axis=1)

    def answer_for(method: Method, features: Float[Array, "1 size"]) -> _Answer:
        mixture = SeenUnseenMixture.embed(method, features, *predictor.mixture_inputs)
        by_cell = [weighted(masses[0].T) for masses in mixture.cell_log_masses()]
        tables = {
            name: _by_value(column, jax.nn.softmax(log_masses))
            for (name, column), log_masses in zip(columns.items(), by_cell, strict=True)
        }
        cells, log_masses = (x[0] for x in mixture.shortlist())
        scores = weighted(log_masses) - jax.nn.logsumexp(by_cell[0])
        values = jnp.stack([table.argmax() for table in tables.values()])
        return _Answer(tables, cells[scores.argmax()], jnp.exp(scores.max()).clip(max=1), values)

    listed = [{"output": key, "name": c.name, "values": c.values} for key, c in columns.items()]
    trained = predictor.trained
    return trained.scorer.traced(answer_for, trained.weights), {"columns": listed}


def _by_value(column: Column, by_cell: Float[Array, " cells"]) -> Float[Array, " values"]:
    if not column.sets:
        return by_cell
    count = len(column.values)
    has_value = column.by_value(np.eye(len(column.sets), len(column.cells), count, np.float32))
    return (by_cell[:count] + by_cell[count:] @ has_value).clip(max=1)
