"""Turns label cells as they were typed into values with one spelling, and drops the rare ones."""

import collections
import functools
import operator
from collections.abc import Iterable, Mapping, Sequence

from feature_extraction.common.lists import split_names
from hidc_tce_jax.data import limits
from hidc_tce_jax.data.audit.findings import Findings
from hidc_tce_jax.data.audit.odd_labels import note_odd_labels
from hidc_tce_jax.data.labels import PAIR_COLUMNS, SEVERAL
from hidc_tce_jax.data.listing import Row
from hidc_tce_jax.data.names import fold, merge_spellings, separator_of, split_cell, tidy
from hidc_tce_jax.data.readers.decoding import UNDECODABLE
from hidc_tce_jax.settings import DataSettings


class CellReader:
    """For one column. It works on each different text once, however many rows have it."""

    def __init__(self, name: str, settings: DataSettings, title: str = "") -> None:
        self.name, self._settings = name, settings
        self._separator = separator_of(settings.separator, name, title)
        self._blanks = {"", *map(fold, split_names(settings.blank_values))}
        self.values = functools.cache(self._values)

    def _values(self, text: str) -> list[str]:
        if fold(text) in self._blanks:
            return []
        parts = split_cell(text, self._separator)
        return [value for value in parts if fold(value) not in self._blanks]

    def fault(self, text: str, needs_one: bool) -> str:
        values, name = self.values(text), self.name
        a_label = f"an {name}" if name in PAIR_COLUMNS else f"a value of {name}"
        if needs_one and len(set(map(fold, values))) != 1:
            why = (
                ", and this method takes one in each of two columns"
                if self._settings.columns
                else ""
            )
            return f"has several values for its {name}{why}" if values else f"has no {name}{why}"
        if len(values) > limits.VALUES_IN_A_CELL:
            return f"has more values of {name} than the limit of {limits.VALUES_IN_A_CELL}"
        for value in values:
            if len(value) > limits.LABEL_LENGTH:
                return f"has {a_label} longer than the limit of {limits.LABEL_LENGTH} characters"
            if UNDECODABLE in value:
                return f"has {a_label} with bytes of another encoding: {value!r}"
        return ""

    def spell(self, texts: Iterable[str], findings: Findings) -> dict[str, str]:
        """For each text, its cell: the sorted values, with `SEVERAL` between them."""
        rows = collections.Counter(texts)
        typed = _count_values({text: self.values(text) for text in rows}, rows)
        kind = f"{self.name}s" if self.name in PAIR_COLUMNS else f"values of {self.name}"
        merged = merge_spellings(typed, kind)
        cells = {text: sorted({merged[value] for value in self.values(text)}) for text in rows}
        note_odd_labels(self.name, _count_values(cells, rows), len(self._blanks) > 1, findings)
        return {text: SEVERAL.join(values) for text, values in cells.items()}


def respelt(rows: Iterable[Row], spellings: Sequence[Mapping[str, str]]) -> list[Row]:
    return [
        row._replace(labels=tuple(map(operator.getitem, spellings, row.labels))) for row in rows
    ]


def without_rare_labels(
    rows: list[Row],
    names: Sequence[str],
    settings: DataSettings,
    are_pairs: bool,
    findings: Findings,
) -> list[Row]:
    """A dropped label leaves a blank cell, but a pair loses its row, which may make others rare."""
    while settings.min_count > 1:
        changes = []
        for place, name in enumerate(names):
            counts = collections.Counter(row.labels[place] for row in rows)
            cells = {text: text.split(SEVERAL) for text in counts if text}
            sizes = _count_values(cells, counts)
            wanted = tidy(settings.merge_rare)
            other = next((value for value in sizes if fold(value) == fold(wanted)), wanted)
            rare = {v for v, size in sizes.items() if size < settings.min_count and v != other}
            fate = f"merged into {other!r}" if other else "dropped"
            named = (f"{name} {value!r} ({sizes[value]}), {fate}" for value in sorted(rare))
            findings.add("rare_labels", named, is_fault=False)
            kept = {text: {other if v in rare else v for v in cells[text]} - {""} for text in cells}
            changes.append({"": ""} | {text: SEVERAL.join(sorted(kept[text])) for text in kept})
        count = len(rows)
        rows = [row for row in respelt(rows, changes) if not are_pairs or all(row.labels)]
        if len(rows) == count:
            break
    return rows


def _count_values(cells: Mapping[str, list[str]], rows: Mapping[str, int]) -> dict[str, int]:
    counts: collections.Counter[str] = collections.Counter()
    for text, values in cells.items():
        for value in values:
            counts[value] += rows[text]
    return counts
