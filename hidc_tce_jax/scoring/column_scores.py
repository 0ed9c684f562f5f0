"""Runs a model of many columns on images."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from hidc_tce_jax.arrays import softmax
from hidc_tce_jax.evaluation.summary import NonFiniteScoresError
from hidc_tce_jax.methods.contract import Method
from hidc_tce_jax.scoring.posterior import MixtureSides
from hidc_tce_jax.scoring.trained_model import TrainedModel


def cell_probabilities(
    fitted: TrainedModel, features: Float[np.ndarray, "images size"]
) -> Iterator[list[Float[np.ndarray, "_ _"]]]:
    """Yields a table for each column, without calibration, for a few images at a time."""
    start = 0
    for tables in fitted.scorer.in_blocks(
        _marginals, fitted.weights, [fitted.spec.scaled(features)]
    ):
        _check_finite(tables, start)
        start += len(tables[0])
        yield [softmax(table.astype(np.float64))[0] for table in tables]


def mixture_sides(
    fitted: TrainedModel,
    features: Float[np.ndarray, "images size"],
    temperatures: Float[np.ndarray, " columns"],
    missing_terms: Sequence[Float[np.ndarray, "terms _"]],
) -> Iterator[tuple[MixtureSides, int]]:
    """Yields blocks of one size, each with the number of its images that are real."""
    rows, shared = [fitted.spec.scaled(features)], jax.device_put([temperatures, missing_terms])
    start = 0
    for sides, count in fitted.scorer.whole_blocks(embed_sides, fitted.weights, rows, shared):
        _check_finite(jax.device_get(sides.learnt.evidence), start)
        start += count
        yield sides, count


def embed_sides(method: Method, features: Float[Array, "n size"], *inputs: Any) -> MixtureSides:
    return MixtureSides.create(method.embed_images(features), *inputs)


def _marginals(method: Method, features: Float[Array, "n size"]) -> list[Array]:
    return method.embed_images(features).marginals()


def _check_finite(tables: Sequence[Float[np.ndarray, "n _"]], start: int) -> None:
    if not (is_sound := np.isfinite(np.hstack(tables)).all(axis=1)).all():
        raise NonFiniteScoresError(start + int(is_sound.argmin()))
