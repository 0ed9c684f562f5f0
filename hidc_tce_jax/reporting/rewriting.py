"""Copies a user's table with some cells changed. In its own format, the others stay as they are."""

import io
import json
import re
from collections.abc import Iterator
from typing import Any

from etils import epath

from feature_extraction.common.errors import InputError, first_line
from feature_extraction.common.folders import write_whole
from hidc_tce_jax.data.listing import Table
from hidc_tce_jax.data.names import fold
from hidc_tce_jax.data.readers.parquet import is_parquet, open_parquet
from hidc_tce_jax.reporting.tables import Cell, as_csv, write_table

# By row number and column: a label cell's values, a number, or a new column's title.
Changes = dict[int, dict[int, list[str] | float | str]]


def joiner(separator: str) -> str:
    """What goes between a cell's values: the first of the user's separators that is no space."""
    return (separator.strip() or separator or ";")[0]


def rewrite_table(
    source: epath.Path, table: Table, changes: Changes, separator: str, target: epath.Path
) -> None:
    def text(value: Any) -> Any:
        if not isinstance(value, list):
            return value
        return joiner(separator).join(value)

    texts = {n: {place: text(value) for place, value in own.items()} for n, own in changes.items()}
    if target.suffix.lower() != source.suffix.lower():
        write_table(target, _as_rows(table, texts))
        return
    if is_parquet(source):
        content = _parquet(source, table, changes, texts)
    elif table.way.startswith("sheet "):
        content = _workbook(source, table.way.removeprefix("sheet "), texts)
    else:
        old = source.read_bytes().decode(table.encoding, "surrogateescape")
        is_delimited = len(table.way) == 1
        new = (
            _delimited(old, table, texts)
            if is_delimited
            else _json(source, old, table, changes, texts)
        )
        try:
            content = new.encode(table.encoding, "surrogateescape")
        except UnicodeError as error:
            raise InputError(
                f"{source} is in {table.encoding}, which cannot hold an answer "
                f"({first_line(error)}). Name an --output of another kind, such as .xlsx."
            ) from error
    target.parent.mkdir(parents=True, exist_ok=True)
    write_whole(target, content)


def _as_rows(table: Table, texts: dict[int, dict[int, Any]]) -> Iterator[list[Cell]]:
    width = max(len(table.titles), 1 + max(texts[table.header_number]))
    for number, cells in table.read():
        if number >= table.header_number and any(cells):
            own = dict(enumerate(cells)) | texts.get(number, {})
            yield [own.get(place, "") for place in range(max(width, len(cells)))]


def _delimited(old: str, table: Table, texts: dict[int, dict[int, Any]]) -> str:
    """Cells are cut out and put back as they were typed, with their quotes and spaces."""
    sign, number, cells, lines = re.escape(table.way), 1, [], []
    width = max(len(table.titles), 1 + max(texts[table.header_number]))
    cell_pattern = rf'((?:[\ufeff ]*"(?:[^"]|"")*+")?[^{sign}\r\n]*)({sign}|\r\n?|\n|\Z)'
    for cell, end in re.findall(cell_pattern, old):
        cells.append(cell)
        if end == table.way:
            continue
        line_count = 1 + len(re.findall(r"\r\n?|\n", "".join(cells)))
        if number >= table.header_number and any(cells):
            cells += [""] * (width - len(cells))
            for place, value in texts.get(number, {}).items():
                cells[place] = as_csv([[value]], table.way).removesuffix("\r\n")
        lines.append(table.way.join(cells) + end)
        number, cells = number + line_count, []
    return "".join(lines)


def _workbook(source: epath.Path, title: str, texts: dict[int, dict[int, Any]]) -> bytes:
    import openpyxl  # Slow to import, and seldom needed.

    # Formulas become their values: saved again, they would read as blank until Excel opens them.
    book = openpyxl.load_workbook(io.BytesIO(source.read_bytes()), data_only=True)
    sheet = book[title]
    for merged in list(sheet.merged_cells.ranges):
        if any(column - 1 in texts.get(row, ()) for row, column in merged.cells):
            sheet.unmerge_cells(merged.coord)
    for number, own in texts.items():
        for place, value in own.items():
            cell = sheet.cell(number, place + 1, value)
            cell.data_type = "s" if isinstance(value, str) else "n"
    buffer = io.BytesIO()
    book.save(buffer)
    return buffer.getvalue()


def _parquet(
    source: epath.Path, table: Table, changes: Changes, texts: dict[int, dict[int, Any]]
) -> bytes:
    import pyarrow.parquet

    with open_parquet(source) as file:
        content = file.read()
    added = {place: t for place, t in texts[0].items() if place >= len(table.titles)}
    for _, title in sorted(added.items()):
        content = content.append_column(title, pyarrow.nulls(len(content), pyarrow.float64()))
    for place in {*table.labels, *texts[0]}:
        field, values = content.field(place), content.column(place).to_pylist()
        is_list = hasattr(field.type, "value_field")
        new = {
            n - 1: own[place]
            for n, own in (changes if is_list else texts).items()
            if n and place in own
        }
        if not new:
            continue
        try:
            typed = pyarrow.array(list(new.values()))
            if any(value not in (None, []) for value in values):  # Else its type means nothing.
                typed = typed.cast(
                    getattr(field.type, "value_type", field.type) if not is_list else field.type
                )
            else:
                field = field.with_type(typed.type)
            for row, value in zip(new, typed.to_pylist(), strict=True):
                values[row] = value
            content = content.set_column(place, field, pyarrow.array(values, field.type))
        except pyarrow.ArrowException as error:
            raise InputError(
                f"{source}: {field.name} has the type {field.type}, which cannot hold an answer "
                f"({first_line(error)}). Name an --output that ends in .csv."
            ) from error
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(content, buffer)
    return buffer.getvalue()


def _json(
    source: epath.Path, old: str, table: Table, changes: Changes, texts: dict[int, dict[int, Any]]
) -> str:
    old, document = old.lstrip("\ufeff"), None
    try:
        document = json.loads(old)
        listed = document[table.way.removeprefix("key ")] if table.way else document
        listed = [listed] if isinstance(listed, dict) and source.suffix != ".json" else listed
        records = dict(enumerate(listed, start=1))
    except json.JSONDecodeError:
        lines = enumerate(re.split(r"\r\n?|\n", old), start=1)
        records = {n: json.loads(line.lstrip("\ufeff")) for n, line in lines if line.strip()}
    if not all(isinstance(record, dict) for record in records.values()):
        raise InputError(f"{source} is no list of records. Name an --output that ends in .csv.")
    keys = {fold(key): key for record in records.values() for key in record}
    lists = {
        fold(k) for record in records.values() for k, v in record.items() if isinstance(v, list)
    }
    titles = dict(enumerate(table.titles)) | texts[0]
    for number, record in records.items():
        for place in changes.get(number, ()):
            title = fold(titles[place])
            key = next(
                (key for key in record if fold(key) == title), keys.get(title, titles[place])
            )
            record[key] = (changes if title in lists else texts)[number][place]
    parts = records.values() if document is None else [document]
    return "".join(json.dumps(part, ensure_ascii=False) + "\n" for part in parts)
