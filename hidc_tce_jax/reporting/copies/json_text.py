"""Copies of JSON records. Numbers, escapes, spacing and key order stay as they were written."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from hidc_tce_jax.data.listing import Nested, Typed
from hidc_tce_jax.data.names import fold
from hidc_tce_jax.data.readers.json_tables import JsonTable
from hidc_tce_jax.reporting.copies.table_copy import Changes, Edit
from hidc_tce_jax.reporting.copies.text import TextCopy

_SPACE = re.compile(r"[\s\ufeff\x1a]*")
_LINE_START = re.compile(r"^|\r\n?|\n")
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str)


class _Member(NamedTuple):
    key: str  # It is empty in a list.
    indent: str  # The space before the key.
    colon: str  # The colon with its spaces.
    start: int  # Where the value starts.
    end: int


class JsonCopy(TextCopy):
    def __init__(self, table: JsonTable) -> None:
        super().__init__(table)
        if table.is_rebuilt:
            raise self.refusal("is no list of records")
        self._starts = self._record_starts(table)
        members = (member for start in self._starts.values() for member in self._members(start))
        self._list_keys = {fold(member.key) for member in members if self.text[member.start] == "["}
        # Escapes fit any encoding, and a file that has only ASCII may be meant to stay so.
        self._escapes = self.text.isascii() or not table.encoding.lower().startswith("utf")

    def _record_starts(self, table: JsonTable) -> dict[int, int]:
        """Returns where each record opens, by its row's number. In JSON Lines that is its line."""
        if table.records is None:
            lines = dict(enumerate((mark.end() for mark in _LINE_START.finditer(self.text)), 1))
            return {n: self._skip_space(lines[n]) for n, _ in table.rows() if n}
        start = self._skip_space(0)
        if table.name:
            start = next(m.start for m in self._members(start) if table.name == f"key {m.key}")
        if self.text[start] == "{":
            return {1: start}
        return {number: member.start for number, member in enumerate(self._members(start), start=1)}

    def _skip_space(self, position: int) -> int:
        space = _SPACE.match(self.text, position)
        return space.end() if space else position

    def _members(self, opening: int) -> Iterator[_Member]:
        """Yields the members of the object or list that opens at this position."""
        text, mark = self.text, opening  # The mark is the bracket, and then each comma.
        while text[mark] not in "]}" and text[start := self._skip_space(mark + 1)] not in "]}":
            key, indent, key_end = "", text[mark + 1 : start], start
            if text[opening] == "{":
                key, key_end = _DECODER.raw_decode(text, start)
                start = self._skip_space(self._skip_space(key_end) + 1)
            _, end = _DECODER.raw_decode(text, start)
            yield _Member(key, indent, text[key_end:start], start, end)
            mark = self._skip_space(end)

    def edits(self, changes: Changes) -> Iterator[Edit[str]]:
        titles = dict(enumerate(self.header.titles)) | changes[self.header.number]
        for number in sorted(changes.keys() & self._starts.keys()):
            members = list(self._members(self._starts[number]))
            by_key, last = {fold(member.key): member for member in members}, members[-1]
            edits, added = [], ""
            for column, cell in changes[number].items():
                key = fold(titles[column])
                value = self._as_list(cell) if key in self._list_keys else self._as_json(cell)
                value = value if cell else "null"
                if key in by_key:
                    edits.append((by_key[key].start, by_key[key].end, value))
                else:
                    added += f",{last.indent}{self._as_json(titles[column])}{last.colon}{value}"
            yield from sorted(edits)
            yield last.end, last.end, added

    def _as_json(self, text: str) -> str:
        is_literal = isinstance(text, Typed)  # It is a number, true or false.
        return text if is_literal else json.dumps(text, ensure_ascii=self._escapes)

    def _as_list(self, cell: str) -> str:
        values = cell.values if isinstance(cell, Nested) else [cell]
        return f"[{', '.join(map(self._as_json, values))}]"
