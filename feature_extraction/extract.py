"""Runs the backbone over a folder of images and fills a feature store."""

import itertools
import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from etils import epath
from tqdm import tqdm

from feature_extraction.batches import Stamps, encode_in_batches
from feature_extraction.common import hosts
from feature_extraction.common.errors import InputError, name_some
from feature_extraction.common.folders import PathLike, as_path, cache_folder, is_remote
from feature_extraction.common.lists import split_names
from feature_extraction.common.progress import progress_bar
from feature_extraction.encoder import Encoder, Pooled
from feature_extraction.recipes import Options, describe, follow_recipe, make_recipe
from feature_extraction.reuse import KnownImages, cached_stores
from feature_extraction.store import (
    STORE_FORMAT,
    next_shard_number,
    read_stamps,
    recipe_identity,
    write_shard,
)
from feature_extraction.walking import find_images
from feature_extraction.weights import PAPERS_WEIGHTS, find_weights

_LOG = logging.getLogger(__name__)
_SHARD_SIZE = 256


def extract_features(
    images: PathLike,
    output: PathLike,
    *,
    weights: PathLike = PAPERS_WEIGHTS,
    files: Sequence[str] | None = None,
    batch_size: int | None = None,
    across_hosts: bool = False,
    view: str = "",
    resolution: int = 0,
    flip: bool = False,
    poolings: Sequence[str] = (),
    draft: bool = False,
) -> None:
    """Brings the store `output` up to date with the folder `images`.

    Only images that are new or have changed are computed, so a killed run resumes.

    Args:
        images: The folder of images.
        output: The store. It is made if it does not exist.
        weights: A hub name, perhaps with @REVISION, or a safetensors or `torch.save` file.
        files: Paths relative to `images`. By default, every image below it.
        batch_size: Images for each call of the network. By default, chosen for the device.
        across_hosts: Shares the work among the processes of `jax.distributed`, which must all
            make this call. Each process uses all its devices in either case.
        view: "crop" for the centre, or "whole" to squeeze the picture into a square. By default,
            what the backbone's makers do.
        resolution: The square's side in pixels. By default, the backbone's own.
        flip: Averages the features of the picture and of its mirror image, in twice the time.
        poolings: What to store of each stage besides its mean, such as "std".
        draft: Decodes large JPEGs at a fraction of their size, so their features differ a little.
    """
    job = hosts.everyone() if across_hosts else hosts.ALONE
    with job.in_step():
        folder, store = as_path(images), as_path(output)
        if batch_size is not None and batch_size < 1:
            raise InputError(f"The batch size must be at least 1, not {batch_size}.")
        options = Options(view, resolution, flip, split_names(poolings), draft)
        names = _list_images(folder, files)
        STORE_FORMAT.check_usable(store)
        found = find_weights(os.fspath(weights))
        recipe = make_recipe(found, options)
        encode = follow_recipe(recipe, found)

    def write_manifest(listed: list[str] | None) -> None:
        with job.in_step():
            if job.is_first:
                fields = {"recipe": recipe, "arrays": encode.sizes, "files": listed}
                STORE_FORMAT.write(store, fields)
        job.require_shared(STORE_FORMAT, store)

    with job.claim(STORE_FORMAT, store):
        with job.in_step():
            pending = _pending_files(store, recipe, folder, names)
            if pending and job.count == 1:
                write_manifest(None)
                pending = _without_known(store, recipe, list(encode.sizes), folder, pending)
            first_shard = next_shard_number(store)
        job.require_equal({"weights": found.sha256, "images": [names, pending, first_shard]})
        if pending:
            _LOG.info("Extracting %d of %d images with %s", len(pending), len(names), found.name)
            write_manifest(None)
            # The processes take turns, at the images and at the shards' numbers.
            share = pending[job.index :: job.count]
            numbers = itertools.count(first_shard + job.index, job.count)
            done = (len(names) - len(pending)) // job.count
            with job.in_step(), progress_bar(done + len(share), done, "image") as bar:
                _fill(store, numbers, folder, share, encode, batch_size, bar)
        write_manifest(names)


