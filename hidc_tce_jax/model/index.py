"""The rows that a search ranks. Many are kept as a mapped matrix, while no source has changed."""

import hashlib
import logging
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from etils import epath
from jaxtyping import Float

from feature_extraction.common.cache_folder import cache_folder
from feature_extraction.common.errors import InputError
from feature_extraction.common.mapped import Blocks, mapped, read_mapped
from feature_extraction.recipes import describe, is_same_network
from feature_extraction.store import STORE_FORMAT, Features, read_in_blocks, recipe_identity
from feature_extraction.walking import folder_state
from hidc_tce_jax.model.backbone import Backbone

_LOG = logging.getLogger(__name__)
# Below this, gathering the rows from their stores is as quick.
_FEWEST_IMAGES = 1000
_ROWS_AT_ONCE = 2**14


class Index(NamedTuple):
    features: Float[np.ndarray, "images size"]
    files: Sequence[str] | np.ndarray  # A mapped one has bytes.
    path: epath.Path | None = None  # None if it is not kept.
    state: str = ""

    def derived(
        self, key: Callable[[], str], function: Callable[[np.ndarray], np.ndarray]
    ) -> Float[np.ndarray, "images ..."]:
        """`function` of the features, row by row. It is kept too, under the digest `key`."""

        def blocks() -> map:
            starts = range(0, len(self.features), _ROWS_AT_ONCE)
            return map(function, (self.features[at : at + _ROWS_AT_ONCE] for at in starts))

        if self.path is None:
            return np.concatenate(list(blocks()))
        return mapped(self.path.with_suffix(f".{key()}"), self.state, len(self.files), blocks)


def folder_index(
    folder: epath.Path, backbones: Sequence[Backbone], given: object, gather: Callable[[], Features]
) -> Index:
    def read() -> tuple[list[str], Blocks]:
        found = gather()
        return found.files, lambda: np.array_split(
            found.features, -(-len(found.files) // _ROWS_AT_ONCE)
        )

    return _index([folder], backbones, given and str(given), read)


def store_index(stores: Sequence[epath.Path], backbones: Sequence[Backbone]) -> Index:
    """Of the rows as they were stored. The images are not looked at."""

    def read() -> tuple[list[str], Blocks]:
        own = [_store_for(backbone, stores) for backbone in backbones]
        if not (files := STORE_FORMAT.read(own[0])["files"]):
            raise InputError(f"The store {own[0]} is empty or not finished. Extract it again.")

        def blocks() -> map:
            parts = (
                read_in_blocks(store, backbone.arrays, files, _ROWS_AT_ONCE)
                for store, backbone in zip(own, backbones, strict=True)
            )
            return map(np.hstack, zip(*parts, strict=True))

        return files, blocks

    return _index(stores, backbones, "", read)


def _store_for(backbone: Backbone, stores: Sequence[epath.Path]) -> epath.Path:
    recipes = {store: STORE_FORMAT.read(store)["recipe"] for store in stores}
    for store, recipe in recipes.items():
        if is_same_network(recipe, backbone.recipe):
            if "srgb" in backbone.recipe["preprocessing"].keys() - recipe["preprocessing"].keys():
                _LOG.warning("%s ignored its photos' colour profiles. A new store has them.", store)
            return store
    made = "; ".join(f"{store} has {describe(recipe)}" for store, recipe in recipes.items())
    raise InputError(f"This search needs features of {describe(backbone.recipe)}, but {made}.")


def _index(
    folders: Sequence[epath.Path],
    backbones: Sequence[Backbone],
    given: object,
    read: Callable[[], tuple[list[str], Blocks]],
) -> Index:
    recipes = [(recipe_identity(one.recipe), one.arrays) for one in backbones]
    key = b"\0".join(map(os.fsencode, folders)) + repr([recipes, given]).encode()
    path = cache_folder() / "indexes" / hashlib.sha256(key).hexdigest()[:16]
    state, listing = folder_state(*folders), path.with_suffix(".files")
    features, names = read_mapped(path, state), read_mapped(listing, state)
    if features is None or names is None:
        files, blocks = read()
        if len(files) < _FEWEST_IMAGES:
            return Index(np.concatenate(list(blocks())), files)
        features = mapped(path, state, len(files), blocks)
        names = mapped(listing, state, len(files), lambda: [np.array([*map(os.fsencode, files)])])
    return Index(features, names, path, state)
