"""Reads a query, and scores images for it."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from jaxtyping import Bool, Float

from feature_extraction.common.errors import InputError, shown
from hidc_tce_jax.data.conditions import Condition, read_conditions
from hidc_tce_jax.data.labels import Column, Vocabulary
from hidc_tce_jax.data.names import fold
from hidc_tce_jax.model.opening import Learnt
from hidc_tce_jax.model.words import find_value, read_column, read_pair
from hidc_tce_jax.scoring.column_scores import log_probability_among

Query = str | Mapping[str, str | Sequence[str]] | Sequence[str]
Ranking = Callable[[Float[np.ndarray, "images size"]], Float[np.ndarray, " images"]]


def ranking_for(learnt: Learnt, query: Query) -> Ranking:
    """A whole pair has its method's retrieval score. Anything else has its log-probability."""
    fitted, vocabulary = learnt.fitted, learnt.fitted.spec.vocabulary
    conditions = _conditions(vocabulary, query)
    if conditions is None:
        pair = read_pair(vocabulary, query if isinstance(query, str) else list(query))
        return lambda features: fitted.retrieval_scores(features, pair)[:, 0]
    columns = vocabulary.as_columns
    allowed = [np.ones(len(column.cells), bool) for column in columns]
    for condition in conditions:
        place = read_column(fitted.spec, condition.column)
        allowed[place] &= _allowed_cells(vocabulary, place, condition)
        if not allowed[place].any():
            raise InputError(f"No value of {columns[place].name} meets the query.")
    if vocabulary.columns:
        return lambda features: log_probability_among(fitted, features, allowed)
    if all(cells.sum() == 1 for cells in allowed):
        pair = np.array([[cells.argmax() for cells in allowed]], np.int32)
        return lambda features: fitted.retrieval_scores(features, pair)[:, 0]
    predictor = learnt.predictor("all", None, None)
    wanted = np.outer(*allowed).ravel()

    def rank(features: Float[np.ndarray, "images size"]) -> Float[np.ndarray, " images"]:
        chunks = map(predictor.probabilities, predictor.score_chunks(features))
        with np.errstate(divide="ignore"):
            return np.log(np.concatenate([chunk @ wanted for chunk in chunks]))

    return rank


def _conditions(vocabulary: Vocabulary, query: Query) -> list[Condition] | None:
    """None for an attribute and an object, which a label with an equals sign may be too."""
    if isinstance(query, Mapping) and query:
        return [
            Condition(name, list(map(str, value if isinstance(value, list | tuple) else [value])))
            for name, value in query.items()
        ]
    labels = vocabulary.attributes + vocabulary.objects
    has_sign = any("=" in label and fold(label) in fold(str(query)) for label in labels)
    if isinstance(query, str) and "=" in query and not has_sign:
        return read_conditions(query)
    if vocabulary.columns or isinstance(query, Mapping):
        first = vocabulary.as_columns[0]
        raise InputError(
            f"This query must name its columns, as in {shown(f'{first.name}={first.values[0]}')}, "
            f"with commas between several; it is '{shown(str(query))}'."
        )
    return None


def _allowed_cells(
    vocabulary: Vocabulary, place: int, condition: Condition
) -> Bool[np.ndarray, " cells"]:
    column: Column = vocabulary.as_columns[place]
    wanted, unwanted = (
        {find_value(vocabulary, place, word) for word in words}
        for words in (condition.wanted, condition.unwanted)
    )
    return np.array(
        [
            unwanted.isdisjoint(cell) and not (wanted and wanted.isdisjoint(cell))
            for cell in column.cells
        ]
    )
