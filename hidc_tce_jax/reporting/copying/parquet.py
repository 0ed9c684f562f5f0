"""Copies of a Parquet file, with its types, metadata, compression and row groups."""

import io
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet
from etils import epath

from hidc_tce_jax.data.listing import Nested, Table
from hidc_tce_jax.data.names import fold
from hidc_tce_jax.data.readers.dataframe import as_text
from hidc_tce_jax.data.readers.parquet import class_names, open_parquet
from hidc_tce_jax.reporting.copying.table_copy import Changes, TableCopy

_CODECS = {"UNCOMPRESSED": "NONE", "LZ4_RAW": "LZ4"}  # The writer's names for them.


class ParquetCopy(TableCopy):
    def __init__(self, source: epath.Path, table: Table) -> None:
        super().__init__(source, table)
        with open_parquet(source) as file:
            self._data, self._stored = file.read(), file.metadata
        self._classes = class_names(self._data.schema)

    def check(self, column: int, values: Sequence[str]) -> None:
        field = self._field(column)
        # An ordered category has no place for a new value.
        is_closed = getattr(field.type, "ordered", False) or any(
            key.startswith(b"_PL_ENUM") for key in field.metadata or ()
        )
        known = {x for chunk in self._data[column].chunks if is_closed for x in chunk.dictionary}
        for value in values:
            try:
                stored = self._values(field, [value])
                if names := self._classes.get(field.name):
                    stored = pyarrow.array([names[index] for index in stored.to_pylist()])
                fits = fold(as_text(stored[0].as_py())) == fold(value)
            except (pyarrow.ArrowException, KeyError):
                fits = False
            if not fits or (is_closed and stored[0] not in known):
                kind = "class names" if field.name in self._classes else f"the type {field.type}"
                raise self.refusal(f"has {kind} in {field.name}, which cannot hold {value!r}")

    def _field(self, column: int) -> Any:
        """A column without a value may have no real type, and then becomes text."""
        field, cells = self._data.field(column), self._data[column]
        if pyarrow.types.is_null(_value_type(field.type)):
            is_list = _is_list(field.type)
            return field.with_type(pyarrow.list_(pyarrow.string()) if is_list else pyarrow.string())
        is_unused = pyarrow.types.is_float64(field.type) and cells.null_count == len(cells)
        is_label = column in self.table.labels
        return field.with_type(pyarrow.string()) if is_unused and is_label else field

    def _values(self, field: Any, texts: Sequence[str]) -> Any:
        kind = _value_type(field.type)
        if names := self._classes.get(field.name):
            numbers = {fold(name): number for number, name in enumerate(names)}
            return pyarrow.array([numbers[fold(text)] for text in texts], kind)
        plain = map(fold if pyarrow.types.is_integer(kind) else str, texts)  # 4.0 is 4.
        return pyarrow.array(list(plain), pyarrow.string()).cast(kind)

    def _filled(self, column: int, new: dict[int, str]) -> tuple[Any, Any]:
        """Returns the column's field and cells, with the `new` ones in their rows."""
        field, old = self._field(column), self._data[column]
        if field.type != old.type:
            old = pyarrow.chunked_array([pyarrow.array(old.to_pylist(), field.type)])
        if _is_list(field.type):
            lists = (cell.values if isinstance(cell, Nested) else [cell] for cell in new.values())
            added = pyarrow.array([self._values(field, x).to_pylist() for x in lists], field.type)
        else:
            added = pyarrow.array(self._values(field, list(new.values())).to_pylist(), field.type)
        order = np.arange(len(old))
        order[list(new)] = len(old) + np.arange(len(new))
        return field, pyarrow.concat_arrays([*old.chunks, added]).take(order)

    def content(self, changes: Changes) -> bytes:
        data, metadata = self._data, dict(self._stored.metadata or {})
        for column in sorted({column for new in changes.values() for column in new}):
            new = {n - 1: cells[column] for n, cells in changes.items() if n and column in cells}
            if column >= self._data.num_columns:
                numbers = [float(new[row]) if row in new else None for row in range(len(data))]
                data = data.append_column(changes[0][column], pyarrow.array(numbers, "float64"))
            elif new:
                data = data.set_column(column, *self._filled(column, new))
                if data.field(column).type != self._data.field(column).type:
                    _forget_pandas_type(metadata, data.field(column).name)
        metadata.pop(b"ARROW:schema", None)  # The writer adds the new one.
        return self._written(data.replace_schema_metadata(metadata or None))

    def _written(self, data: Any) -> bytes:
        groups = [self._stored.row_group(n) for n in range(self._stored.num_row_groups)]
        chunks = [groups[0].column(n) for n in range(groups[0].num_columns)]
        codecs = {
            one.path_in_schema: _CODECS.get(one.compression, one.compression) for one in chunks
        }
        usual = next(iter(codecs.values()))
        options = {
            "compression": usual
            if len(set(codecs.values())) == 1
            else dict.fromkeys(data.column_names, usual) | codecs,
            "use_deprecated_int96_timestamps": any(one.physical_type == "INT96" for one in chunks),
        }
        with pyarrow.parquet.ParquetWriter(
            buffer := io.BytesIO(), data.schema, **options
        ) as writer:
            start = 0
            for size in filter(None, (group.num_rows for group in groups)):
                writer.write_table(data.slice(start, size), row_group_size=size)
                start += size
        return buffer.getvalue()


def _is_list(kind: Any) -> bool:
    return hasattr(kind, "value_field")


def _value_type(kind: Any) -> Any:
    """Returns the type of one value, in a list or a dictionary or by itself."""
    return _value_type(kind.value_type) if hasattr(kind, "value_type") else kind


def _forget_pandas_type(metadata: dict[bytes, bytes], name: str) -> None:
    """Or pandas would try to read the new text as the column's old numbers."""
    if b"pandas" in metadata:
        described = json.loads(metadata[b"pandas"])
        for column in described["columns"]:
            if column.get("field_name") == name:
                column.update(pandas_type="object", numpy_type="object")
        metadata[b"pandas"] = json.dumps(described).encode()
