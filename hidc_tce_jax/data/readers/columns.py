"""Reads typed columns, as Parquet files and DataFrames have them, as a table.

Everything after this wants image files, so images in memory are copied into the cache.
"""

import datetime
import decimal
import hashlib
import io
import json
from collections.abc import Callable, Container, Iterable
from typing import Any

import numpy as np
from etils import epath
from PIL import Image

from feature_extraction.common.cache_folder import cache_folder, keep_copy
from feature_extraction.images import check_image
from feature_extraction.in_memory import as_source, is_array, is_in_memory
from feature_extraction.pixels import Upright
from hidc_tce_jax.data.listing import Nested, NumberedRows, Table, Typed, list_cell
from hidc_tce_jax.data.readers.header import checked_header, column_roles, match_titles
from hidc_tce_jax.settings import DataSettings

ColumnValues = Callable[[str], Iterable[Any]]  # It returns the column that has a title.

_DIGITS_OF_A_TYPED_NUMBER = 12


class ColumnTable(Table):
    """The titles are row 0. A column is turned into text only if it is needed."""

    def __init__(
        self, path: epath.Path, titles: list[str], values: ColumnValues, settings: DataSettings
    ) -> None:
        roles, copies = column_roles(settings), cache_folder() / "images"
        self.path, self._values = path, values
        self.header = checked_header(path, match_titles(0, titles, roles), roles)
        images = values(titles[self.header.columns["image"]])
        self._image_paths = [_image_path(image, copies) for image in images]
        if all(image_path.startswith(str(copies)) for image_path in self._image_paths):
            self.image_folder = copies

    def read(self) -> NumberedRows:
        return self._rows_with(self.header.columns.values())

    def whole_rows(self) -> NumberedRows:
        return self._rows_with(range(len(self.header.titles)))

    def _rows_with(self, wanted: Container[int]) -> NumberedRows:
        blank = [""] * len(self._image_paths)
        columns = [
            map(as_text, self._values(title)) if column in wanted else blank
            for column, title in enumerate(self.header.titles)
        ]
        columns[self.header.columns["image"]] = self._image_paths
        yield 0, self.header.titles
        yield from enumerate(map(list, zip(*columns, strict=True)), start=1)


def as_text(value: Any) -> str:
    """Returns a value as the cell that a file's reader would give for it."""
    if isinstance(value, str):
        return value
    if isinstance(value, dict):
        return Nested(json.dumps(value, ensure_ascii=False, default=as_text)) if value else ""
    if isinstance(value, list | tuple | set) or is_array(value, (1,)):
        return list_cell(map(as_text, value))
    if isinstance(value, float | np.floating):
        return "" if np.isnan(value) else Typed(text := _intended_digits(value), float(text))
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, int | decimal.Decimal | datetime.date):
        return Typed(str(value), value)
    return "" if value is None else str(value)


def _intended_digits(number: Any) -> str:
    """Returns the digits that were meant: 4 for 4.0, and 6.1 for a float32's 6.099999904632568."""
    if float(number).is_integer():  # pandas turns whole numbers with gaps into floats.
        return f"{number:.0f}"
    with np.errstate(over="ignore"):
        single = np.float32(number)
    is_widened = len(str(number)) > _DIGITS_OF_A_TYPED_NUMBER and float(single) == number
    return str(single if is_widened else number)


def _image_path(value: Any, copies: epath.Path) -> str:
    """Returns the path in an image column's cell. An image itself is first written to `copies`."""
    if isinstance(value, dict) and value.keys() == {"bytes", "path"}:  # It is Hugging Face's form.
        value = value["bytes"] or value["path"]
    if isinstance(value, list | tuple):
        return list_cell(_image_path(photo, copies) for photo in value)
    if not is_in_memory(value):
        return as_text(value)
    _, source = as_source(value)
    if isinstance(source, epath.Path):
        return str(source)
    content = _as_png(source) if isinstance(source, Image.Image) else source
    path = copies / hashlib.sha256(content).hexdigest()[:32]
    keep_copy(path, content)
    return str(path)


def _as_png(image: Image.Image) -> bytes:
    if check_image(image):
        return b""  # It cannot be decoded, and the audit will name the empty file's row.
    upright, buffer = Upright(image, srgb=True), io.BytesIO()
    upright.resize(upright.size, Image.Resampling.NEAREST).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()
