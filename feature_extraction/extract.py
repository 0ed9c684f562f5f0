"""Runs the backbone over a folder of images and fills a feature store."""

import collections
import dataclasses
import itertools
import logging
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from etils import epath
from jaxtyping import UInt8
from tqdm import tqdm

from feature_extraction import hosts
from feature_extraction.backbones.resnet import OUTPUT_SIZES
from feature_extraction.backbones.resnet_weights import convert_resnet18
from feature_extraction.encoder import Encoder, Pooled, choose_batch_size
from feature_extraction.errors import InputError, name_some
from feature_extraction.folders import PathLike, as_path, is_remote
from feature_extraction.images import Preprocessing, decode, find_images
from feature_extraction.progress import progress_bar
from feature_extraction.store import (
    STORE_FORMAT,
    Stamp,
    next_shard_number,
    read_stamped,
    read_stamps,
    recipe_identity,
    write_shard,
)
from feature_extraction.weights import PAPERS_WEIGHTS, Weights, find_weights

_LOG = logging.getLogger(__name__)
_SHARD_SIZE = 256
_BATCHES_AT_ONCE = 2


def extract_features(
    images: PathLike,
    output: PathLike,
    *,
    weights: PathLike = PAPERS_WEIGHTS,
    files: Sequence[str] | None = None,
    batch_size: int | None = None,
    across_hosts: bool = False,
) -> None:
    """Brings the store `output` up to date with the folder `images`.

    Only images that are new or have changed are computed, so a killed run resumes.

    Args:
        images: The folder of images.
        output: The store. It is made if it does not exist.
        weights: A hub name, or a safetensors or `torch.save` file.
        files: Paths relative to `images`. By default, every image below it.
        batch_size: Images for each call of the network. By default, chosen for the device.
        across_hosts: Shares the work among the processes of `jax.distributed`, which must all
            make this call. Each process uses all its devices in either case.
    """
    job = hosts.everyone() if across_hosts else hosts.ALONE
    with job.in_step():
        folder, store = as_path(images), as_path(output)
        if batch_size is not None and batch_size < 1:
            raise InputError(f"The batch size must be at least 1, not {batch_size}.")
        names = _list_images(folder, files)
        STORE_FORMAT.check_usable(store)
        found, preprocessing = find_weights(os.fspath(weights)), Preprocessing()
        encode = Encoder(convert_resnet18(found.read(), found.name), preprocessing)
    recipe = _recipe(found, preprocessing)

    def write_manifest(listed: list[str] | None) -> None:
        with job.in_step():
            if job.is_first:
                fields = {"recipe": recipe, "arrays": OUTPUT_SIZES, "files": listed}
                STORE_FORMAT.write(store, fields)
        job.require_shared(STORE_FORMAT, store)

    with job.claim(STORE_FORMAT, store):
        with job.in_step():
            pending = _pending_files(store, recipe, folder, names)
            first_shard = next_shard_number(store)
        job.require_equal({"weights": found.sha256, "images": [names, pending, first_shard]})
        if pending:
            _LOG.info("Extracting %d of %d images with %s", len(pending), len(names), found.name)
            write_manifest(None)
            # The processes take turns, at the images and at the shards' numbers.
            own = pending[job.index :: job.count]
            numbers = itertools.count(first_shard + job.index, job.count)
            batches = _decoded_batches(folder, own, preprocessing, choose_batch_size(batch_size))
            done = (len(names) - len(pending)) // job.count
            with job.in_step(), progress_bar(done + len(own), done, "image") as bar:
                _fill(store, numbers, batches, encode, bar)
        write_manifest(names)


def _list_images(folder: epath.Path, files: Sequence[str] | None) -> list[str]:
    if is_remote(folder):
        raise InputError(f"The images must be in a local folder. Copy or mount {folder}.")
    if files is None:
        return find_images(folder)
    names = list(dict.fromkeys(files))
    if absent := [name for name in names if not (folder / name).exists()]:
        raise InputError(f"{len(absent)} images are missing from {folder}: {name_some(absent)}.")
    return names


def _recipe(weights: Weights, preprocessing: Preprocessing) -> dict[str, Any]:
    return {
        "backbone": "resnet18",
        "weights": weights.name,
        "weights_sha256": weights.sha256,
        "preprocessing": dataclasses.asdict(preprocessing),
    }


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
            f"{store} was made with other weights or preprocessing ({stored['weights']}, sha256 "
            f"{stored['weights_sha256'][:8]}) than these ({recipe['weights']}, sha256 "
            f"{recipe['weights_sha256'][:8]}). Name another output."
        )
    if not any(name in stamps for name in names):
        raise InputError(f"{store} holds other images than those in {folder}. Name another output.")
    changed = {name for name in names if name in stamps and not stamps[name].matches(folder / name)}
    if changed:
        _LOG.warning("Changed since they were extracted: %s", name_some(sorted(changed)))
    return [name for name in names if name not in stamps or name in changed]


def _decoded_batches(
    folder: epath.Path, names: list[str], preprocessing: Preprocessing, batch_size: int
) -> Iterator[tuple[dict[str, Stamp], UInt8[np.ndarray, "batch size size 3"]]]:
    """Full-size batches. Threads decode two batches ahead while the network runs, and no more."""

    def load(name: str) -> tuple[Stamp, np.ndarray]:
        content, stamp = read_stamped(folder / name)
        return stamp, decode(content, preprocessing, str(folder / name))

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        ahead: collections.deque[Future] = collections.deque()
        for start in range(0, len(names), batch_size):
            unsent = names[start + len(ahead) : start + 3 * batch_size]
            ahead.extend(pool.submit(load, name) for name in unsent)
            stamps = {}
            pixels = np.zeros((batch_size, preprocessing.crop, preprocessing.crop, 3), np.uint8)
            for row, name in enumerate(names[start : start + batch_size]):
                stamps[name], pixels[row] = ahead.popleft().result()
            yield stamps, pixels


def _fill(
    store: epath.Path,
    numbers: Iterator[int],
    batches: Iterator[tuple[dict[str, Stamp], np.ndarray]],
    encode: Encoder,
    bar: tqdm,
) -> None:
    waiting: list[tuple[dict[str, Stamp], Future[Pooled]]] = []

    def flush(count: int) -> None:
        done = [(stamps, future.result()) for stamps, future in waiting[:count]]
        del waiting[:count]
        if done:
            stamps = {name: stamp for batch, _ in done for name, stamp in batch.items()}
            arrays = {n: np.concatenate([a[n][: len(s)] for s, a in done]) for n in OUTPUT_SIZES}
            write_shard(store, next(numbers), stamps, arrays)

    # A second batch fills the gaps of the first: a transfer, or a core that waits for another.
    with ThreadPoolExecutor(_BATCHES_AT_ONCE) as pool:
        try:
            for stamps, pixels in batches:
                waiting.append((stamps, pool.submit(encode, pixels)))
                if (ready := len(waiting) - _BATCHES_AT_ONCE) > 0:
                    waiting[ready - 1][1].result()
                    if ready * len(pixels) >= _SHARD_SIZE:
                        flush(ready)
                bar.update(len(stamps))
        finally:  # Ctrl-C or a bad image loses nothing that was computed.
            flush(len([*itertools.takewhile(lambda own: not own[1].exception(), waiting)]))
        flush(len(waiting))  # Raises what went wrong in the last batches, if anything did.
