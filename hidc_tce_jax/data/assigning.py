"""Gives audited rows their split: the user's, an earlier run's, or a new one."""

import logging
import os
from typing import Literal

import numpy as np
from etils import epath

from feature_extraction.common.errors import InputError
from feature_extraction.common.folders import as_path, read_arrays
from hidc_tce_jax.data.growing_split import grow_split
from hidc_tce_jax.data.labels import SPLITS
from hidc_tce_jax.data.listing import Row
from hidc_tce_jax.data.splitting import make_split
from hidc_tce_jax.migrations import read_run_manifest
from hidc_tce_jax.settings import DataSettings

SplitBy = Literal["benchmark", "user", "us"]

_LOG = logging.getLogger(__name__)


def assign_splits(
    rows: list[Row], images: epath.Path, settings: DataSettings, are_pairs: bool
) -> tuple[list[Row], SplitBy]:
    rows = sorted(rows)  # So that the order of a table's rows changes nothing.
    split_by: SplitBy = "user" if any(row.split for row in rows) else "us"
    if settings.keep_split:
        rows = _as_in_run(rows, images, as_path(settings.keep_split))
    if not (new := sum(not row.split for row in rows)):
        return rows, split_by
    if new < len(rows):
        _LOG.warning("%d rows keep their split, and %d are given one.", len(rows) - new, new)
    else:
        _LOG.info("Made a split with seed %d.", settings.split_seed)
    if are_pairs and new == len(rows):
        sides = _split_pairs(rows, settings)
    else:
        sides = grow_split(rows, settings.split_seed, settings.unseen_share)
    return [row._replace(split=side) for row, side in zip(rows, sides, strict=True)], split_by


def _split_pairs(rows: list[Row], settings: DataSettings) -> list[str]:
    def numbered(names: list[str] | list[tuple[str, str]]) -> np.ndarray:
        numbers: dict[object, int] = {}
        return np.array([numbers.setdefault(name, len(numbers)) for name in names])

    labels = np.stack([numbered([row.labels[side] for row in rows]) for side in (0, 1)], 1)
    groups = numbered([(row.group, "" if row.group else row.image) for row in rows])
    sides = make_split(labels, groups, settings.unseen_share, settings.split_seed)
    return [SPLITS[side] for side in sides.tolist()]


def _as_in_run(rows: list[Row], images: epath.Path, run: epath.Path) -> list[Row]:
    """Images are known by their whole path, or else by the path that the table gives."""
    manifest = read_run_manifest(run)
    earlier: dict[str, str] = {}
    for split in manifest["pairs"]:
        if (path := run / f"data/{split}.npz").exists():
            earlier |= dict.fromkeys(read_arrays(path, ["files"])["files"].tolist(), split)
    then = manifest["images"] or ""
    whole = {os.path.normpath(os.path.join(then, name)): side for name, side in earlier.items()}
    found = [
        whole.get(os.path.normpath(os.path.join(images, row.image))) or earlier.get(row.image, "")
        for row in rows
    ]
    if not any(found):
        raise InputError(f"data.keep_split is {run}, which has none of these images.")
    # If the run does not list its training images, any other may be one, and must not be held out.
    rest = "" if "train" in earlier.values() else "train"
    return [
        row._replace(split=row.split or side or rest) for row, side in zip(rows, found, strict=True)
    ]
