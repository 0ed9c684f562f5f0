"""All that a report needs to know of a run on many columns."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from hidc_tce_jax.data.labels import BLANK, Column
from hidc_tce_jax.evaluation.answers import Answers
from hidc_tce_jax.reporting.page.exports import METRICS_MARK, PREDICTIONS_MARK
from hidc_tce_jax.reporting.page.outcomes import Confusion, confusion
from hidc_tce_jax.reporting.page.run_report import RunBasics
from hidc_tce_jax.reporting.tables import Cell

FIGURES = ("accuracy", "seen", "unseen", "partial", "exact", "ece", "new_pairs")


class ValueCount(NamedTuple):
    value: str
    images: int  # Whose cell has it.
    found: int  # Of those, where the likeliest cell has it too.
    answered: int  # Of all labelled images, where the likeliest cell has it.


class Doubt(NamedTuple):
    """A cell that has none of the values that the model answers."""

    image: str
    column: str
    label: str
    suggested: str
    probability: float


@dataclasses.dataclass(frozen=True)
class ColumnReport(RunBasics):
    columns: Sequence[Column]
    files: list[str]
    labels: Int[np.ndarray, "images columns"]
    answers: Answers
    is_unseen: Bool[np.ndarray, " images"]

    def by_value(self, place: int) -> list[ValueCount]:
        """The commonest first."""
        column, rows = self.columns[place], self.labels[:, place] != BLANK
        true, said = self.labels[rows, place], self.answers.likeliest_cells[rows, place]
        both = [
            v
            for t, s in zip(true, said, strict=True)
            for v in {*column.cells[t]} & {*column.cells[s]}
        ]
        counts = column.counts(true), column.counts(np.array(both, int)), column.counts(said)
        found = map(ValueCount, column.values, *(one.tolist() for one in counts))
        return sorted(found, key=lambda one: -one.images)

    def confusion(self, place: int, most: int) -> Confusion:
        """Of the images whose cell has one value."""
        values, true = self.columns[place].values, self.labels[:, place]
        rows = (true != BLANK) & (true < len(values))
        return confusion(values, np.column_stack([true, self.answers.values[:, place]])[rows], most)

    def doubts(self, most: int) -> list[Doubt]:
        is_wrong = ~self.answers.right(self.columns, self.labels)[:, 1:] & (self.labels != BLANK)
        order = np.argsort(-self.answers.probabilities[:, 1:][is_wrong], kind="stable")
        return [
            Doubt(
                self.files[row],
                (column := self.columns[place]).name,
                ";".join(column.words(int(self.labels[row, place]))),
                column.values[self.answers.values[row, place]],
                float(self.answers.probabilities[row, 1 + place]),
            )
            for row, place in np.argwhere(is_wrong)[order[:most]].tolist()
        ]


def prediction_rows(runs: Sequence[ColumnReport]) -> Iterator[Sequence[Cell]]:
    """One for each image and column, so that runs with other columns fit one table."""
    yield *PREDICTIONS_MARK, "unseen", "column", "label", "predicted", "correct", "probability"
    for run in runs:
        about = run.name, run.seed["seed"], run.results["split"], run.seed["deployed_bias"]
        right = run.answers.right(run.columns, run.labels)[:, 1:]
        for (row, place), cell in np.ndenumerate(run.labels):
            column, at = run.columns[place], (row, place)
            truth = int(run.is_unseen[row]), column.name, ";".join(column.words(int(cell)))
            answer = (
                column.values[run.answers.values[at]],
                None if cell == BLANK else int(right[at]),
            )
            yield (
                *about,
                run.files[row],
                *truth,
                *answer,
                float(run.answers.probabilities[row, 1 + place]),
            )


def metric_rows(runs: Sequence[ColumnReport], *, for_print: bool) -> Iterator[Sequence[Cell]]:
    endings = [""] if for_print else ["", ".std"]
    yield *METRICS_MARK, "column", *(key + ending for key in FIGURES for ending in endings)
    for run in runs:
        results, std = run.results, run.results["std"]
        fingerprints = "/".join(run.fingerprints[part][:8] for part in ("labels", "features"))
        for name, means, spreads in [
            *((name, own, std["columns"][name]) for name, own in results["columns"].items()),
            ("all together", results["deployed"], std["deployed"]),
        ]:
            scores = [(means.get(key), spreads.get(key)) for key in FIGURES]
            printed = (" ± ".join(f"{x:.2f}" for x in score if x is not None) for score in scores)
            cells = printed if for_print else (x for score in scores for x in score)
            yield run.name, results["split"], fingerprints, run.settings.num_seeds, name, *cells
