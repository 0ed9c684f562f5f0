"""What a user names to be searched: a folder, feature stores, or a list of images."""

import os
from collections.abc import Iterable, Sequence

from etils import epath

from feature_extraction.common.errors import InputError
from feature_extraction.common.folders import PathLike
from feature_extraction.common.lists import split_paths
from feature_extraction.store import STORE_FORMAT
from hidc_tce_jax.model.backbone import Backbone
from hidc_tce_jax.model.folder_features import folder_features
from hidc_tce_jax.model.images import ImageLike, gather, local_path
from hidc_tce_jax.model.index import Index, store_index
from hidc_tce_jax.model.listed_features import listed_features
from hidc_tce_jax.scoring.spec import ModelSpec


def open_searched(
    images: ImageLike | Iterable[ImageLike],
    spec: ModelSpec | None,
    backbones: Sequence[Backbone],
    features: PathLike | None,
    skip_bad: bool,
) -> tuple[Index, PathLike]:
    """With the folder that its files start from."""
    stores = []
    if isinstance(images, str | os.PathLike) and not local_path(images).is_file():
        stores = [local_path(name) for name in split_paths(os.fspath(images))]
        if not (stores and all(_is_store(store) for store in stores)):
            return folder_features(images, spec, backbones, features, skip_bad), images
    if features:
        raise InputError("Stored features can be used only to search one folder of images.")
    if stores:
        return store_index(stores, backbones), ""
    found = listed_features(gather(images), backbones, skip_bad)
    return Index(found.features, found.files), ""


def _is_store(folder: epath.Path) -> bool:
    """A shop's folder of photos may well have a store.json of its own."""
    return STORE_FORMAT.is_at(folder) and (folder / "shards").is_dir()
