"""Extracts features into the cache, for a run that is given none."""

import dataclasses
import hashlib
import logging
import os

import filelock
from etils import epath

from feature_extraction import InputError, extract_features, load_features
from feature_extraction.common.folders import cache_folder
from feature_extraction.common.lists import split_names, split_paths
from feature_extraction.recipes import Options, follow_recipe, make_recipe
from feature_extraction.store import choose_arrays
from feature_extraction.weights import PAPERS_WEIGHTS, find_weights
from hidc_tce_jax.data.image_features import Stored
from hidc_tce_jax.settings import DataSettings

Pass = tuple[str, Options]  # Over the images, with these weights.

_LOG = logging.getLogger(__name__)


def planned_passes(settings: DataSettings) -> list[Pass]:
    """Each of the weights in each view."""
    names = split_paths(settings.weights or settings.default_weights) or (PAPERS_WEIGHTS,)
    sides = settings.resolutions
    if settings.resolution or not sides:
        sides = (settings.resolution,) * len(names)
    if len(names) == 1 and len(set(sides)) == len(sides):
        names *= len(sides)
    if len(sides) != len(names):
        raise InputError(
            f"data.resolutions has {len(sides)} numbers, for {len(names)} weights. Give one for "
            "each, or one for all as data.resolution."
        )
    return [
        (
            weights,
            Options(view, side, settings.flip, split_names(settings.poolings), settings.draft),
        )
        for weights, side in zip(names, sides, strict=True)
        for view in split_names(settings.view) or [""]
    ]


def cached_store(images: epath.Path, weights: str, options: Options) -> epath.Path:
    # Without a draft, the key is the one that earlier releases gave.
    fields = dataclasses.astuple(options)[: None if options.draft else -1]
    changes = "" if options == Options() else repr(fields)
    key = hashlib.sha256(os.fsencode(images) + f"{find_weights(weights).sha256}{changes}".encode())
    return cache_folder() / "features" / key.hexdigest()[:16]


def extract_cached(images: epath.Path, files: list[str], settings: DataSettings) -> list[Stored]:
    if not images.is_dir():
        raise InputError(
            f"There is no folder {images}. Put the images there, or set data.features."
        )
    passes, arrays = planned_passes(settings), split_names(settings.arrays)
    if len(passes) > 1 or arrays not in (("features",), ("all",)):
        for name, options in passes:  # So that a mistake shows before the first long pass.
            weights = find_weights(name)
            choose_arrays(follow_recipe(make_recipe(weights, options), weights).sizes, arrays, name)
    return [_extract(images, files, *planned, settings) for planned in passes]


def _extract(
    images: epath.Path, files: list[str], weights: str, options: Options, settings: DataSettings
) -> Stored:
    store = cached_store(images, weights, options)
    store.parent.mkdir(parents=True, exist_ok=True)
    # Two runs on the same images share this store, so the second waits instead of failing.
    lock = filelock.FileLock(f"{store}.lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        _LOG.info("Waiting for another process to finish %s", store)
        lock.acquire()
    try:
        size = settings.extraction_batch_size or None
        extract_features(
            images, store, weights=weights, files=files, batch_size=size, **vars(options)
        )
        return Stored(store, load_features(store, array=settings.arrays))
    finally:
        lock.release()
