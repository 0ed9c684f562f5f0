"""What one seed answers for each image, and the counts that a report shows of those answers."""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from hidc_tce_jax.data.labels import BLANK, Column, distinct
from hidc_tce_jax.evaluation.answers import Answers, is_labelled

Combination = tuple[str, ...]  # It has the text of one cell for each column.


class Judged(NamedTuple):
    """The answers for one target, on the images that have a label for it."""

    probabilities: Float[np.ndarray, " images"]
    is_right: Bool[np.ndarray, " images"]


class CombinationCount(NamedTuple):
    combination: Combination
    is_seen: bool
    right: int
    images: int

    @property
    def accuracy(self) -> float:
        return self.right / self.images


class Mistake(NamedTuple):
    truth: CombinationCount
    predicted: Combination
    times: int


class ValueCount(NamedTuple):
    """How many labelled images have a value in their label, in their answer, and in both."""

    value: str
    labelled: int
    answered: int
    both: int


class Confusion(NamedTuple):
    """A row for each true value, a column for each answered one, and a last for all others."""

    values: list[str]
    counts: Int[np.ndarray, "shown columns"]
    left_out: int


class Suspect(NamedTuple):
    """A cell that lacks the value that the model answers."""

    image: str
    column: str
    label: str
    suggested: str
    probability: float


@dataclasses.dataclass(frozen=True)
class Outcomes:
    columns: Sequence[Column]
    files: list[str]
    labels: Int[np.ndarray, "images columns"]
    kinds: Mapping[str, Bool[np.ndarray, " images"]]  # An image is seen, unseen or partial.
    answers: Answers

    @functools.cached_property
    def is_right(self) -> Bool[np.ndarray, "images targets"]:
        """Says whether the whole combination is right, and then whether each column is."""
        return self.answers.right(self.columns, self.labels)

    def text(self, cells: Int[np.ndarray, " columns"]) -> Combination:
        return tuple(map(";".join, map(Column.words, self.columns, cells.tolist())))

    @property
    def judged(self) -> list[Judged]:
        """Returns the answers for the whole combination, and then those for each column."""
        return [
            Judged(self.answers.probabilities[rows, target], self.is_right[rows, target])
            for target, rows in enumerate(is_labelled(self.labels).T)
        ]

    def sample_size(self, target: int, metric: str) -> int:
        """Counts the images that a target's figure rests on."""
        has_label = is_labelled(self.labels)
        is_lenient = not target and metric != "ece"  # A combination is judged by any of its cells.
        rows = has_label.any(axis=1) if is_lenient else has_label[:, target]
        return int((rows & self.kinds.get(metric, True)).sum())

    def coverage(
        self, target: int, is_accepted: Bool[np.ndarray, "images targets"]
    ) -> tuple[int, ...]:
        """Counts a target's labelled images, the accepted ones, and the right ones of those."""
        rows = is_labelled(self.labels)[:, target]
        accepted = rows & is_accepted[:, target]
        return tuple(int(x.sum()) for x in (rows, accepted, accepted & self.is_right[:, target]))

    def by_combination(self) -> dict[Combination, CombinationCount]:
        """Counts the images of each combination that has some, in the vocabulary's order."""
        rows_by_cells = collections.defaultdict(list)
        for row in np.flatnonzero(~self.kinds["partial"]):
            rows_by_cells[tuple(self.labels[row])].append(row)
        counts = {}
        for cells, rows in sorted(rows_by_cells.items()):
            combination, is_seen = self.text(np.array(cells)), bool(self.kinds["seen"][rows[0]])
            right = int(self.is_right[rows, 0].sum())
            counts[combination] = CombinationCount(combination, is_seen, right, len(rows))
        return counts

    def unseen_combinations(self) -> list[Combination]:
        return list(map(self.text, distinct(self.labels[self.kinds["unseen"]])))

    def mistakes(self, most: int) -> list[Mistake]:
        """Returns the commonest confusions of whole combinations."""
        rows = np.flatnonzero(~self.is_right[:, 0] & ~self.kinds["partial"])
        times = collections.Counter(
            (self.text(self.labels[row]), self.text(self.answers.cells[row])) for row in rows
        )
        commonest = sorted(times, key=lambda mistake: (-times[mistake], mistake))[:most]
        counts = self.by_combination()
        return [Mistake(counts[true], answer, times[true, answer]) for true, answer in commonest]

    def by_value(self, column_index: int) -> list[ValueCount]:
        """Counts each of a column's values, with the commonest label first."""
        column, rows = self.columns[column_index], self.labels[:, column_index] != BLANK
        # Where a cell may have several values, the answer is the likeliest set of them.
        cells = self.answers.likeliest_cells if column.sets else self.answers.values
        true, answered = self.labels[rows, column_index], cells[rows, column_index]
        shared_values = [
            value
            for true_cell, answered_cell in zip(true, answered, strict=True)
            for value in set(column.cells[true_cell]) & set(column.cells[answered_cell])
        ]
        counts = (column.counts(cells) for cells in (true, answered, np.array(shared_values, int)))
        return sorted(map(ValueCount, column.values, *counts), key=lambda count: -count.labelled)

    def confusion(self, column_index: int, most: int) -> Confusion:
        """Counts the images with one true value. It shows the values of the commonest mistakes."""
        values, true = self.columns[column_index].values, self.labels[:, column_index]
        rows = (true != BLANK) & (true < len(values))
        true_and_answered = np.column_stack([true, self.answers.values[:, column_index]])[rows]
        entries, times = np.unique(true_and_answered, axis=0, return_counts=True)

        worst_first = entries[np.lexsort((-times, entries[:, 0] == entries[:, 1]))]
        ranked = dict.fromkeys([*worst_first.ravel().tolist(), *range(len(values))])
        shown = sorted(list(ranked)[:most])
        positions = np.full(len(values), len(shown))
        positions[shown] = np.arange(len(shown))
        counts = np.zeros((len(shown) + 1, len(shown) + 1), int)
        np.add.at(counts, tuple(positions[entries].T), times)
        return Confusion([values[index] for index in shown], counts[:-1], len(values) - len(shown))

    def by_wrong_columns(self, most_columns: int) -> dict[str, list[int]]:
        """Groups the images by the columns that their answer gets wrong, in a random order."""
        is_wrong = (self.answers.cells != self.labels) & (self.labels != BLANK)
        wrong_columns = is_wrong.sum(axis=1)
        groups = {"All right": wrong_columns == 0}
        for index, column in enumerate(self.columns[:most_columns]):
            groups[f"Only {column.name} wrong"] = is_wrong[:, index] & (wrong_columns == 1)
        groups["More than one wrong"] = wrong_columns > 1
        order = np.random.RandomState(0).permutation(len(self.files))
        return {title: order[rows[order]].tolist() for title, rows in groups.items() if rows.any()}

    def suspects(self, most: int) -> list[Suspect]:
        """Returns the wrong answers for single columns that the model is surest of."""
        probabilities = self.answers.probabilities[:, 1:]
        is_wrong = ~self.is_right[:, 1:] & (self.labels != BLANK)
        order = np.argsort(-probabilities[is_wrong], kind="stable")
        return [
            Suspect(
                image=self.files[row],
                column=self.columns[index].name,
                label=self.text(self.labels[row])[index],
                suggested=self.columns[index].values[self.answers.values[row, index]],
                probability=float(probabilities[row, index]),
            )
            for row, index in np.argwhere(is_wrong)[order[:most]]
        ]
