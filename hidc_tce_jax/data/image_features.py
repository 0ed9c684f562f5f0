"""One row of features for each labelled image, from the stores or files that the user gives."""

import collections
import dataclasses
import hashlib
import logging
import posixpath
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath
from jaxtyping import Bool, Float

from feature_extraction import Features, InputError, load_features
from feature_extraction.backbones.families import FAMILIES
from feature_extraction.common.errors import name_some, shown
from feature_extraction.common.folders import as_path, is_remote
from feature_extraction.common.hub import IMAGE_TEXT_WEIGHTS, is_hub_name, repository_of
from feature_extraction.common.lists import split_paths
from feature_extraction.image_folders import has_image_suffix
from feature_extraction.recipes import describe
from feature_extraction.store import image_digests, recipe_identity
from feature_extraction.weights import find_weights
from hidc_tce_jax.data.names import normalise
from hidc_tce_jax.settings import DataSettings

_LOG = logging.getLogger(__name__)
_COLUMNS_AT_ONCE = 32


class FeatureSource(NamedTuple):
    """Where some neighbouring columns of the features come from."""

    recipe: dict[str, Any] | None  # None for an .npz or .t7 file.
    arrays: tuple[str, ...]
    size: int


class ImageFeatures(NamedTuple):
    values: Float[np.ndarray, "images size"]
    sources: tuple[FeatureSource, ...]
    fingerprint: str


class StoredFeatures(NamedTuple):
    """A feature store, or a file of features, that `data.features` names."""

    path: epath.Path
    loaded: Features

    def find_unusable(self, files: Sequence[str]) -> dict[str, str]:
        """Returns the files that do not have exactly one finite row, each with the reason."""
        is_finite = _finite_rows(self.loaded.features)
        reasons = {}
        for name, rows in zip(files, _match_rows(self.loaded.files, files), strict=True):
            if len(rows) > 1:
                reasons[name] = f"could be any of {name_some(self.loaded.files[n] for n in rows)}"
            elif not rows:
                reasons[name] = "has no row"
            elif not is_finite[rows[0]]:
                reasons[name] = "has NaN or infinite values"
        return reasons

    def digests(self, files: Sequence[str]) -> dict[str, str]:
        """Returns the digests that a store recorded for these files. A plain file has none."""
        if not (digests := self.loaded.digests):
            return {}
        matches = zip(files, _match_rows(self.loaded.files, files), strict=True)
        return {name: digests[rows[0]] for name, rows in matches if len(rows) == 1}

    def take(self, folder: epath.Path, files: list[str]) -> ImageFeatures:
        """Returns the rows of these images, which must not have changed. This uses the store up."""
        rows = [
            matches[0] for matches in _match_rows(self.loaded.files, files) if len(matches) == 1
        ]
        if len(rows) < len(files):
            faults = (f"{name} {reason}" for name, reason in self.find_unusable(files).items())
            raise InputError(f"{self.path} does not fit the images: {name_some(faults, 3)}.")
        digests = self.loaded.digests and [self.loaded.digests[row] for row in rows]
        if digests and not is_remote(folder):
            both = zip(files, digests, image_digests([folder / x for x in files]), strict=True)
            if changed := [name for name, then, now in both if now and now != then]:
                raise InputError(
                    f"{self.path} is stale: {name_some(changed, 3)} changed after extraction. "
                    "Run feature_extraction on it again; only those images are computed."
                )
        values = _take_rows(self.loaded.features, rows)
        taken = dataclasses.replace(self.loaded, features=values, files=files, digests=digests)
        return fingerprinted(taken, str(self.path))


def open_features(settings: DataSettings) -> list[StoredFeatures]:
    """Loads the features that `data.features` names, if any."""
    stores = []
    for path in split_paths(settings.features):
        loaded = load_features(path, array=settings.arrays)
        _check_weights(path, loaded, settings.weights)
        if twice := [shown(x) for x, n in collections.Counter(loaded.files).items() if n > 1]:
            _LOG.warning("%s has several rows for %s. The last is used.", path, name_some(twice))
        stores.append(StoredFeatures(as_path(path), loaded))
    return stores


def fingerprinted(features: Features, origin: str) -> ImageFeatures:
    """Checks the features, logs where they come from, and returns them with their fingerprint."""
    values, recipe, arrays = features.features, features.recipe, features.arrays
    if len(broken := np.flatnonzero(~_finite_rows(values))):
        names = name_some(features.files[row] for row in broken)
        raise InputError(f"{origin} has NaN or infinite features for {names}. Extract them again.")
    sources = (FeatureSource(recipe, arrays, values.shape[1]),)
    if recipe is None:
        _LOG.info("Features: %s, which does not record its weights", origin)
        return ImageFeatures(values, sources, hashlib.sha256(values.data).hexdigest())
    _LOG.info("Features: %s, made with %s; %d an image", origin, describe(recipe), values.shape[1])
    # It is taken of the inputs, since extraction on another device differs by rounding.
    inputs = [recipe_identity(recipe), *(features.digests or ())]
    if arrays != ("features",):
        inputs += arrays
    return ImageFeatures(values, sources, _digest(inputs))


