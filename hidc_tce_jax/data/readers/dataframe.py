"""Lists a pandas or Polars DataFrame, or images with their labels, as a table."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

from etils import epath

from feature_extraction.common.errors import InputError
from feature_extraction.common.lists import split_names
from feature_extraction.in_memory import is_array, is_in_memory
from hidc_tce_jax.data.labels import PAIR_COLUMNS
from hidc_tce_jax.data.listing import Listing
from hidc_tce_jax.data.readers.columns import ColumnTable
from hidc_tce_jax.data.readers.table import list_table
from hidc_tce_jax.settings import DataSettings


def is_dataframe(data: Any) -> bool:
    import narwhals  # It is slow to import, and answering does without it.

    return narwhals.dependencies.is_into_dataframe(data)


def read_dataframe(data: Any, settings: DataSettings) -> Listing:
    import narwhals

    try:
        frame = narwhals.from_native(data, eager_only=True)
    except narwhals.exceptions.DuplicateError as error:
        raise InputError("The DataFrame has two columns of one name. Rename one.") from error
    names = {str(name): name for name in frame.columns}

    def values(title: str) -> Iterator[Any]:
        column = frame.get_column(names[title])
        for value, is_null in zip(column.to_list(), column.is_null().to_list(), strict=True):
            yield None if is_null else value

    table = ColumnTable(epath.Path("The DataFrame"), list(names), values, settings)
    return list_table(table, settings)


def read_labelled(images: Any, labels: Iterable[Any], settings: DataSettings) -> Listing:
    is_one_image = isinstance(images, str | os.PathLike) or is_in_memory(images)
    is_list = isinstance(images, Iterable) and not is_one_image and not is_dataframe(images)
    if not is_list and not is_array(images):
        raise InputError("With labels, the data must be a list of images, one for each label.")
    titles = split_names(settings.columns) or PAIR_COLUMNS
    images, rows = list(images), [_label_cells(label, titles, settings) for label in labels]
    if len(images) != len(rows) or not rows:
        raise InputError(f"There are {len(images)} images and {len(rows)} labels.")
    columns = dict(zip(["image", *titles], [images, *zip(*rows, strict=True)], strict=True))
    path = epath.Path("The list of images")
    return list_table(ColumnTable(path, list(columns), columns.__getitem__, settings), settings)


def _label_cells(label: Any, titles: Sequence[str], settings: DataSettings) -> Any:
    """Returns one image's label as a value for each column."""
    if isinstance(label, Mapping):
        if settings.columns:
            return [label.get(title) for title in titles]
    elif len(titles) == 1:
        return [label]
    elif isinstance(label, Sized) and not isinstance(label, str) and len(label) == len(titles):
        return label
    raise InputError(f"A label must be ({', '.join(titles)}), not {label!r}.")
