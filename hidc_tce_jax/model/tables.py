"""Reads a new table as a model's own was read, to fill it or to score the model on it."""

import dataclasses
import filecmp
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
from etils import epath
from jaxtyping import Float

from feature_extraction.common.errors import InputError, suggest
from feature_extraction.common.folders import as_path, is_remote
from hidc_tce_jax.data.audit.cells import CellReader
from hidc_tce_jax.data.audit.findings import describe, name_row
from hidc_tce_jax.data.audit.image_files import find_paths
from hidc_tce_jax.data.listing import NO_COLUMN, Listing, Row
from hidc_tce_jax.model.features import features_of
from hidc_tce_jax.model.loaded_model import LoadedModel
from hidc_tce_jax.scoring.spec import ModelSpec
from hidc_tce_jax.settings import READING_KEYS, DataSettings

_LOG = logging.getLogger(__name__)


def table_settings(spec: ModelSpec, source: str, reading: Mapping[str, Any]) -> DataSettings:
    """Returns the training table's settings, but for those of `READING_KEYS` in `reading`."""
    if unknown := [key for key in reading if key not in READING_KEYS]:
        raise InputError(f"There is no option {unknown[0]}. {suggest(unknown[0], READING_KEYS)}")
    trained, names = spec.settings.data, spec.vocabulary.titles
    if spec.vocabulary.is_pairs:
        names = trained.attribute_column or names[0], trained.object_column or names[1]
    # Titles are matched without their punctuation, so a comma in one may go.
    columns = ",".join(name.replace(",", " ") for name in names)
    settings = DataSettings(
        root=source, columns=columns, split_column=NO_COLUMN, group_column=NO_COLUMN
    )
    kept: dict[str, Any] = {
        key: getattr(trained, key) for key in ("image_column", "separator", "blank_values")
    }
    kept |= {key: str(value) for key, value in reading.items() if value}
    return dataclasses.replace(settings, **kept)


def read_cells(
    listing: Listing, settings: DataSettings, skip_bad: bool
) -> dict[Row, list[list[str]]]:
    """Returns the values in each usable row's cells."""
    bad = [name_row(r, r.fault or "has no image") for r in listing.rows if r.fault or not r.image]
    if bad and not skip_bad:
        raise InputError(
            f"{listing.source} has rows that cannot be used. To go on without them, add "
            "--skip_bad_images.\n" + describe({"bad_rows": bad}, 10)
        )
    if notices := describe(listing.notices | {"bad_rows": bad}, 10):
        _LOG.warning("%s", notices)
    readers = [CellReader(title, settings) for title in listing.columns]
    return {
        row: [reader.values(text) for reader, text in zip(readers, row.labels, strict=True)]
        for row in listing.rows
        if row.image and not row.fault
    }


def row_images(
    loaded: LoadedModel, listing: Listing, rows: list[Row], settings: DataSettings, skip_bad: bool
) -> tuple[list[Row], Float[np.ndarray, "rows size"]]:
    """Returns the rows that were not skipped, and their images' features."""
    listed = [row.image for row in listing.rows]  # All of them, since they may claim one file.

    def below(folder: epath.Path, is_named: bool) -> list[epath.Path]:
        paths = find_paths(folder, listed, is_named)
        return [folder / paths[row.image] for row in rows]

    paths = below(listing.images, bool(settings.images))
    if not settings.images and (trained := loaded.trained.spec.settings.data.images):
        others = below(as_path(trained), True)
        paths = list(map(_either, paths, others))
    names = list(map(name_row, rows))
    named = list(zip(names, paths, strict=True))
    usable = features_of(named, loaded.backbones, skip_bad, keeps=True)
    by_name = dict(zip(names, rows, strict=True))
    return [by_name[name] for name in usable.files], usable.features


def _either(beside_table: epath.Path, as_in_training: epath.Path) -> epath.Path:
    """Chooses between a photo beside the table, and one in the folder that training named."""
    if not beside_table.is_file():
        return as_in_training
    is_local = not is_remote(beside_table) and not is_remote(as_in_training)
    if (
        is_local
        and as_in_training.is_file()
        and not filecmp.cmp(beside_table, as_in_training, False)
    ):
        raise InputError(
            f"The table could mean {beside_table} or {as_in_training}, which differ. "
            "Name the folder of its images with --images."
        )
    return beside_table
