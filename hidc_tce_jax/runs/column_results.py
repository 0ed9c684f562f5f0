"""Scores labelled images column by column, exactly as `predict` would answer them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from hidc_tce_jax.data.labels import Column, kinds_of
from hidc_tce_jax.data.value_pairs import first_new_pair
from hidc_tce_jax.evaluation.answers import is_labelled
from hidc_tce_jax.evaluation.columns import Kinds, accepted_figures, column_figures, over_seeds
from hidc_tce_jax.runs.folder import HeldOut
from hidc_tce_jax.scoring.predictor import Predictor
from hidc_tce_jax.scoring.rejection import Threshold
from hidc_tce_jax.scoring.spec import ModelSpec


def column_results(
    predictors: Sequence[Predictor], by_seed: Sequence[HeldOut], precision: float | None
) -> dict[str, Any]:
    """The mean over seeds at the top, with `std` and each of `seeds` in the same shape."""
    columns = predictors[0].columns
    kinds = kinds_of_images(predictors[0].fitted.spec, columns, by_seed[0].labels)
    seeds, about = [], []
    for predictor, held in zip(predictors, by_seed, strict=True):
        thresholds = None if precision is None else predictor.thresholds(precision)
        seeds.append(figures_of(predictor, held.features, columns, held.labels, kinds, thresholds))
        best = predictor.fitted.best
        about.append({"seed": best.seed, "epoch": best.epoch, "deployed_bias": predictor.bias})
    return {
        "images": {name: int(images.sum()) for name, images in kinds.items()},
        **over_seeds(seeds),
        "std": over_seeds(seeds, spread=True),
        "seeds": [first | figures for first, figures in zip(about, seeds, strict=True)],
    }


def kinds_of_images(
    spec: ModelSpec, columns: Sequence[Column], labels: Int[np.ndarray, "images columns"]
) -> Kinds:
    """Returns `kinds_of`. With many columns, `new_pairs` are among the unseen and partial ones."""
    kinds = kinds_of(labels, spec.pairs["train"])
    if not spec.vocabulary.is_pairs:
        kinds["new_pairs"] = first_new_pair(columns, labels, spec.pairs["train"]) >= 0
    return kinds


def figures_of(
    predictor: Predictor,
    features: Float[np.ndarray, "images size"],
    columns: Sequence[Column],
    labels: Int[np.ndarray, "images columns"],
    kinds: Kinds,
    thresholds: list[Threshold] | None,
) -> dict[str, Any]:
    """Returns one model's figures. The `columns` may have more cells than the model knows."""
    answers = predictor.answers(features)
    figures = column_figures(columns, answers, labels, kinds)
    if thresholds:
        for target, threshold, is_accepted, right, rows in zip(
            [figures, *figures["columns"].values()],
            thresholds,
            predictor.accepted(features, answers.probabilities, thresholds).T,
            answers.right(columns, labels).T,
            is_labelled(labels).T,
            strict=True,
        ):
            expected = threshold.expected_coverage(kinds["unseen"][rows])
            among = {"": rows} | {f"{kind}_": rows & kinds[kind] for kind in ("seen", "unseen")}
            target["accepted"] = accepted_figures(is_accepted, right, among, expected)
    return figures
