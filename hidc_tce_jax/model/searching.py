"""Reads a query, and scores images for it."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from feature_extraction.common.background import in_background
from feature_extraction.common.cores import usable_cores
from feature_extraction.common.errors import InputError, shown
from feature_extraction.tuning import digest_of
from hidc_tce_jax.data.conditions import Condition, read_conditions
from hidc_tce_jax.data.labels import Column, Vocabulary
from hidc_tce_jax.data.names import fold
from hidc_tce_jax.model.backbone import Backbone
from hidc_tce_jax.model.index import Index
from hidc_tce_jax.model.opening import Learnt
from hidc_tce_jax.model.words import find_value, read_column, read_pair
from hidc_tce_jax.scoring.fitted import Fitted
from hidc_tce_jax.scoring.predictor import Predictor
from hidc_tce_jax.scoring.retrieval import (
    embedded,
    for_retrieval,
    log_probability_of_cells,
    log_probability_of_pairs,
    log_share,
    pair_scores,
    word_masses,
)
from hidc_tce_jax.scoring.spec import ModelSpec

Query = str | Mapping[str, str | Sequence[str]] | Sequence[str]
Ranking = Callable[[Index], Float[np.ndarray, " images"]]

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
    return Search([reader], lambda index: by_cosine(sentence.result())(index))


def by_cosine(
    examples: Float[np.ndarray, "examples size"], spec: ModelSpec | None = None
) -> Ranking:
    """With the examples' mean direction, among features as that model takes them."""

    def scaled(rows: Float[np.ndarray, "n size"]) -> Float[np.ndarray, "n size"]:
        return spec.scaled(rows) if spec else rows

    def rank(index: Index) -> Float[np.ndarray, " images"]:
        wanted, ends = scaled(examples), np.zeros_like(examples[:1])
        direction = (wanted / _lengths(wanted)[:, None]).sum(axis=0, keepdims=True)
        direction = (direction / _lengths(direction))[0]
        # Scaling is x * slopes + origin, so the rows are read once, and not copied.
        origin = scaled(ends)[0]
        slopes = 1 / spec.feature_scale if spec and spec.settings.data.standardize else 1 + ends[0]
        key = functools.partial(digest_of, {"origin": origin, "slopes": slopes})
        lengths = index.derived(key, lambda rows: _lengths(scaled(rows)))
        return (_products(index.features, direction * slopes) + origin @ direction) / lengths

    return rank


def _products(rows: Float[np.ndarray, "n size"], x: Float[np.ndarray, " size"]) -> np.ndarray:
    """Not `rows @ x`, whose rounding depends on a row's place: copies of an image must tie."""
    with ThreadPoolExecutor(cores := usable_cores()) as pool:
        parts = pool.map(lambda part: np.vecdot(part, x), np.array_split(rows, cores))
        return np.concatenate(list(parts))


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
        return lambda index: log_probability_of_cells(fitted, _embedded(fitted, index), allowed)
    if all(cells.sum() == 1 for cells in allowed):
        return _for_pair(fitted, np.array([[cells.argmax() for cells in allowed]], np.int32))
    predictor = learnt.predictor("all", None, None)
    for place in (0, 1):
        if allowed[1 - place].all():
            return functools.partial(_for_column, predictor, place, allowed[place])
    wanted = np.outer(*allowed).ravel()
    return lambda index: log_probability_of_pairs(predictor, _embedded(fitted, index), wanted)


def _for_column(
    predictor: Predictor, place: int, allowed: Bool[np.ndarray, " values"], index: Index
) -> Float[np.ndarray, " images"]:
    fitted, numbers = (
        predictor.fitted,
        np.array([predictor.bias, predictor.calibration.temperature]),
    )
    masses = index._replace(features=_embedded(fitted, index)).derived(
        lambda: digest_of({fitted.digest: numbers}), functools.partial(word_masses, predictor)
    )
    return log_share(np.split(masses, [fitted.spec.task.num_attributes], axis=1)[place], allowed)


def _for_pair(fitted: Fitted, pair: Int[np.ndarray, "1 2"]) -> Ranking:
    ranker = for_retrieval(fitted)
    return lambda index: pair_scores(ranker, _embedded(ranker, index), pair)[:, 0]


def _embedded(fitted: Fitted, index: Index) -> Float[np.ndarray, "images width"]:
    return index.derived(lambda: fitted.digest, functools.partial(embedded, fitted))


def best_first(scores: Float[np.ndarray, " n"], top_k: int | None) -> Int[np.ndarray, " k"]:
    """Without those that are ruled out. Equal scores keep their order."""
    last = min(top_k or len(scores), len(scores))
    near = np.flatnonzero((scores >= np.partition(scores, -last)[-last]) & (scores > -np.inf))
    return near[np.argsort(-scores[near], kind="stable")][:top_k]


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
