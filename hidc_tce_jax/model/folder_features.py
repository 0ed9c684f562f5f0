"""Features for a folder that is searched: stored rows where there are any, the rest computed.

New rows go to a cache of the search's own. Every other store is only read.
"""

import hashlib
import logging
import os
from collections.abc import Iterator, Sequence

import filelock
import numpy as np
from etils import epath

from feature_extraction.batches import compute_features
from feature_extraction.common.errors import InputError, name_some, shown
from feature_extraction.common.folders import PathLike, as_path, cache_folder, is_remote
from feature_extraction.common.lists import split_paths
from feature_extraction.extract import add_to_store
from feature_extraction.loading import load_features
from feature_extraction.recipes import describe
from feature_extraction.reuse import KnownImages, cached_stores, match_by_content, match_by_name
from feature_extraction.store import STORE_FORMAT, Features, read_stamps, recipe_identity
from feature_extraction.walking import find_images
from hidc_tce_jax.data.extraction import cached_store, planned_passes
from hidc_tce_jax.model.backbone import Backbone
from hidc_tce_jax.model.images import local_path, screen
from hidc_tce_jax.model.index import Index, folder_index
from hidc_tce_jax.scoring.spec import ModelSpec

Rows = dict[str, np.ndarray]  # By path, relative to the folder.

_LOG = logging.getLogger(__name__)


def folder_features(
    images: PathLike,
    run: ModelSpec | None,
    backbones: Sequence[Backbone],
    given: PathLike | None,
    skip_bad: bool,
) -> Index:
    def gather() -> Features:
        return _gathered(images, run, backbones, given, skip_bad)

    # An index would hide the images that are skipped, and what is said of a file of features.
    is_file = any(map(os.path.isfile, split_paths(os.fspath(given or ""))))
    if skip_bad or is_file or not all(backbone.is_recorded for backbone in backbones):
        return Index((found := gather()).features, found.files)
    return folder_index(local_path(images), backbones, given, gather)


def _gathered(
    images: PathLike,
    run: ModelSpec | None,
    backbones: Sequence[Backbone],
    given: PathLike | None,
    skip_bad: bool,
) -> Features:
    sources = split_paths(os.fspath(given)) if given else ("",) * len(backbones)
    if len(sources) != len(backbones):
        raise InputError(
            f"--features names {len(sources)}, but the run joins {len(backbones)}. "
            "Name them in the order of training, with commas between."
        )
    files, parts = find_images(local_path(images)), []
    for backbone, source in zip(backbones, sources, strict=True):
        parts.append(_rows(images, files, run, backbone, source, skip_bad))
        files = [name for name in files if name in parts[-1]]
    return Features(np.hstack([np.stack([rows[name] for name in files]) for rows in parts]), files)


def _rows(
    images: PathLike,
    names: list[str],
    run: ModelSpec | None,
    backbone: Backbone,
    given: str,
    skip_bad: bool,
) -> Rows:
    folder = local_path(images)
    rows = _from_given(as_path(given), backbone, folder, names) if given else {}
    stores = _stores(run, backbone, folder)
    while (left := [n for n in names if n not in rows]) and (source := next(stores, None)):
        try:
            rows |= _from_cache(*source, backbone, folder, left)
        except (InputError, OSError) as error:  # Unfinished or damaged, which only costs time.
            _LOG.info("Passed over a store: %s", error)
    if left and backbone.is_recorded:
        known = KnownImages(backbone.recipe, cached_stores())
        for stamps, arrays in known.find({name: folder / name for name in left}, backbone.arrays):
            rows |= zip(stamps, np.hstack(list(arrays.values())), strict=True)
        left = [name for name in left if name not in rows]
    usable = screen([(os.path.join(images, name), folder / name) for name in left], skip_bad)
    if usable:
        rows |= _compute(backbone, folder, [left[position] for position in usable])
    if not rows:
        raise InputError(f"No image in {folder} can be used.")
    backbone.check_width(backbone.name, len(next(iter(rows.values()))))
    return rows


