"""Reads a Parquet file as a table."""

import contextlib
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
            yield pyarrow.parquet.ParquetFile(file)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{path} is a damaged Parquet file ({first_line(error)}).") from error


def read_parquet(path: epath.Path, settings: DataSettings) -> Listing:
    limits.check_table_size(path, path.stat().length)
    with open_parquet(path) as file:
        limits.check_row_count(path, file.metadata.num_rows)
        titles = file.schema_arrow.names

    def values(title: str) -> Iterator[Any]:
        with open_parquet(path) as file:
            column = file.read([title]).column(title)
        for start in range(0, len(column), 4096):
            yield from column.slice(start, 4096).to_pylist()

    return read_columns(path, titles, values, settings, os.fspath(path.parent))
