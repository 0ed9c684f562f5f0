"""Scores a held-out split of a run on many columns, exactly as `predict` would answer it."""

from collections.abc import Sequence
from typing import Any

from hidc_tce_jax.data.labels import BLANK, kinds_of
from hidc_tce_jax.evaluation.columns import accepted_figures, column_figures, over_seeds
from hidc_tce_jax.runs.folder import HeldOut
from hidc_tce_jax.scoring.column_predictor import ColumnPredictor


def column_results(
    predictors: Sequence[ColumnPredictor], by_seed: Sequence[HeldOut], precision: float | None
) -> dict[str, Any]:
    """The mean over seeds at the top, with `std` and each of `seeds` in the same shape."""
    kinds = kinds_of(by_seed[0].labels, predictors[0].fitted.spec.pairs["train"])
    seeds = []
    for predictor, held in zip(predictors, by_seed, strict=True):
        columns, labels = predictor.columns, held.labels
        best, whole = predictor.best(held.features), predictor.combinations(held.features)
        figures = column_figures(columns, best, whole, labels, kinds)
        if precision is not None:
            is_familiar = predictor.calibration.is_familiar(held.features)
            for target, threshold, probabilities, right, rows in zip(
                [figures, *figures["columns"].values()],
                predictor.thresholds(precision),
                [whole.probabilities, *best.value_probabilities.T],
                [whole.right(labels), *best.has_value(columns, labels).T],
                [~kinds["partial"], *(labels != BLANK).T],
                strict=True,
            ):
                marks = (probabilities >= threshold.probability) & is_familiar
                target["accepted"] = accepted_figures(marks[rows], right[rows], threshold.coverage)
        seeds.append(figures)
    about = [
        {
            "seed": one.fitted.best.seed,
            "epoch": one.fitted.best.epoch,
            "deployed_bias": one.odds.unseen,
        }
        for one in predictors
    ]
    return {
        "images": {name: int(images.sum()) for name, images in kinds.items()},
        **over_seeds(seeds),
        "std": over_seeds(seeds, spread=True),
        "seeds": [first | figures for first, figures in zip(about, seeds, strict=True)],
    }
