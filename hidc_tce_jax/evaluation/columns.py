"""The figures of a model of many columns. docs/columns.md defines them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from hidc_tce_jax.data.labels import BLANK, Column
from hidc_tce_jax.evaluation.curves import harmonic_mean
from hidc_tce_jax.evaluation.deployed import reliability
from hidc_tce_jax.evaluation.protocols import share_of
from hidc_tce_jax.evaluation.results import percent

COLUMN_ACCURACY = "deployed.column_accuracy"

Kinds = Mapping[str, Bool[np.ndarray, " images"]]


class Best(NamedTuple):
    """Each column's likeliest single value, and its likeliest whole cell."""

    values: Int[np.ndarray, "images columns"]
    value_probabilities: Float[np.ndarray, "images columns"]
    cells: Int[np.ndarray, "images columns"]
    cell_probabilities: Float[np.ndarray, "images columns"]

    @classmethod
    def of(cls, columns: Sequence[Column], by_cell: Sequence[Float[np.ndarray, "n _"]]) -> "Best":
        by_value = list(map(Column.by_value, columns, by_cell))
        return cls(
            *(
                np.stack([reduce(one, axis=1) for one in tables], axis=1)
                for tables in (by_value, by_cell)
                for reduce in (np.argmax, np.max)
            )
        )

    def has_value(
        self, columns: Sequence[Column], labels: Int[np.ndarray, "images columns"]
    ) -> Bool[np.ndarray, "images columns"]:
        """Whether the likeliest value is one of the true cell's."""
        right = self.values == labels
        for place, column in enumerate(columns):
            for row in np.flatnonzero(labels[:, place] >= len(column.values)):
                right[row, place] = self.values[row, place] in column.cells[labels[row, place]]
        return right


class Combinations(NamedTuple):
    """Each image's best."""

    cells: Int[np.ndarray, "images columns"]
    probabilities: Float[np.ndarray, " images"]
    is_unseen: Bool[np.ndarray, " images"]

    def right(self, labels: Int[np.ndarray, "images columns"]) -> Bool[np.ndarray, " images"]:
        """In every cell that is not blank."""
        return ((self.cells == labels) | (labels == BLANK)).all(axis=1)


def column_accuracy(
    columns: Sequence[Column], best: Best, labels: Int[np.ndarray, "images columns"]
) -> float:
    """The mean over the columns that have labels."""
    right, counts = best.has_value(columns, labels).sum(axis=0), (labels != BLANK).sum(axis=0)
    return float(np.mean(right[counts > 0] / counts[counts > 0])) if counts.any() else 0.0


def column_figures(
    columns: Sequence[Column],
    best: Best,
    combinations: Combinations,
    labels: Int[np.ndarray, "images columns"],
    kinds: Kinds,
) -> dict[str, Any]:
    """In percent; None where no image can give it."""
    right, is_labelled = combinations.right(labels), labels != BLANK
    is_judged = is_labelled.any(axis=1)
    whole = {name: share_of(right[images & is_judged]) for name, images in kinds.items()}
    whole = {"accuracy": share_of(right[is_judged]), **whole} | {
        "hm": float(harmonic_mean(whole["seen"], whole["unseen"])),
        "ece": _error(combinations.probabilities, right, ~kinds["partial"]),
        "column_accuracy": column_accuracy(columns, best, labels),
    }
    has_value, each = best.has_value(columns, labels).T, {}
    for place, (column, hits, rows) in enumerate(
        zip(columns, has_value, is_labelled.T, strict=True)
    ):
        each[column.name] = _in_percent(
            accuracy=share_of(hits[rows]),
            seen=share_of(hits[kinds["seen"]]),
            unseen=share_of(hits[kinds["unseen"]]),
            exact=share_of((best.cells == labels)[rows, place]),
            ece=_error(best.value_probabilities[:, place], hits, rows),
        )
    return {"deployed": _in_percent(**whole), "columns": each}


def accepted_figures(
    accepted: Bool[np.ndarray, " images"], right: Bool[np.ndarray, " images"], expected: float
) -> dict[str, float | None]:
    return _in_percent(
        expected_coverage=expected, coverage=share_of(accepted), precision=share_of(right[accepted])
    )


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
