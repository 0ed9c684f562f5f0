"""Scores labelled images exactly as `predict` would answer them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from hidc_tce_jax.data.labels import Column, kinds_of
from hidc_tce_jax.data.value_pairs import first_new_pair
from hidc_tce_jax.evaluation.answers import Answers, is_labelled
from hidc_tce_jax.evaluation.columns import Kinds, column_metrics
from hidc_tce_jax.evaluation.protocols import fraction_of
from hidc_tce_jax.scoring.predictor import Predictor
from hidc_tce_jax.scoring.rejection import Threshold
from hidc_tce_jax.scoring.spec import ModelSpec


def kinds_of_images(
    spec: ModelSpec, columns: Sequence[Column], labels: Int[np.ndarray, "images columns"]
) -> Kinds:
    """Returns `kinds_of`. With many columns, `new_pairs` are among the unseen and partial ones."""
    kinds = kinds_of(labels, spec.pairs["train"])
    if not spec.vocabulary.is_pairs:
        kinds["new_pairs"] = first_new_pair(columns, labels, spec.pairs["train"]) >= 0
    return kinds


def answer_metrics(
    predictor: Predictor,
    features: Float[np.ndarray, "photos size"],
    answers: Answers,
    columns: Sequence[Column],
    labels: Int[np.ndarray, "images columns"],
    kinds: Kinds,
    thresholds: list[Threshold] | None,
) -> dict[str, Any]:
    """Returns `column_metrics`. With thresholds, each target gains its `accepted` metrics.

    The `columns` may have more cells than the model knows.
    """
    metrics = column_metrics(columns, answers, labels, kinds)
    if not thresholds:
        return metrics
    for target, threshold, is_accepted, right, rows in zip(
        [metrics, *metrics["columns"].values()],
        thresholds,
        predictor.accepted(features, answers.probabilities, thresholds).T,
        answers.right(columns, labels).T,
        is_labelled(labels).T,
        strict=True,
    ):
        accepted = {"expected_coverage": threshold.expected_coverage(kinds["unseen"][rows])}
        among = {"": rows, "seen_": rows & kinds["seen"], "unseen_": rows & kinds["unseen"]}
        for prefix, images in among.items():
            accepted[f"{prefix}coverage"] = fraction_of(is_accepted[images])
            accepted[f"{prefix}precision"] = fraction_of(right[is_accepted & images])
        target["accepted"] = accepted
    return metrics
