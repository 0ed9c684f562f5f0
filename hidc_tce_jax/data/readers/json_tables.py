"""Reads JSON and JSON Lines as tables, in the shapes that programs export."""

import dataclasses
import functools
import io
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

from etils import epath

from feature_extraction.common.errors import InputError
from hidc_tce_jax.data import limits
from hidc_tce_jax.data.listing import Nested, NumberedRows, Table, Typed, list_cell
from hidc_tce_jax.data.names import fold
from hidc_tce_jax.data.readers.text_files import decode_lines


@dataclasses.dataclass(repr=False)
class JsonTable(Table):
    """The records' keys are the header, as row 0. Keys that differ only in case are one."""

    path: epath.Path
    content: bytes
    encoding: str
    records: list[Any] | None = None  # JSON Lines has none, since it is read line by line.
    name: str = ""
    is_rebuilt: bool = False  # Whether the file has another shape than a list of records.

    def read(self) -> NumberedRows:
        titles: dict[str, str] = {}
        for key, folded in self._folded_keys.items():
            titles.setdefault(folded, key)
        yield 0, list(titles.values())
        for number, record in self._numbered_records():
            given = (key for key in record if record[key] is not None)
            values = _record((self._folded_keys[key], record[key]) for key in given)
            yield number, [_as_text(values.get(folded)) for folded in titles]

    @functools.cached_property
    def _folded_keys(self) -> dict[str, str]:
        keys: dict[str, str] = {}
        for number, record in self._numbered_records():
            if not isinstance(record, dict):
                raise InputError(
                    f'{self.path}, row {number}: expected a record like {{"image": ...}}, '
                    "or a value for each column."
                )
            keys |= {key: fold(key) for key in record if key not in keys}
            if len(keys) > limits.JSON_KEYS:
                problem = f"more than {limits.JSON_KEYS} different keys"
                raise InputError(f"{self.path}, row {number}: {problem}.")
        return keys

    def _numbered_records(self) -> Iterator[tuple[int, Any]]:
        if self.records is not None:
            return enumerate(self.records, start=1)
        lines = enumerate(decode_lines(io.BytesIO(self.content), self.encoding), start=1)
        return ((n, _decode(self.path, line, n)) for n, line in lines if line.strip())


def json_tables(path: epath.Path, content: bytes, encoding: str) -> list[JsonTable]:
    """Returns the file's one table, or a table for each key that holds records."""
    table = functools.partial(JsonTable, path, content, encoding)
    lines = filter(None, map(str.strip, decode_lines(io.BytesIO(content), encoding)))
    first_line, second_line = next(lines, ""), next(lines, "")
    if not first_line or (second_line and first_line[0] == "{" and first_line[-1] == "}"):
        return [table()]
    document = _decode(path, "".join(decode_lines(io.BytesIO(content), encoding)))
    if not isinstance(document, dict):
        rows = document if isinstance(document, list) else [document]
        if rows and isinstance(rows[0], list):
            return [table(_records_of_rows(rows[0], rows[1:]), is_rebuilt=True)]
        return [table(rows)]
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        return [table(_records_of_rows(document["columns"], document["data"]), is_rebuilt=True)]
    lists = {key: value for key, value in document.items() if isinstance(value, list) and value}
    if keys := [key for key in lists if isinstance(lists[key][0], dict)]:
        return [table(lists[key], f"key {key}") for key in keys]
    if len(lists) == len(document) and len(set(map(len, lists.values()))) == 1:
        rows = list(zip(*lists.values(), strict=True))
        return [table(_records_of_rows(list(lists), rows), is_rebuilt=True)]
    if document and all(isinstance(value, dict) for value in document.values()):
        return [table(_records_of_indexed(document), is_rebuilt=True)]
    return [table([document])]


def _records_of_rows(titles: list[Any], rows: list[Any]) -> list[Any]:
    """Returns a record for each row. A row of another length gives None, which is refused later."""
    return [
        _record(zip(map(str, titles), row, strict=True))
        if isinstance(row, list | tuple) and len(row) == len(titles)
        else None
        for row in rows
    ]


def _records_of_indexed(document: dict[str, dict[str, Any]]) -> list[Any]:
    """Returns the records of pandas's two nested forms: rows of columns, or columns of rows."""
    inner_keys = list(dict.fromkeys(itertools.chain(*document.values())))
    # The row index is the level whose keys are numbers, or else the one that has more keys.
    outer, inner = ((all(map(str.isdecimal, keys)), len(keys)) for keys in (document, inner_keys))
    if outer > inner:
        return [{"index": index, **record} for index, record in document.items()]
    return [
        {"index": index} | {title: column.get(index) for title, column in document.items()}
        for index in inner_keys
    ]


def _record(items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Returns a dict that keeps both values of a repeated key, so that neither wins unnoticed."""
    record: dict[str, Any] = {}
    for key, value in items:
        record[key] = value if record.get(key, value) == value else [record[key], value]
    return record


def _number(text: str) -> Typed:
    return Typed(text, float(text))


# Numbers stay as they were written. pandas writes NaN for a missing value.
_DECODER = json.JSONDecoder(
    parse_int=_number, parse_float=_number, parse_constant=lambda _: None, object_pairs_hook=_record
)


def _decode(path: epath.Path, text: str, line: int | None = None) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        line, reason = line or error.lineno, error.msg
    except RecursionError:
        line, reason = line or 1, "nested too deeply"
    if reason == "Extra data":
        reason = "a second value begins. Put the records in one list, or each on one line"
    raise InputError(f"{path}, line {line} is not JSON: {reason}.")


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        return list_cell(map(_as_text, value))
    if isinstance(value, dict):
        return Nested(json.dumps(value, ensure_ascii=False))
    return Typed(json.dumps(value), value) if isinstance(value, bool) else value or ""
