"""A JSON or JSON Lines file as numbered rows of text, in the shapes that programs export."""

import functools
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from etils import epath

from feature_extraction.common.errors import InputError
from hidc_tce_jax.data import limits
from hidc_tce_jax.data.listing import Cells, Nested, Reading, Typed
from hidc_tce_jax.data.names import fold

Lines = Callable[[], Iterator[str]]
Records = Callable[[], Iterable[tuple[int, Any]]]


def json_readings(path: epath.Path, lines: Lines) -> dict[str, Reading]:
    """By the key that holds the table, where a document has tables under keys."""
    start = list(itertools.islice(filter(str.strip, lines()), 2))
    if not start or (len(start) == 2 and start[0].strip()[0] + start[0].strip()[-1] == "{}"):
        return {"": functools.partial(_cells, path, lambda: _line_records(path, lines()))}
    tables = _tables(_decode(path, "".join(lines())))
    return {
        key: functools.partial(_cells, path, functools.partial(enumerate, records, 1))
        for key, records in tables.items()
    }


def _tables(document: Any) -> dict[str, list[Any]]:
    if not isinstance(document, dict):
        records = document if isinstance(document, list) else [document]
        has_header = bool(records) and isinstance(records[0], list)
        return {"": _named(records[0], records[1:]) if has_header else records}
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        return {"": _named(document["columns"], document["data"])}  # pandas's "split".
    lists = {key: value for key, value in document.items() if isinstance(value, list) and value}
    if wrapped := {key: value for key, value in lists.items() if isinstance(value[0], dict)}:
        return wrapped
    values = list(document.values())
    if values and len(lists) == len(values) and len(set(map(len, values))) == 1:
        return {"": _named(list(document), zip(*values, strict=True))}
    if not values or not all(isinstance(value, dict) for value in values):
        return {"": [document]}
    # pandas writes columns that are keyed by row, or rows that are keyed by column.
    inner = list(dict.fromkeys(itertools.chain(*values)))
    is_numbered = [all(map(str.isdecimal, keys)) for keys in (document, inner)]
    if (is_numbered[1], len(inner)) < (is_numbered[0], len(document)):
        return {"": [{"index": key, **row} for key, row in document.items()]}
    return {
        "": [
            {"index": key} | {c: column.get(key) for c, column in document.items()} for key in inner
        ]
    }


def _named(header: list[Any], rows: Iterable[Any]) -> list[Any]:
    """A row of another length than the header stays as it is, and is then refused."""
    return [
        _record(zip(map(str, header), row, strict=True))
        if isinstance(row, list | tuple) and len(row) == len(header)
        else [row]
        for row in rows
    ]


def _record(items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Keeps both values of a key that stands twice, so that neither wins unnoticed."""
    record: dict[str, Any] = {}
    for key, value in items:
        record[key] = [record[key], value] if record.get(key, value) != value else value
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
    except (ValueError, RecursionError) as error:
        where, reason = (
            line or getattr(error, "lineno", 1),
            getattr(error, "msg", "nested too deeply"),
        )
        if reason == "Extra data":
            reason = "a second value begins. Put the records in one list, or each on one line"
        raise InputError(f"{path}, line {where} is not JSON: {reason}.") from None


def _line_records(path: epath.Path, lines: Iterable[str]) -> Iterator[tuple[int, Any]]:
    return ((n, _decode(path, line, n)) for n, line in enumerate(lines, start=1) if line.strip())


def _cells(path: epath.Path, records: Records) -> Cells:
    """The records' keys become the header, as row 0."""
    keys: dict[str, str] = {}
    for number, record in records():
        if not isinstance(record, dict):
            raise InputError(
                f'{path}, row {number}: expected a record like {{"image": ...}}, '
                "or a value for each column."
            )
        keys |= {key: fold(key) for key in record if key not in keys}
        if len(keys) > limits.JSON_KEYS:
            raise InputError(f"{path}, row {number}: more than {limits.JSON_KEYS} different keys.")
    header = list(dict.fromkeys(keys.values()))
    first_spellings = {folded: key for key, folded in reversed(keys.items())}
    yield 0, [first_spellings[folded] for folded in header]
    for number, record in records():
        values = _record((keys[key], value) for key, value in record.items() if value is not None)
        yield number, [_text(values.get(key)) for key in header]


def _text(value: Any) -> str:
    if isinstance(value, list):
        return Nested.of_list(map(_text, value))
    if isinstance(value, dict):
        return Nested(json.dumps(value, ensure_ascii=False))
    return Typed(json.dumps(value), value) if isinstance(value, bool) else value or ""
