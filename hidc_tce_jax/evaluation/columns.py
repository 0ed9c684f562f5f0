"""The figures of each column, and of all together. docs/columns.md defines them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from hidc_tce_jax.data.labels import BLANK, Column
from hidc_tce_jax.evaluation.answers import Answers, is_labelled
from hidc_tce_jax.evaluation.curves import harmonic_mean
from hidc_tce_jax.evaluation.deployed import reliability
from hidc_tce_jax.evaluation.protocols import share_of
from hidc_tce_jax.evaluation.results import percent

COLUMN_ACCURACY = "deployed.column_accuracy"

Kinds = Mapping[str, Bool[np.ndarray, " images"]]


def column_accuracy(
    right: Bool[np.ndarray, "images columns"], labels: Int[np.ndarray, "images columns"]
) -> float:
    """The mean over the columns that have labels."""
    hits, counts = right.sum(axis=0), (labels != BLANK).sum(axis=0)
    return float(np.mean(hits[counts > 0] / counts[counts > 0])) if counts.any() else 0.0


def column_figures(
    columns: Sequence[Column],
    answers: Answers,
    labels: Int[np.ndarray, "images columns"],
    kinds: Kinds,
) -> dict[str, Any]:
    """In percent; None where no image can give it."""
    right, has_label = answers.right(columns, labels), is_labelled(labels)
    errors = map(_error, answers.probabilities.T, right.T, has_label.T)

    def accuracies(target: int, rows: Bool[np.ndarray, " images"]) -> dict[str, float]:
        among = {"accuracy": rows} | {name: rows & images for name, images in kinds.items()}
        return {name: share_of(right[images, target]) for name, images in among.items()}

    whole = accuracies(0, has_label.sum(axis=1) > 0)
    whole |= {
        "hm": float(harmonic_mean(whole["seen"], whole["unseen"])),
        "ece": next(errors),
        "column_accuracy": column_accuracy(right[:, 1:], labels),
    }
    each = {}
    for index, (column, rows) in enumerate(zip(columns, has_label.T[1:], strict=True)):
        exact = share_of((answers.likeliest_cells == labels)[rows, index])
        each[column.name] = _in_percent(
            **accuracies(1 + index, rows), exact=exact, ece=next(errors)
        )
    return {"deployed": _in_percent(**whole), "columns": each}


def accepted_figures(
    accepted: Bool[np.ndarray, " images"],
    right: Bool[np.ndarray, " images"],
    among: Kinds,
    expected: float,
) -> dict[str, float | None]:
    """Returns the coverage and the precision among some images, after each one's prefix."""
    figures = {"expected_coverage": expected}
    for prefix, images in among.items():
        figures[f"{prefix}coverage"] = share_of(accepted[images])
        figures[f"{prefix}precision"] = share_of(right[accepted & images])
    return _in_percent(**figures)


def over_seeds(seeds: Sequence[Any], spread: bool = False) -> Any:
    """The mean of each figure, or its sample standard deviation."""
    if isinstance(seeds[0], Mapping):
        return {key: over_seeds([seed[key] for seed in seeds], spread) for key in seeds[0]}
    if None in seeds or (spread and len(seeds) < 2):
        return None
    return float(np.std(seeds, ddof=1) if spread else np.mean(seeds))


def _error(
    probabilities: Float[np.ndarray, " images"],
    right: Bool[np.ndarray, " images"],
    rows: Bool[np.ndarray, " images"],
) -> float:
    return reliability(probabilities[rows], right[rows]).error if rows.any() else np.nan


def _in_percent(**shares: float) -> dict[str, float | None]:
    return {name: percent(share) for name, share in shares.items()}
