"""Reads `data.root` with the reader for its kind."""

import dataclasses
from collections.abc import Iterable

from etils import epath

from feature_extraction.common.errors import InputError
from feature_extraction.common.folders import as_path
from feature_extraction.common.lists import split_names
from hidc_tce_jax.data.listing import NO_COLUMN, Listing
from hidc_tce_jax.data.readers.benchmark import is_benchmark, read_benchmark
from hidc_tce_jax.data.readers.header import NoColumnError
from hidc_tce_jax.data.readers.image_folders import read_image_folders
from hidc_tce_jax.data.readers.metadata_folders import find_metadata, read_metadata
from hidc_tce_jax.data.readers.table import read_table
from hidc_tce_jax.data.readers.tfds import is_tfds, read_tfds
from hidc_tce_jax.settings import DataSettings

_NEEDED_COLUMN_KEYS = ("image_column", "attribute_column", "object_column")
_TABLE_KEYS = ("sheet", "images", "download", "product_column", "where")


def read_listing(settings: DataSettings, known: Iterable[str] = ()) -> Listing:
    """Lists the data. A model's `known` first labels tell how folders are meant."""
    if not settings.root:
        raise InputError("This preset needs data. Add --config.data.root=FOLDER.")
    if is_tfds(settings.root):
        listing = noting_unused(read_tfds(settings), settings, *_TABLE_KEYS, "encoding")
    elif not (root := as_path(settings.root)).exists():
        raise InputError(f"{root} does not exist. Name a table, a folder of images or a benchmark.")
    elif not root.is_dir():
        listing = read_table(root, settings)
    elif is_benchmark(root):
        listing = _with_titles(read_benchmark(root, settings.split, settings.encoding), settings)
    else:
        listing = _read_folder(root, settings, known)
    if settings.split != "auto" and not any(row.split for row in listing.rows):
        raise InputError(
            f"{listing.source} lacks the published {settings.split} split. Unpack that beside the "
            "images (docs/data.md), or use the preset custom, which makes a split."
        )
    return listing


def _read_folder(root: epath.Path, settings: DataSettings, known: Iterable[str]) -> Listing:
    """Lists a folder by its metadata or, if that has no labels, by its subfolders' names."""
    metadata_error = None
    if tables := find_metadata(root):
        try:
            return noting_unused(read_metadata(root, tables, settings), settings, "images")
        except NoColumnError as error:
            if any(getattr(settings, key) for key in ("columns", *_NEEDED_COLUMN_KEYS)):
                raise
            metadata_error = error
    try:
        listing = read_image_folders(root, settings, known)
    except InputError as error:
        raise metadata_error or error from None
    columns = zip(*(row.labels for row in listing.rows), strict=True)
    if metadata_error and min((len(set(cells) - {""}) for cells in columns), default=0) < 2:
        raise metadata_error  # Folders such as batch_1 and batch_2 are no labels.
    return noting_unused(_with_titles(listing, settings), settings, "encoding")


def _with_titles(listing: Listing, settings: DataSettings) -> Listing:
    """Returns labels that came from no table, with the titles that `data.columns` gives them."""
    titles = split_names(settings.columns) or listing.columns
    if len(titles) != len(listing.columns):
        raise InputError(
            f"{listing.source} has two labels an image, and data.columns names {len(titles)}. "
            "Other numbers of columns need a table, or nested folders."
        )
    unused_keys = *_NEEDED_COLUMN_KEYS, "split_column", "group_column", *_TABLE_KEYS
    return noting_unused(dataclasses.replace(listing, columns=titles), settings, *unused_keys)


def noting_unused(listing: Listing, settings: DataSettings, *keys: str) -> Listing:
    """Returns the listing with a notice for each of these settings that the user has set."""
    unused = [f"data.{key}" for key in keys if getattr(settings, key) not in ("", 0, NO_COLUMN)]
    unused = listing.notices.get("unused_settings", []) + unused
    return dataclasses.replace(listing, notices=listing.notices | {"unused_settings": unused})