def side_by_side(several: Sequence[ImageFeatures]) -> ImageFeatures:
    if len(several) == 1:
        return several[0]
    values, sources, fingerprints = zip(*several, strict=True)
    return ImageFeatures(np.hstack(values), sum(sources, ()), _digest(fingerprints))


def name_weights(sources: Sequence[FeatureSource]) -> str:
    """Returns the names of the sources' weights, or empty text unless all are recorded."""
    names = dict.fromkeys(source.recipe["weights"] if source.recipe else "" for source in sources)
    return "" if "" in names else ",".join(names)


def find_text_part(sources: Sequence[FeatureSource]) -> int | None:
    """Returns the index of the first source that starts with a frozen image-text model's output."""
    for index, (recipe, arrays, _) in enumerate(sources):
        is_frozen = recipe and "tuned" not in recipe and arrays[0] == "features"
        if recipe and is_frozen and FAMILIES[recipe["backbone"]].has_text_tower:
            return index
    return None


def text_part(sources: Sequence[FeatureSource]) -> int:
    """Returns what `find_text_part` finds, and explains if there is no such source."""
    if (index := find_text_part(sources)) is not None:
        return index
    raise InputError(
        f"New words need a model that was trained on a frozen image-text backbone, such as "
        f"data.weights={IMAGE_TEXT_WEIGHTS}, with features as the first of data.arrays."
    )


def _digest(texts: Sequence[str]) -> str:
    return hashlib.sha256("".join(texts).encode()).hexdigest()


def _check_weights(path: str, loaded: Features, weights: str) -> None:
    recipe = loaded.recipe
    if not weights or recipe is None:
        return

    def is_same(name: str) -> bool:
        # Two hub names can be compared without a download.
        if is_hub_name(name) and is_hub_name(recipe["weights"]) and not as_path(name).exists():
            model = repository_of(recipe["weights"])
            if name in (model, recipe["weights"], f"{model}@{recipe.get('weights_revision')}"):
                return True
            if repository_of(name) != model:
                return False
        return find_weights(name).sha256 == recipe["weights_sha256"]

    if not any(map(is_same, split_paths(weights))):
        raise InputError(
            f"{path} was made with {recipe['weights']}, but data.weights is {weights}. "
            "Leave out data.weights to use these features, or data.features to extract new ones."
        )


def _take_rows(
    features: Float[np.ndarray, "stored size"], rows: Sequence[int]
) -> Float[np.ndarray, "rows size"]:
    """Returns `features[rows]`. If that is most of them, it overwrites them to save a copy."""
    order = np.array(rows)
    if not len(features) / 2 < len(order) <= len(features):
        return features[order]
    for start in range(0, features.shape[1], _COLUMNS_AT_ONCE):
        columns = features[:, start : start + _COLUMNS_AT_ONCE]
        columns[: len(order)] = columns[order]
    return features[: len(order)]


def _finite_rows(features: Float[np.ndarray, "images size"]) -> Bool[np.ndarray, " images"]:
    # A sum in float64 is finite only if all its terms are, and needs no second array.
    with np.errstate(invalid="ignore"):
        return np.isfinite(features.sum(axis=1, dtype=np.float64))


def _match_rows(stored: Sequence[str], wanted: Sequence[str]) -> list[Sequence[int]]:
    """Returns the rows that could be each wanted path, whichever folder was extracted."""
    whole = {name: row for row, name in enumerate(map(normalise, stored))}
    names = list(map(normalise, wanted))
    if all(name in whole for name in names):
        return [(whole[name],) for name in names]
    # From a parent folder, the stored paths are longer.
    ends: dict[str, list[int]] = {}
    for name, row in whole.items():
        while name := name.partition("/")[2]:
            ends.setdefault(name, []).append(row)
    # A table may have bare ids, which lack the folder and the ending.
    if not any(map(has_image_suffix, names)):
        for name, row in whole.items():
            ends.setdefault(posixpath.splitext(posixpath.basename(name))[0], []).append(row)
        ends = {name: sorted(set(rows)) for name, rows in ends.items()}
    # From a subfolder, they lack a start that all the wanted paths share.
    cuts = (index + 1 for index, sign in enumerate(names[0]) if sign == "/")
    starts = [0, *(cut for cut in cuts if all(n.startswith(names[0][:cut]) for n in names))]
    start = max(starts, key=lambda cut: sum(n[cut:] in whole or n in ends for n in names))
    return [(whole[n[start:]],) if n[start:] in whole else ends.get(n, ()) for n in names]
