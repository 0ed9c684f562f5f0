"""Conditions on columns, as users write them: `Material=Suede,Closure=Zipper`."""

import dataclasses
import re

from feature_extraction.common.errors import InputError, shown, suggest
from hidc_tce_jax.data.names import fold, split_cell

_MOST_SUGGESTED = 30


@dataclasses.dataclass
class Condition:
    """A cell meets it if it has one of `wanted`, if there are any, and none of `unwanted`."""

    column: str
    wanted: list[str] = dataclasses.field(default_factory=list)
    unwanted: list[str] = dataclasses.field(default_factory=list)


def read_conditions(text: str) -> list[Condition]:
    """Returns a condition for each column. A comma ends a value only before another `name=`."""
    conditions: dict[str, Condition] = {}
    for part in re.split(r",(?=[^,=]+=)", text) if text.strip() else ():
        if not (match := re.fullmatch(r"([^=]*?[^=!\s])\s*(!?)=(.*)", part.strip(), re.DOTALL)):
            raise InputError(f"A condition is COLUMN=VALUE or COLUMN!=VALUE, not '{shown(part)}'.")
        column, is_negated, value = match.groups()
        condition = conditions.setdefault(fold(column), Condition(column))
        (condition.unwanted if is_negated else condition.wanted).append(value.strip())
    return list(conditions.values())


class CellFilter:
    """Tests a table's cells. An empty value stands for a blank cell."""

    def __init__(self, condition: Condition, separator: str) -> None:
        self._condition, self._separator = condition, separator
        self._wanted = set(map(fold, condition.wanted))
        self._unwanted = set(map(fold, condition.unwanted))
        self._verdicts: dict[str, bool] = {}

    def admits(self, cell: str) -> bool:
        if cell not in self._verdicts:
            values = set(map(fold, self._values(cell)))
            has_wanted = not self._wanted or bool(values & self._wanted)
            self._verdicts[cell] = has_wanted and not values & self._unwanted
        return self._verdicts[cell]

    def unmet(self) -> list[str]:
        """Returns a sentence for each named value that no cell had, since it may be misspelt."""
        seen = {value for cell in self._verdicts for value in self._values(cell)}
        folded, known = set(map(fold, seen)), sorted(map(shown, seen - {""}))[:_MOST_SUGGESTED]
        column, named = self._condition.column, self._condition.wanted + self._condition.unwanted
        return [
            f"{column} is never '{value}'." + (f" {suggest(value, known)}" if known else "")
            for value in named
            if fold(value) not in folded
        ]

    def _values(self, cell: str) -> list[str]:
        return split_cell(cell, self._separator) or [""]
