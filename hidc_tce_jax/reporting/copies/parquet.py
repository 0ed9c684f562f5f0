"""Copies of a Parquet file, with its types, metadata, compression and row groups."""

import io
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet

from hidc_tce_jax.data.listing import Nested
from hidc_tce_jax.data.names import fold
from hidc_tce_jax.data.readers.columns import as_text
from hidc_tce_jax.data.readers.parquet import ParquetTable
from hidc_tce_jax.reporting.copies.table_copy import Changes, TableCopy

_WRITERS_CODEC_NAMES = {"UNCOMPRESSED": "NONE", "LZ4_RAW": "LZ4"}


class ParquetCopy(TableCopy):
    def __init__(self, table: ParquetTable) -> None:
        super().__init__(table)
        self._data, self._footer = table.read_arrow(), table.metadata
        self._class_names = table.class_names

    def check(self, column: int, values: Sequence[str]) -> None:
        if column >= self.width:
            return
        field, chunks = self._field(column), self._data[column].chunks
        has_classes = field.name in self._class_names
        # An ordered category has no place for a new value, and neither has a Polars enum.
        is_enum = any(key.startswith(b"_PL_ENUM") for key in field.metadata or ())
        is_closed = is_enum or getattr(field.type, "ordered", False)
        categories = {value for chunk in chunks if is_closed for value in chunk.dictionary}
        for value in values:
            try:
                (stored,) = self._as_arrow(field, [value])
                fits = has_classes or fold(as_text(stored.as_py())) == fold(value)
            except (pyarrow.ArrowException, KeyError):
                fits = False
            if not fits or (is_closed and stored not in categories):
                kind = "class names" if has_classes else f"the type {field.type}"
                raise self.refusal(f"has {kind} in {field.name}, which cannot hold {value!r}")

    def _field(self, column: int) -> Any:
        """Returns a column's field. One without a value may have no real type, and becomes text."""
        field, cells = self._data.field(column), self._data[column]
        if pyarrow.types.is_null(_value_type(field.type)):
            is_list = _is_list(field.type)
            return field.with_type(pyarrow.list_(pyarrow.string()) if is_list else pyarrow.string())
        is_empty = pyarrow.types.is_float64(field.type) and cells.null_count == len(cells)
        is_label = column in self.header.labels
        return field.with_type(pyarrow.string()) if is_empty and is_label else field

    def _as_arrow(self, field: Any, texts: Sequence[str]) -> Any:
        value_type = _value_type(field.type)
        if names := self._class_names.get(field.name):
            numbers = {fold(name): number for number, name in enumerate(names)}
            return pyarrow.array([numbers[fold(text)] for text in texts], value_type)
        plain = map(fold if pyarrow.types.is_integer(value_type) else str, texts)  # 4.0 becomes 4.
        return pyarrow.array(list(plain), pyarrow.string()).cast(value_type)

    def _filled_column(self, column: int, new_cells: dict[int, str]) -> tuple[Any, Any]:
        """Returns the column's field and its cells, with the new ones in their rows."""
        field, old = self._field(column), self._data[column]
        if field.type != old.type:
            old = pyarrow.chunked_array([pyarrow.array(old.to_pylist(), field.type)])
        new_cells = dict(sorted(new_cells.items(), key=lambda item: not item[1]))  # Blanks go last.
        filled = list(filter(None, new_cells.values()))
        if _is_list(field.type):
            lists = (c.values if isinstance(c, Nested) else [c] for c in filled)
            values = [self._as_arrow(field, texts).to_pylist() for texts in lists]
        else:
            values = self._as_arrow(field, filled).to_pylist()
        values += [None] * (len(new_cells) - len(filled))
        joined = pyarrow.concat_arrays([*old.chunks, pyarrow.array(values, field.type)])
        order = np.arange(len(old))
        order[list(new_cells)] = len(old) + np.arange(len(new_cells))
        return field, joined.take(order)

    def content(self, changes: Changes) -> bytes:
        data, metadata = self._data, dict(self._footer.metadata or {})
        for column in sorted(set().union(*changes.values())):
            cells = {n - 1: row[column] for n, row in changes.items() if n and column in row}
            if column >= self.width:
                title = changes[0][column]
                added = pyarrow.array(
                    [cells.get(row) or None for row in range(len(data))], "string"
                )
                is_number = title.endswith("_probability")
                data = data.append_column(title, added.cast("float64") if is_number else added)
            else:
                data = data.set_column(column, *self._filled_column(column, cells))
                if data.field(column).type != self._data.field(column).type:
                    _forget_pandas_type(metadata, data.field(column).name)
        metadata.pop(b"ARROW:schema", None)  # The writer adds the new one.
        return self._write(data.replace_schema_metadata(metadata or None))

    def _write(self, data: Any) -> bytes:
        groups = [self._footer.row_group(n) for n in range(self._footer.num_row_groups)]
        chunks = [groups[0].column(n) for n in range(groups[0].num_columns)]
        codecs = {
            chunk.path_in_schema: _WRITERS_CODEC_NAMES.get(chunk.compression, chunk.compression)
            for chunk in chunks
        }
        compression: Any = next(iter(codecs.values()))
        if len(set(codecs.values())) > 1:
            compression = dict.fromkeys(data.column_names, compression) | codecs
        has_int96 = any(chunk.physical_type == "INT96" for chunk in chunks)
        buffer, start = io.BytesIO(), 0
        with pyarrow.parquet.ParquetWriter(
            buffer, data.schema, compression=compression, use_deprecated_int96_timestamps=has_int96
        ) as writer:
            for size in filter(None, (group.num_rows for group in groups)):
                writer.write_table(data.slice(start, size), row_group_size=size)
                start += size
        return buffer.getvalue()


def _is_list(arrow_type: Any) -> bool:
    return hasattr(arrow_type, "value_field")


def _value_type(arrow_type: Any) -> Any:
    """Returns the type of one value, in a list or a dictionary or by itself."""
    return _value_type(arrow_type.value_type) if hasattr(arrow_type, "value_type") else arrow_type


def _forget_pandas_type(metadata: dict[bytes, bytes], name: str) -> None:
    """Marks a column as text, since pandas would read it as the numbers that it once had."""
    if b"pandas" in metadata:
        description = json.loads(metadata[b"pandas"])
        for column in description["columns"]:
            if column.get("field_name") == name:
                column.update(pandas_type="object", numpy_type="object")
        metadata[b"pandas"] = json.dumps(description).encode()
