"""Reads `data.root` with the reader for its kind."""

import dataclasses

from etils import epath

from feature_extraction.common.errors import InputError
from feature_extraction.common.folders import as_path
from feature_extraction.common.lists import split_names
from hidc_tce_jax.data.labels import PAIR_COLUMNS
from hidc_tce_jax.data.listing import NO_COLUMN, Listing
from hidc_tce_jax.data.readers.benchmark import is_benchmark, read_benchmark
from hidc_tce_jax.data.readers.header import PARTS, NoColumnError
from hidc_tce_jax.data.readers.image_folders import read_image_folders
from hidc_tce_jax.data.readers.metadata_folders import find_metadata, read_metadata
from hidc_tce_jax.data.readers.parquet import is_parquet, read_parquet
from hidc_tce_jax.data.readers.table import read_table
from hidc_tce_jax.data.readers.tfds import is_tfds, read_tfds
from hidc_tce_jax.settings import DataSettings

_COLUMN_KEYS = tuple(f"{part}_column" for part in PARTS)
_TABLE_KEYS = ("sheet", "images", "where")


def read_listing(settings: DataSettings) -> Listing:
    if not settings.root:
        raise InputError("This preset needs data. Add --config.data.root=FOLDER.")
    if is_tfds(settings.root):
        listing = noting_unused(read_tfds(settings), settings, *_TABLE_KEYS, "encoding")
    elif not (root := as_path(settings.root)).exists():
        raise InputError(f"{root} does not exist. Name a table, a folder of images or a benchmark.")
    elif not root.is_dir():
        listing = (read_parquet if is_parquet(root) else read_table)(root, settings)
    elif is_benchmark(root):
        listing = read_benchmark(root, settings.split, settings.encoding)
        listing = noting_unused(listing, settings, *_COLUMN_KEYS, *_TABLE_KEYS)
        listing = _naming_parts(listing, settings)
    else:
        listing = _read_folder(root, settings)
    if settings.split != "auto" and not any(row.split for row in listing.rows):
        raise InputError(
            f"{listing.source} lacks the published {settings.split} split. Unpack that beside the "
            "images (docs/data.md), or use the preset custom, which makes a split."
        )
    return listing


def _read_folder(root: epath.Path, settings: DataSettings) -> Listing:
    lacking = None
    if tables := find_metadata(root):
        try:
            return noting_unused(read_metadata(root, tables, settings), settings, "images")
        except NoColumnError as error:
            if settings.columns or any(getattr(settings, key) for key in _COLUMN_KEYS[:3]):
                raise
            lacking = error
    try:
        listing = read_image_folders(root)
    except InputError as error:
        raise lacking or error from None
    # Folders such as batch_1 and batch_2 are no labels.
    if (
        lacking
        and min(len({row.labels[side] for row in listing.rows} - {""}) for side in (0, 1)) < 2
    ):
        raise lacking
    listing = noting_unused(listing, settings, *_COLUMN_KEYS, *_TABLE_KEYS, "encoding")
    return _naming_parts(listing, settings)


def _naming_parts(listing: Listing, settings: DataSettings) -> Listing:
    """Folders have no titles, so `data.columns` may give them some."""
    names = split_names(settings.columns) or PAIR_COLUMNS
    if len(names) != 2:
        raise InputError(
            f"{listing.source} has two labels an image, and data.columns names {len(names)}. "
            "Other numbers of columns need a table."
        )
    return dataclasses.replace(listing, columns=names)


def noting_unused(listing: Listing, settings: DataSettings, *keys: str) -> Listing:
    unused = [f"data.{key}" for key in keys if getattr(settings, key) not in ("", 0, NO_COLUMN)]
    unused = listing.notices.get("unused_settings", []) + unused
    return dataclasses.replace(listing, notices=listing.notices | {"unused_settings": unused})
