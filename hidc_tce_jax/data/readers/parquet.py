"""Reads a Parquet file as a table."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from etils import epath

from feature_extraction.common.errors import InputError, first_line
from feature_extraction.common.folders import BinaryFile
from hidc_tce_jax.data import limits
from hidc_tce_jax.data.readers.columns import ColumnTable
from hidc_tce_jax.settings import DataSettings

PARQUET_MARK = b"PAR1"
_ROWS_AT_ONCE = 4096  # A column of images is then never held twice.


class ParquetTable(ColumnTable):
    def __init__(self, path: epath.Path, settings: DataSettings) -> None:
        import pyarrow.parquet  # It is slow to import, and seldom needed.

        limits.check_table_size(path, path.stat().length)
        with _open(path) as file:
            self.metadata = pyarrow.parquet.read_metadata(file)
            schema = self.metadata.schema.to_arrow_schema()
        limits.check_row_count(path, self.metadata.num_rows)
        self.class_names = _class_names(schema)
        super().__init__(path, schema.names, self._column_values, settings)

    def read_arrow(self, titles: list[str] | None = None) -> Any:
        """Returns these columns, or all, as an Arrow table."""
        from pyarrow.parquet import ParquetFile

        # Spark's old timestamps reach the year 9999, which nanoseconds do not.
        unit = "ns" if b"ARROW:schema" in (self.metadata.metadata or ()) else "us"
        with _open(self.path) as file:
            reader = ParquetFile(file, metadata=self.metadata, coerce_int96_timestamp_unit=unit)
            return reader.read(titles)

    def _column_values(self, title: str) -> Iterator[Any]:
        column = self.read_arrow([title]).column(title)
        for start in range(0, len(column), _ROWS_AT_ONCE):
            for value in column.slice(start, _ROWS_AT_ONCE).to_pylist():
                yield self._class_name(title, value) if title in self.class_names else value

    def _class_name(self, title: str, value: Any) -> Any:
        if isinstance(value, list):
            return [self._class_name(title, item) for item in value]
        if value == -1:  # Hugging Face writes a missing label so.
            return None
        if not isinstance(value, int):
            return value
        if not 0 <= value < (count := len(self.class_names[title])):
            raise InputError(f"{self.path} has {value} in {title}, which has {count} class names.")
        return self.class_names[title][value]


@contextlib.contextmanager
def _open(path: epath.Path) -> Iterator[BinaryFile]:
    import pyarrow

    try:
        with path.open("rb") as file:
            yield file
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{path} is a damaged Parquet file ({first_line(error)}).") from error


def _class_names(schema: Any) -> dict[str, list[str]]:
    """Returns the names of each column that Hugging Face's metadata calls a ClassLabel."""
    class_names = {}
    with contextlib.suppress(KeyError, TypeError, ValueError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        for title, feature in features.items():
            # A list of labels is written in two ways.
            feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if feature.get("_type") == "ClassLabel" and feature.get("names"):
                class_names[title] = feature["names"]
    return class_names
