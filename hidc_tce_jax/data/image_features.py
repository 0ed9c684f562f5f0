"""Gets one row of features for each labelled image: from a store or file, or by extraction."""

import hashlib
import logging
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import filelock
import numpy as np
from etils import epath
from jaxtyping import Float

from feature_extraction import Features, InputError, extract_features, load_features
from feature_extraction.errors import name_some
from feature_extraction.folders import as_path, cache_folder, is_remote
from feature_extraction.hub import is_hub_name
from feature_extraction.store import read_stamps, recipe_identity
from feature_extraction.weights import PAPERS_WEIGHTS, find_weights
from hidc_tce_jax.data.text import normalise

_LOG = logging.getLogger(__name__)
_COLUMNS_AT_ONCE = 32


class ImageFeatures(NamedTuple):
    values: Float[np.ndarray, "images size"]
    recipe: dict[str, Any] | None
    fingerprint: str


def get_features(images: epath.Path, files: list[str], source: str, weights: str) -> ImageFeatures:
    """Rows in the order of `files`. Without a `source`, they are extracted and kept in a cache."""
    if source:
        path = as_path(source)
        loaded = load_features(path)
        _check_weights(path, loaded, weights)
    else:
        path, loaded = _extract(images, files, weights or PAPERS_WEIGHTS)
    rows = _match_rows(path, loaded.files, files)
    values = _take_rows(loaded.features, rows)
    # A sum in float64 is finite only if all its terms are, and needs no second array.
    with np.errstate(invalid="ignore"):
        sums = values.sum(axis=1, dtype=np.float64)
    if len(broken := np.flatnonzero(~np.isfinite(sums))):
        names = name_some(files[row] for row in broken)
        raise InputError(f"{path} has NaN or infinite features for {names}. Extract them again.")
    if loaded.recipe is None:
        _LOG.info("Features: %s, which does not record its weights", path)
        return ImageFeatures(values, None, hashlib.sha256(values.data).hexdigest())

    _LOG.info("Features: %s, made with %s", path, loaded.recipe["weights"])
    stored = read_stamps(path)
    stamps = {name: stored[loaded.files[row]] for name, row in zip(files, rows, strict=True)}
    if not is_remote(images):
        present = (name for name in stamps if os.path.exists(images / name))
        if changed := [name for name in present if not stamps[name].matches(images / name)]:
            raise InputError(
                f"{path} is stale: {name_some(changed, 3)} changed after extraction. "
                "Run feature_extraction on it again; only those images are computed."
            )
    # By their inputs, not their values: extraction on another device differs by rounding.
    inputs = [recipe_identity(loaded.recipe), *(stamps[name].digest for name in files)]
    return ImageFeatures(
        values, loaded.recipe, hashlib.sha256("".join(inputs).encode()).hexdigest()
    )


def _extract(images: epath.Path, files: list[str], weights: str) -> tuple[epath.Path, Features]:
    if not images.is_dir():
        raise InputError(
            f"There is no folder {images}. Put the images there, or set data.features."
        )
    key = hashlib.sha256(os.fsencode(images) + find_weights(weights).sha256.encode()).hexdigest()
    store = cache_folder() / "features" / key[:16]
    store.parent.mkdir(parents=True, exist_ok=True)
    # Two runs on the same images share this store, so the second waits instead of failing.
    lock = filelock.FileLock(f"{store}.lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        _LOG.info("Waiting for another process to finish %s", store)
        lock.acquire()
    try:
        extract_features(images, store, weights=weights, files=files)
        return store, load_features(store)
    finally:
        lock.release()


def _check_weights(path: epath.Path, loaded: Features, weights: str) -> None:
    recipe = loaded.recipe
    if not weights or recipe is None:
        return
    # Two hub names can be compared without a download.
    if is_hub_name(weights) and is_hub_name(recipe["weights"]) and not as_path(weights).exists():
        is_same = weights == recipe["weights"]
    else:
        is_same = find_weights(weights).sha256 == recipe["weights_sha256"]
    if not is_same:
        raise InputError(
            f"{path} was made with {recipe['weights']}, but data.weights is {weights}. "
            "Leave out data.weights to use these features, or data.features to extract new ones."
        )


def _take_rows(
    features: Float[np.ndarray, "stored size"], rows: Sequence[int]
) -> Float[np.ndarray, "rows size"]:
    """features[rows]. If that is most of them, it overwrites `features` to save a second copy."""
    order = np.array(rows)
    if not len(features) / 2 < len(order) <= len(features):
        return features[order]
    for start in range(0, features.shape[1], _COLUMNS_AT_ONCE):
        columns = features[:, start : start + _COLUMNS_AT_ONCE]
        columns[: len(order)] = columns[order]
    return features[: len(order)]


def _match_rows(path: epath.Path, stored: Sequence[str], wanted: Sequence[str]) -> list[int]:
    """Matches whole paths, or else their ends: a cache may have been made from a parent folder."""
    whole = {name: row for row, name in enumerate(map(normalise, stored))}
    if all(normalise(name) in whole for name in wanted):
        return [whole[normalise(name)] for name in wanted]
    ends: dict[str, list[int]] = {}
    for row, name in enumerate(map(normalise, stored)):
        while name := name.partition("/")[2]:
            ends.setdefault(name, []).append(row)
    matches = [
        [whole[name]] if name in whole else ends.get(name, []) for name in map(normalise, wanted)
    ]
    if missing := [name for name, rows in zip(wanted, matches, strict=True) if not rows]:
        raise InputError(
            f"{path} has no features for {len(missing)} of {len(wanted)} images: "
            f"{name_some(missing, 3)}. Extract them from this data set's images folder."
        )
    for name, rows in zip(wanted, matches, strict=True):
        if len(rows) > 1:
            raise InputError(
                f"{path} has several rows that could be {name}: "
                f"{name_some(stored[row] for row in rows)}. Extract from the images folder alone."
            )
    return [rows[0] for rows in matches]