def add_to_store(
    store: epath.Path, recipe: dict[str, Any], encode: Encoder, folder: epath.Path, names: list[str]
) -> None:
    """For a cache with this recipe alone. It keeps all its rows, and can be read at any time."""

    def list_all() -> None:
        fields = {"recipe": recipe, "arrays": encode.sizes, "files": list(read_stamps(store))}
        STORE_FORMAT.write(store, fields)

    with STORE_FORMAT.claim(store):
        list_all()
        stamps = read_stamps(store)
        pending = [n for n in names if n not in stamps or not stamps[n].matches(folder / n)]
        pending = _without_known(store, recipe, list(encode.sizes), folder, pending)
        _LOG.info("Extracting %d images with %s", len(pending), recipe["weights"])
        numbers = itertools.count(next_shard_number(store))
        with progress_bar(len(pending), 0, "image") as bar:
            _fill(store, numbers, folder, pending, encode, None, bar)
        list_all()


def _list_images(folder: epath.Path, files: Sequence[str] | None) -> list[str]:
    if is_remote(folder):
        raise InputError(f"The images must be in a local folder. Copy or mount {folder}.")
    if files is None:
        return find_images(folder)
    names = list(dict.fromkeys(files))
    if absent := [name for name in names if not (folder / name).exists()]:
        raise InputError(f"{len(absent)} images are missing from {folder}: {name_some(absent)}.")
    return names


def _pending_files(
    store: epath.Path, recipe: dict[str, Any], folder: epath.Path, names: list[str]
) -> list[str]:
    """The files without a current row. Refuses a store that was made for something else."""
    stamps = read_stamps(store)
    if not stamps:
        return names
    stored = STORE_FORMAT.read(store)["recipe"]
    if recipe_identity(stored) != recipe_identity(recipe):
        raise InputError(
            f"{store} was made with other weights or preprocessing ({describe(stored)}) than "
            f"these ({describe(recipe)}). Name another output."
        )
    # The cache has a store for each folder, which two tables may describe different parts of.
    if cache_folder() not in store.parents and not any(name in stamps for name in names):
        raise InputError(f"{store} holds other images than those in {folder}. Name another output.")
    changed = {name for name in names if name in stamps and not stamps[name].matches(folder / name)}
    if changed:
        _LOG.warning("Changed since they were extracted: %s", name_some(sorted(changed)))
    return [name for name in names if name not in stamps or name in changed]


def _without_known(
    store: epath.Path,
    recipe: dict[str, Any],
    arrays: list[str],
    folder: epath.Path,
    names: list[str],
) -> list[str]:
    """Copies the rows of images that were only moved. The cache's stores share theirs."""
    others = cached_stores() if cache_folder() in store.parents else []
    paths, number = {name: folder / name for name in names}, next_shard_number(store)
    copied: set[str] = set()
    for stamps, rows in KnownImages(recipe, [store, *others]).find(paths, arrays):
        write_shard(store, number, stamps, rows)
        copied.update(stamps)
        number += 1
    if copied:
        _LOG.info("Found the features of %d images under other paths.", len(copied))
    return [name for name in names if name not in copied]


def _fill(
    store: epath.Path,
    numbers: Iterator[int],
    folder: epath.Path,
    names: list[str],
    encode: Encoder,
    batch_size: int | None,
    bar: tqdm,
) -> None:
    unsaved: list[tuple[Stamps, Pooled]] = []

    def keep(stamps: Stamps, arrays: Pooled) -> None:
        unsaved.append((stamps, arrays))
        bar.update(len(stamps))
        if sum(len(batch) for batch, _ in unsaved) >= _SHARD_SIZE:
            save()

    def save() -> None:
        stamps = {names[n]: stamp for batch, _ in unsaved for n, stamp in batch.items()}
        arrays = {
            name: np.concatenate([pooled[name] for _, pooled in unsaved]) for name in encode.sizes
        }
        write_shard(store, next(numbers), stamps, arrays)
        unsaved.clear()

    try:
        encode_in_batches(encode, [folder / name for name in names], batch_size, keep)
    finally:  # Ctrl-C or a bad image loses nothing that was computed.
        if unsaved:
            save()
