"""Reads a pandas or Polars DataFrame, or images with their labels, as a table.

Everything after this wants image files, so images in memory are copied into the cache.
"""

import dataclasses
import datetime
import decimal
import hashlib
import io
import json
import os
from collections.abc import Callable, Container, Iterable, Mapping, Sized
from typing import Any

import numpy as np
from etils import epath
from PIL import Image

from feature_extraction.common.cache_folder import cache_folder, keep_copy
from feature_extraction.common.errors import InputError
from feature_extraction.common.folders import as_path
from feature_extraction.common.lists import split_names
from feature_extraction.images import check_image
from feature_extraction.in_memory import as_source, is_array, is_in_memory
from feature_extraction.pixels import Upright
from hidc_tce_jax.data.labels import PAIR_COLUMNS
from hidc_tce_jax.data.listing import Cells, Listing, Nested, Typed
from hidc_tce_jax.data.readers.header import column_names, find_header
from hidc_tce_jax.data.readers.table import read_rows
from hidc_tce_jax.data.readers.table_files import Readings
from hidc_tce_jax.settings import DataSettings

_DIGITS_OF_A_TYPED_NUMBER = 12


def is_dataframe(data: Any) -> bool:
    import narwhals  # Slow to import, and answering does without.

    return narwhals.dependencies.is_into_dataframe(data)


def read_dataframe(data: Any, settings: DataSettings) -> Listing:
    import narwhals

    try:
        frame = narwhals.from_native(data, eager_only=True)
    except narwhals.exceptions.DuplicateError as error:
        raise InputError("The DataFrame has two columns of one name. Rename one.") from error

    names = {str(name): name for name in frame.columns}

    def values(title: str) -> Iterable[Any]:
        column = frame.get_column(names[title])
        pairs = zip(column.to_list(), column.is_null().to_list(), strict=True)
        return (None if is_null else value for value, is_null in pairs)

    return read_columns(epath.Path("The DataFrame"), list(names), values, settings)


def read_labelled(images: Any, labels: Iterable[Any], settings: DataSettings) -> Listing:
    is_one = isinstance(images, str | os.PathLike) or is_in_memory(images)
    if (
        (is_one and not is_array(images))
        or is_dataframe(images)
        or not isinstance(images, Iterable)
    ):
        raise InputError("With labels, the data must be a list of images, one for each label.")
    images, rows = list(images), list(labels)
    titles = split_names(settings.columns) or PAIR_COLUMNS
    for number, row in enumerate(rows):
        if len(titles) == 1 and not isinstance(row, Mapping):
            rows[number] = [row]
        elif isinstance(row, Mapping) and settings.columns:
            rows[number] = [row.get(title) for title in titles]
        elif (
            isinstance(row, str | Mapping) or not isinstance(row, Sized) or len(row) != len(titles)
        ):
            raise InputError(f"A label must be ({', '.join(titles)}), not {row!r}.")
    if len(images) != len(rows) or not rows:
        raise InputError(f"There are {len(images)} images and {len(rows)} labels.")
    columns = dict(zip(["image", *titles], [images, *zip(*rows, strict=True)], strict=True))
    return read_columns(epath.Path("The list of images"), list(columns), columns.get, settings)


def read_columns(
    source: epath.Path,
    titles: list[str],
    values: Callable[[str], Any],
    settings: DataSettings,
    folder: str = ".",
) -> Listing:
    """`values` gives a column by its title. Rows count from 1."""
    only_header = Readings({"": lambda: ((0, titles) for _ in range(1))})
    _, header = find_header(source, only_header, column_names(settings))
    (image,) = header.matches["image"]
    paths = list(map(_image_path, values(titles[image])))

    def cells(wanted: Container[int | None]) -> Cells:
        columns = [
            paths
            if n == image
            else map(as_text, values(title))
            if n in wanted
            else [""] * len(paths)
            for n, title in enumerate(titles)
        ]
        yield 0, titles
        yield from enumerate(map(list, zip(*columns, strict=True)), start=1)

    is_copied = all(path.startswith(str(_copies())) for path in paths)
    images = _copies() if is_copied else as_path(settings.images or folder)
    # Only the columns that are used are converted.
    listing = read_rows(source, Readings({"": lambda: cells(header.columns)}), images, settings)
    assert listing.table
    table = listing.table._replace(read=lambda: cells(range(len(titles))), encoding="")
    return dataclasses.replace(listing, table=table)


def as_text(value: Any) -> str:
    """Returns a cell as the readers of files give it."""
    if isinstance(value, str):
        return value
    if isinstance(value, dict):
        return Nested(json.dumps(value, ensure_ascii=False, default=as_text)) if value else ""
    if isinstance(value, list | tuple | set) or is_array(value, (1,)):
        return Nested.of_list(map(as_text, value))
    if isinstance(value, float | np.floating):
        return "" if value != value else Typed(text := _shortest(value), float(text))
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, int | decimal.Decimal | datetime.date):
        return Typed(str(value), value)
    return "" if value is None else str(value)


def _shortest(number: Any) -> str:
    """Returns the digits that were meant: 4 for 4.0, and 6.1 for a float32's 6.099999904632568."""
    if float(number).is_integer():  # pandas turns whole numbers with gaps into floats.
        return f"{number:.0f}"
    with np.errstate(over="ignore"):
        is_widened = (
            len(str(number)) > _DIGITS_OF_A_TYPED_NUMBER and float(np.float32(number)) == number
        )
    return str(np.float32(number) if is_widened else number)


def _copies() -> epath.Path:
    return cache_folder() / "images"


def _image_path(value: Any) -> str:
    if isinstance(value, dict) and value.keys() == {"bytes", "path"}:  # Hugging Face's images.
        value = value["bytes"] or value["path"]
    if not is_in_memory(value):
        return as_text(value)
    _, source = as_source(value)
    if isinstance(source, epath.Path):
        return str(source)
    if isinstance(source, Image.Image):
        buffer = io.BytesIO()
        if not check_image(source):  # Else the audit names the empty file's row.
            upright = Upright(source, srgb=True)
            upright.resize(upright.size, Image.Resampling.NEAREST).save(
                buffer, "PNG", compress_level=1
            )
        source = buffer.getvalue()
    path = _copies() / hashlib.sha256(source).hexdigest()[:32]
    keep_copy(path, source)
    return str(path)
