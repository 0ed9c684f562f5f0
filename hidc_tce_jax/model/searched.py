"""What a user names to be searched: a folder, feature stores, or a list of images."""

import os
from collections.abc import Iterable, Sequence

from etils import epath

from feature_extraction.common.errors import InputError
from feature_extraction.common.folders import PathLike, as_path
from feature_extraction.common.lists import split_paths
from feature_extraction.store import STORE_FORMAT, Features
from feature_extraction.walking import find_images
from hidc_tce_jax.model.backbone import Backbone
from hidc_tce_jax.model.features import features_of
from hidc_tce_jax.model.images import ImageLike, gather, local_path
from hidc_tce_jax.model.index import Index, folder_index, store_index


def open_searched(
    images: ImageLike | Iterable[ImageLike],
    backbones: Sequence[Backbone],
    features: PathLike | None,
    skip_bad: bool,
) -> tuple[Index, PathLike]:
    """With the folder that its files start from."""
    stores = []
    if isinstance(images, str | os.PathLike) and not local_path(images).is_file():
        stores = [local_path(name) for name in split_paths(os.fspath(images))]
        if not (stores and all(_is_store(store) for store in stores)):
            return _open_folder(images, backbones, features, skip_bad), images
    if features:
        raise InputError("Stored features can be used only to search one folder of images.")
    if stores:
        return store_index(stores, backbones), ""
    found = features_of(gather(images), backbones, skip_bad)
    return Index(found.features, found.files), ""


def _open_folder(
    images: PathLike, backbones: Sequence[Backbone], features: PathLike | None, skip_bad: bool
) -> Index:
    folder, given = local_path(images), split_paths(os.fspath(features or ""))
    if given and len(given) != len(backbones):
        raise InputError(
            f"--features names {len(given)}, but the run joins {len(backbones)}. "
            "Name them in the order of training, with commas between."
        )

    def read() -> Features:
        files = {os.path.join(images, name): name for name in find_images(folder)}
        named = [(path, folder / name) for path, name in files.items()]
        found = features_of(named, backbones, skip_bad, keeps=True, given=given)
        return Features(found.features, [files[path] for path in found.files])

    # An index would hide the images that are skipped, and what is said of a file of features.
    is_file = any(as_path(path).is_file() for path in given)
    if skip_bad or is_file or not all(backbone.is_recorded for backbone in backbones):
        return Index((found := read()).features, found.files)
    return folder_index(folder, backbones, features, read)


def _is_store(folder: epath.Path) -> bool:
    """A shop's folder of photos may well have a store.json of its own."""
    return STORE_FORMAT.is_at(folder) and (folder / "shards").is_dir()
