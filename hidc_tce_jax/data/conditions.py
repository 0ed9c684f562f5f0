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
    """One for each column. A comma ends a value only where another `name=` follows it."""
    conditions: dict[str, Condition] = {}
    for part in re.split(r",(?=[^,=]+=)", text) if text.strip() else ():
        if not (found := re.fullmatch(r"([^=]*?[^=!\s])\s*(!?)=(.*)", part.strip(), re.DOTALL)):
            raise InputError(f"A condition is COLUMN=VALUE or COLUMN!=VALUE, not '{shown(part)}'.")
        column, is_negated, value = found.groups()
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
            values = set(map(fold, split_cell(cell, self._separator))) or {""}
            has_wanted = not self._wanted or bool(values & self._wanted)
            self._verdicts[cell] = has_wanted and not values & self._unwanted
        return self._verdicts[cell]

    def unmet(self) -> list[str]:
        """The named values that no cell had, which may be misspelt."""
        condition = self._condition
        met = {v for cell in self._verdicts for v in split_cell(cell, self._separator) or [""]}
        folded, some = set(map(fold, met)), sorted(map(shown, met - {""}))[:_MOST_SUGGESTED]
        return [
            f"{condition.column} is never '{value}'. {suggest(value, some) if some else ''}".strip()
            for value in condition.wanted + condition.unwanted
            if fold(value) not in folded
        ]
