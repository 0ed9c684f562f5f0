"""Copies of JSON records. Numbers, escapes, spacing and key order stay as they were written."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from etils import epath

from hidc_tce_jax.data.listing import Nested, Table, Typed
from hidc_tce_jax.data.names import fold
from hidc_tce_jax.reporting.copying.table_copy import Changes, Edit
from hidc_tce_jax.reporting.copying.text import TextCopy

_SPACE = re.compile(r"[\s\ufeff\x1a]*")
_LINE = re.compile(r"([^\r\n]*)(?:\r\n?|\n|\Z)")
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str)


class _Member(NamedTuple):
    key: str  # Empty in a list.
    gap: str  # The space before it.
    colon: str  # With its spaces.
    start: int  # Of its value.
    end: int


class JsonCopy(TextCopy):
    def __init__(self, source: epath.Path, table: Table) -> None:
        super().__init__(source, table)
        self._starts = self._record_starts()
        rows = sum(1 for _ in table.read()) - 1
        self._keys: dict[str, str] = {}  # By folded title, its first spelling.
        self._lists: set[str] = set()
        for start in self._starts.values():
            for member in self._members(start) if self.text[start] == "{" else ():
                self._keys.setdefault(fold(member.key), member.key)
                if self.text[member.start] == "[":
                    self._lists.add(fold(member.key))
        is_records = all(self.text[start] == "{" for start in self._starts.values())
        if (
            not is_records
            or len(self._starts) != rows
            or self._keys.keys() != set(map(fold, table.titles))
        ):
            raise self.refusal("is no list of records")
        # Escapes fit any encoding, and a file that has only ASCII may be meant to.
        self._escapes = self.text.isascii() or not table.encoding.lower().startswith("utf")

    def _record_starts(self) -> dict[int, int]:
        """By row number, which is the line in JSON Lines."""
        start = self._skip(0)
        if self._skip(_DECODER.raw_decode(self.text, start)[1]) < len(self.text):
            lines = enumerate(_LINE.finditer(self.text), start=1)
            return {n: at for n, line in lines if (at := self._skip(line.start())) < line.end(1)}
        if key := self.table.way.removeprefix("key "):
            start = next(member.start for member in self._members(start) if member.key == key)
        if self.text[start] == "{":
            return {1: start}
        return {number: member.start for number, member in enumerate(self._members(start), start=1)}

    def _skip(self, at: int) -> int:
        space = _SPACE.match(self.text, at)
        return space.end() if space else at

    def _members(self, start: int) -> Iterator[_Member]:
        """Of the object or list that opens at `start`."""
        text, before = self.text, start  # The bracket, and then each comma.
        while text[before] not in "]}" and text[at := self._skip(before + 1)] not in "]}":
            key, gap, key_end = "", text[before + 1 : at], at
            if text[start] == "{":
                key, key_end = _DECODER.raw_decode(text, at)
                at = self._skip(self._skip(key_end) + 1)
            end = _DECODER.raw_decode(text, at)[1]
            yield _Member(key, gap, text[key_end:at], at, end)
            before = self._skip(end)

    def edits(self, changes: Changes) -> Iterator[Edit[str]]:
        titles = dict(enumerate(self.table.titles)) | changes.get(0, {})
        for number, start in self._starts.items():
            new = {titles[column]: cell for column, cell in changes.get(number, {}).items()}
            members = list(self._members(start)) if new else []
            by_title = {fold(member.key): member for member in members}
            edits, added = [], ""
            for title, cell in new.items():
                value, last = self._value(fold(title), cell), members[-1]
                if member := by_title.get(fold(title)):
                    edits.append((member.start, member.end, value))
                else:
                    key = json.dumps(self._keys.get(fold(title), title), ensure_ascii=self._escapes)
                    added += f",{last.gap}{key}{last.colon}{value}"
            yield from sorted(edits)
            if added:
                yield members[-1].end, members[-1].end, added

    def _value(self, title: str, cell: str) -> str:
        def plain(value: str) -> str:
            is_literal = isinstance(value, Typed)  # A number, true or false.
            return value if is_literal else json.dumps(value, ensure_ascii=self._escapes)

        if title not in self._lists:
            return plain(cell)
        return f"[{', '.join(map(plain, cell.values if isinstance(cell, Nested) else [cell]))}]"