def _stores(
    run: ModelSpec | None, backbone: Backbone, folder: epath.Path
) -> Iterator[tuple[epath.Path, epath.Path]]:
    """The stores that may have rows, each with the folder that its paths start from."""
    for searched in (folder, *folder.parents):
        yield _search_store(backbone, searched), searched
    if not run or not run.images or not all(p.recipe for p in run.parts) or is_remote(run.images):
        return
    trained_on, data = as_path(run.images), run.settings.data
    if not data.features:
        for _, options in planned_passes(data):
            yield cached_store(trained_on, backbone.weights.name, options), trained_on
    elif not is_remote(data.features):  # A search does not reach for a bucket unasked.
        yield from ((as_path(named), trained_on) for named in split_paths(data.features))


def _search_store(backbone: Backbone, folder: epath.Path) -> epath.Path:
    key = hashlib.sha256(os.fsencode(folder) + recipe_identity(backbone.recipe).encode())
    return cache_folder() / "searched" / key.hexdigest()[:16]


def _from_cache(
    store: epath.Path,
    root: epath.Path,
    backbone: Backbone,
    folder: epath.Path,
    names: Sequence[str],
) -> Rows:
    if not STORE_FORMAT.is_at(store):
        return {}
    if recipe_identity(STORE_FORMAT.read(store)["recipe"]) != recipe_identity(backbone.recipe):
        return {}
    matches = match_by_content(read_stamps(store), root, folder, names)
    return _take(store, load_features(store, array=backbone.arrays), matches) if matches else {}


def _from_given(
    path: epath.Path, backbone: Backbone, folder: epath.Path, names: Sequence[str]
) -> Rows:
    loaded = load_features(path, array=backbone.arrays)
    backbone.check_width(str(path), loaded.features.shape[1])
    if loaded.recipe is None:
        _LOG.warning("%s records neither its weights nor the images' contents to check.", path)
        return _take(path, loaded, match_by_name(loaded, folder, names))
    if not backbone.name:
        _LOG.warning("The run does not record its weights, so those of %s are not checked.", path)
    elif recipe_identity(loaded.recipe) != recipe_identity(backbone.recipe):
        raise InputError(
            f"{path} was made with other weights or preprocessing ({describe(loaded.recipe)}) "
            f"than the run's features ({describe(backbone.recipe)}). Leave out --features."
        )
    return _take(path, loaded, match_by_content(read_stamps(path), folder, folder, names))


def _take(path: epath.Path, loaded: Features, matches: dict[str, str]) -> Rows:
    places = {name: row for row, name in enumerate(loaded.files)}
    rows = {
        name: loaded.features[places[stored]]
        for name, stored in matches.items()
        if stored in places
    }
    if broken := [shown(name) for name, row in rows.items() if not np.isfinite(row).all()]:
        raise InputError(
            f"{path} has NaN or infinite features for {name_some(broken)}. Extract them again."
        )
    _LOG.info("Features of %d images from %s", len(rows), path)
    return rows


def _compute(backbone: Backbone, folder: epath.Path, names: list[str]) -> Rows:
    encoder, store = backbone.encoder, _search_store(backbone, folder)
    try:
        store.parent.mkdir(parents=True, exist_ok=True)
        # Two searches of one folder share this store, so the second waits instead of failing.
        with filelock.FileLock(f"{store}.lock"):
            add_to_store(store, backbone.recipe, encoder, folder, names)
            loaded = load_features(store, array=backbone.arrays)
    except OSError as error:
        _LOG.warning("The features cannot be kept for the next search: %s", error)
        values = compute_features(encoder, [folder / name for name in names], backbone.arrays)
        return dict(zip(names, values, strict=True))
    return _take(store, loaded, {name: name for name in names})
