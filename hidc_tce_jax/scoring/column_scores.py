"""What a model of many columns says of images, before calibration."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from hidc_tce_jax.data.labels import rows_of
from hidc_tce_jax.evaluation.columns import Best
from hidc_tce_jax.evaluation.summary import NonFiniteScoresError
from hidc_tce_jax.methods.contract import Method
from hidc_tce_jax.scoring.fitted import Fitted
from hidc_tce_jax.scoring.sides import softmax

_BEAM_WIDTH = 16


class Beams(NamedTuple):
    """Each image's likeliest combinations."""

    cells: Int[np.ndarray, "images width columns"]
    log_probabilities: Float[np.ndarray, "images width"]
    is_unseen: Bool[np.ndarray, "images width"]


def cell_probabilities(
    fitted: Fitted,
    features: Float[np.ndarray, "images size"],
    temperatures: Sequence[float] | None = None,
    given: Int[np.ndarray, "images columns"] | None = None,
) -> Iterator[list[Float[np.ndarray, "_ _"]]]:
    """For some images at a time, a table for each column. The other columns may be `given`."""
    width, start = len(fitted.spec.vocabulary.columns), 0
    rows = [fitted.spec.scaled(features), *[given] * (given is not None)]
    for tables in fitted.scorer.in_blocks(marginals, fitted.weights, rows):
        if not (is_sound := np.isfinite(np.hstack(tables)).all(axis=1)).all():
            raise NonFiniteScoresError(start + int(is_sound.argmin()))
        start += len(is_sound)
        scales = temperatures or [1.0] * width
        yield [softmax(np.float64(1) * x / t)[0] for x, t in zip(tables, scales, strict=True)]


def best_answers(
    fitted: Fitted,
    features: Float[np.ndarray, "images size"],
    temperatures: Sequence[float] | None = None,
    given: Int[np.ndarray, "images columns"] | None = None,
) -> Best:
    chunks = cell_probabilities(fitted, features, temperatures, given)
    parts = (Best.of(fitted.spec.vocabulary.columns, tables) for tables in chunks)
    return Best(*map(np.concatenate, zip(*parts, strict=True)))


def find_beams(fitted: Fitted, features: Float[np.ndarray, "images size"]) -> Beams:
    chunks = fitted.scorer.in_blocks(_likeliest, fitted.weights, [fitted.spec.scaled(features)])
    cells, scores = map(np.concatenate, zip(*chunks, strict=True))
    rows = rows_of(cells.reshape(-1, cells.shape[2]), fitted.spec.pairs["train"])
    return Beams(cells, scores, rows.reshape(scores.shape) < 0)


def marginals(method: Method, features: Float[Array, "n size"], given: Any = None) -> list[Array]:
    return method.embed_images(features).marginals(given)


def _likeliest(method: Method, features: Float[Array, "n size"]) -> tuple[Array, Array]:
    return method.embed_images(features).likeliest(_BEAM_WIDTH)
