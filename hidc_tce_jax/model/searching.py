"""Reads a query, and scores images for it."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from feature_extraction.common.background import in_background
from feature_extraction.common.errors import InputError, shown
from hidc_tce_jax.data.conditions import Condition, read_conditions
from hidc_tce_jax.data.labels import Column, Vocabulary
from hidc_tce_jax.data.names import fold
from hidc_tce_jax.model.backbone import Backbone
from hidc_tce_jax.model.opening import Learnt
from hidc_tce_jax.model.words import find_value, read_column, read_pair
from hidc_tce_jax.scoring.column_scores import log_probability_among
from hidc_tce_jax.scoring.fitted import Fitted
from hidc_tce_jax.scoring.spec import ModelSpec

Query = str | Mapping[str, str | Sequence[str]] | Sequence[str]
Ranking = Callable[[Float[np.ndarray, "images size"]], Float[np.ndarray, " images"]]

_LOG = logging.getLogger(__name__)


class Search(NamedTuple):
    backbones: list[Backbone]  # Whose features it ranks.
    rank: Ranking


def plan_search(learnt: Learnt | None, backbones: list[Backbone], query: Query) -> Search:
    """A text that names none of the model's labels is a sentence, if a backbone can read one."""
    readers = [backbone for backbone in backbones if backbone.has_text_tower]
    if learnt:
        try:
            return Search(backbones, _ranking_for(learnt, query))
        except InputError as error:
            if not (readers and isinstance(query, str) and "=" not in query):
                raise
            _LOG.info("Searching by sentence. %s", error)
    if not isinstance(query, str) or not query.strip():
        raise InputError("Without labels, a query is a sentence, such as 'red suede ankle boots'.")
    reader = (readers or backbones)[0].own_output
    sentence = in_background(reader.texts, [query])  # While the folder is looked through.
    return Search([reader], lambda features: by_cosine(sentence.result())(features))


def by_cosine(
    examples: Float[np.ndarray, "examples size"], spec: ModelSpec | None = None
) -> Ranking:
    """With the examples' mean direction, among features as that model takes them."""

    def rank(features: Float[np.ndarray, "images size"]) -> Float[np.ndarray, " images"]:
        wanted, rows = (spec.scaled(x) if spec else x for x in (examples, features))
        direction = (wanted / _lengths(wanted)[:, None]).sum(axis=0, keepdims=True)
        lengths = in_background(_lengths, rows)
        return np.einsum("ij,j->i", rows, direction[0]) / (lengths.result() * _lengths(direction))

    return rank


def _lengths(rows: Float[np.ndarray, "n size"]) -> Float[np.ndarray, " n"]:
    return np.maximum(np.sqrt(np.einsum("ij,ij->i", rows, rows)), 1e-12)


def _ranking_for(learnt: Learnt, query: Query) -> Ranking:
    """A whole pair has its method's retrieval score. Anything else has its log-probability."""
    fitted, vocabulary = learnt.fitted, learnt.fitted.spec.vocabulary
    conditions = _conditions(vocabulary, query)
    if conditions is None:
        return _for_pair(
            fitted, read_pair(vocabulary, query if isinstance(query, str) else list(query))
        )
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
        return _for_pair(fitted, np.array([[cells.argmax() for cells in allowed]], np.int32))
    predictor = learnt.predictor("all", None, None)
    wanted = np.outer(*allowed).ravel()

    def rank(features: Float[np.ndarray, "images size"]) -> Float[np.ndarray, " images"]:
        chunks = map(predictor.probabilities, predictor.score_chunks(features))
        with np.errstate(divide="ignore"):
            return np.log(np.concatenate([chunk @ wanted for chunk in chunks]))

    return rank


def _for_pair(fitted: Fitted, pair: Int[np.ndarray, "1 2"]) -> Ranking:
    if fitted.spec.new_words:  # Its scores are log-probabilities.
        return lambda features: np.concatenate(list(fitted.score_chunks(features, pair)))[:, 0]
    return lambda features: fitted.retrieval_scores(features, pair)[:, 0]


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
