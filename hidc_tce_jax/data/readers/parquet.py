"""Reads a Parquet file as a table."""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any

from etils import epath

from feature_extraction.common.errors import InputError, first_line
from hidc_tce_jax.data import limits
from hidc_tce_jax.data.listing import Listing
from hidc_tce_jax.data.readers.dataframe import read_columns
from hidc_tce_jax.settings import DataSettings


def is_parquet(path: epath.Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


@contextlib.contextmanager
def open_parquet(path: epath.Path) -> Iterator[Any]:
    import pyarrow.parquet  # Slow to import, and seldom needed.

    try:
        with path.open("rb") as file:
            # Spark's old timestamps reach the year 9999, which nanoseconds do not.
            is_arrows = b"ARROW:schema" in (pyarrow.parquet.read_metadata(file).metadata or ())
            unit = "ns" if is_arrows else "us"
            yield pyarrow.parquet.ParquetFile(file, coerce_int96_timestamp_unit=unit)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{path} is a damaged Parquet file ({first_line(error)}).") from error


def class_names(schema: Any) -> dict[str, list[str]]:
    """Returns the names of each column that Hugging Face's metadata calls a ClassLabel."""
    classes = {}
    with contextlib.suppress(KeyError, TypeError, ValueError, AttributeError):
        for title, feature in json.loads(schema.metadata[b"huggingface"])["info"][
            "features"
        ].items():
            # A list of labels is written in two ways.
            feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if feature.get("_type") == "ClassLabel" and feature.get("names"):
                classes[title] = feature["names"]
    return classes


def _named(path: epath.Path, title: str, names: list[str], value: Any) -> Any:
    if isinstance(value, list):
        return [_named(path, title, names, one) for one in value]
    if not isinstance(value, int) or value == -1:  # That is how a missing label is written.
        return None if value == -1 else value
    if not 0 <= value < len(names):
        raise InputError(f"{path} has {value} in {title}, which has {len(names)} class names.")
    return names[value]


def read_parquet(path: epath.Path, settings: DataSettings) -> Listing:
    limits.check_table_size(path, path.stat().length)
    with open_parquet(path) as file:
        limits.check_row_count(path, file.metadata.num_rows)
        titles, classes = file.schema_arrow.names, class_names(file.schema_arrow)

    def values(title: str) -> Iterator[Any]:
        with open_parquet(path) as file:
            column = file.read([title]).column(title)
        for start in range(0, len(column), 4096):
            for value in column.slice(start, 4096).to_pylist():
                yield _named(path, title, classes[title], value) if title in classes else value

    return read_columns(path, titles, values, settings, os.fspath(path.parent))
