"""Gets one row of features for each labelled image, from stores or files."""

import collections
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
from feature_extraction.recipes import describe
from feature_extraction.store import image_digests, recipe_identity
from feature_extraction.walking import has_image_suffix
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
    parts: tuple[FeatureSource, ...]
    fingerprint: str


class Stored(NamedTuple):
    path: epath.Path | str  # For messages.
    loaded: Features


def name_weights(parts: Sequence[FeatureSource]) -> str:
    """Empty unless all are recorded."""
    names = dict.fromkeys(part.recipe["weights"] if part.recipe else "" for part in parts)
    return "" if "" in names else ",".join(names)


def find_text_part(parts: Sequence[FeatureSource]) -> int | None:
    """The first whose columns start with an image-text backbone's own output."""
    for number, (recipe, arrays, _) in enumerate(parts):
        is_frozen = recipe and "tuned" not in recipe and arrays[0] == "features"
        if recipe and is_frozen and FAMILIES[recipe["backbone"]].text_tower:
            return number
    return None


def text_part(parts: Sequence[FeatureSource]) -> int:
    if (number := find_text_part(parts)) is not None:
        return number
    raise InputError(
        f"New words need a model that was trained on a frozen image-text backbone, such as "
        f"data.weights={IMAGE_TEXT_WEIGHTS}, with features as the first of data.arrays."
    )


def open_features(settings: DataSettings) -> list[Stored]:
    """Those that `settings.features` names, if any."""
    stores = []
    for source in split_paths(settings.features):
        stores.append(Stored(as_path(source), load_features(source, array=settings.arrays)))
        _check_weights(*stores[-1], settings.weights)
        counts = collections.Counter(stores[-1].loaded.files)
        if twice := [shown(name) for name, count in counts.items() if count > 1]:
            _LOG.warning("%s has several rows for %s. The last is used.", source, name_some(twice))
    return stores


def find_unusable(stored: Stored, files: Sequence[str]) -> dict[str, str]:
    """The files that have no one finite row, each with the reason."""
    is_finite = _finite_rows(stored.loaded.features)
    reasons = {}
    for name, rows in zip(files, _match_rows(stored.loaded.files, files), strict=True):
        if len(rows) > 1:
            alike = name_some(stored.loaded.files[row] for row in rows)
            reasons[name] = f"could be any of {alike}"
        elif not rows:
            reasons[name] = "has no row"
        elif not is_finite[rows[0]]:
            reasons[name] = "has NaN or infinite values"
    return reasons


def stored_digests(stored: Stored, files: Sequence[str]) -> dict[str, str]:
    """Returns the digests that a store recorded for these files. A file of features has none."""
    if not (digests := stored.loaded.digests):
        return {}
    matches = zip(files, _match_rows(stored.loaded.files, files), strict=True)
    return {name: digests[rows[0]] for name, rows in matches if len(rows) == 1}


def get_features(images: epath.Path, files: list[str], stores: Sequence[Stored]) -> ImageFeatures:
    """Rows in the order of `files`, with the stores side by side. This uses `stores` up."""
    values, digests = zip(*(_rows_of_one(images, files, stored) for stored in stores), strict=True)
    parts = tuple(
        FeatureSource(loaded.recipe, loaded.arrays, loaded.features.shape[1])
        for _, loaded in stores
    )
    if len(stores) == 1:
        return ImageFeatures(values[0], parts, digests[0])
    return ImageFeatures(np.hstack(values), parts, _digest(digests))


def _rows_of_one(
    images: epath.Path, files: list[str], stored: Stored
) -> tuple[Float[np.ndarray, "images size"], str]:
    """With their fingerprint."""
    path, loaded = stored
    rows = [matches[0] for matches in _match_rows(loaded.files, files) if len(matches) == 1]
    if len(rows) < len(files):
        faults = (f"{name} {reason}" for name, reason in find_unusable(stored, files).items())
        raise InputError(f"{path} does not fit the images: {name_some(faults, 3)}.")
    values = _take_rows(loaded.features, rows)
    if len(broken := np.flatnonzero(~_finite_rows(values))):
        names = name_some(files[row] for row in broken)
        raise InputError(f"{path} has NaN or infinite features for {names}. Extract them again.")
    if loaded.recipe is None:
        _LOG.info("Features: %s, which does not record its weights", path)
        return values, hashlib.sha256(values.data).hexdigest()

    _LOG.info(
        "Features: %s, made with %s; %d an image", path, describe(loaded.recipe), len(values.T)
    )
    assert loaded.digests
    digests = [loaded.digests[row] for row in rows]
    if not is_remote(images) and isinstance(path, epath.Path):
        now = zip(files, digests, image_digests([images / name for name in files]), strict=True)
        if changed := [name for name, then, digest in now if digest and digest != then]:
            raise InputError(
                f"{path} is stale: {name_some(changed, 3)} changed after extraction. "
                "Run feature_extraction on it again; only those images are computed."
            )
    # By their inputs, not their values: extraction on another device differs by rounding.
    inputs = [recipe_identity(loaded.recipe), *digests]
    return values, _digest([*inputs, *(loaded.arrays if loaded.arrays != ("features",) else ())])


def _digest(texts: Sequence[str]) -> str:
    return hashlib.sha256("".join(texts).encode()).hexdigest()


def _check_weights(path: object, loaded: Features, weights: str) -> None:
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
    """features[rows]. If that is most of them, it overwrites `features` to save a second copy."""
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
    """The rows that could be each wanted path, whichever folder the features were made from."""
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
    cuts = (place + 1 for place, sign in enumerate(names[0]) if sign == "/")
    starts = [0, *(cut for cut in cuts if all(n.startswith(names[0][:cut]) for n in names))]
    start = max(starts, key=lambda cut: sum(n[cut:] in whole or n in ends for n in names))
    return [(whole[n[start:]],) if n[start:] in whole else ends.get(n, ()) for n in names]
