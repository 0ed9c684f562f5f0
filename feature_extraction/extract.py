"""Runs the backbone over a folder of images and fills a feature store."""

import collections
import dataclasses
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from flax import nnx
from jaxtyping import Array, Float, UInt8
from tqdm import tqdm

from feature_extraction.backbones.resnet import OUTPUT_SIZES
from feature_extraction.backbones.resnet_weights import convert_resnet18
from feature_extraction.errors import InputError, name_some
from feature_extraction.folders import PathLike, as_path
from feature_extraction.images import Preprocessing, decode, find_images
from feature_extraction.progress import progress_bar
from feature_extraction.store import (
    STORE_FORMAT,
    Stamp,
    append_shard,
    read_stamped,
    read_stamps,
    recipe_identity,
)
from feature_extraction.weights import PAPERS_WEIGHTS, Weights, find_weights

_LOG = logging.getLogger(__name__)
_SHARD_SIZE = 256

Encoder = Callable[[UInt8[np.ndarray, "batch size size 3"]], dict[str, Float[Array, "batch _"]]]


def extract_features(
    images: PathLike,
    output: PathLike,
    *,
    weights: PathLike = PAPERS_WEIGHTS,
    files: Sequence[str] | None = None,
    batch_size: int | None = None,
) -> None:
    """Brings the store `output` up to date with the folder `images`.

    Only images that are new or have changed are computed, so a killed run resumes.

    Args:
        images: The folder of images.
        output: The store. It is made if it does not exist.
        weights: A hub name, or a safetensors or `torch.save` file.
        files: Paths relative to `images`. By default, every image below it.
        batch_size: Images for each call of the network. By default, chosen for the device.
    """
    folder, store = as_path(images), as_path(output)
    if batch_size is None:
        batch_size = 8 if jax.default_backend() == "cpu" else 128
    if batch_size < 1:
        raise InputError(f"The batch size must be at least 1, not {batch_size}.")
    names = find_images(folder) if files is None else list(dict.fromkeys(files))
    if absent := [name for name in names if not (folder / name).exists()]:
        raise InputError(f"{len(absent)} images are missing from {folder}: {name_some(absent)}.")
    STORE_FORMAT.check_usable(store)
    found, preprocessing = find_weights(os.fspath(weights)), Preprocessing()
    encode = _make_encoder(found, preprocessing)
    manifest = {"recipe": _recipe(found, preprocessing), "arrays": OUTPUT_SIZES}

    with STORE_FORMAT.claim(store):
        pending = _pending_files(store, manifest["recipe"], folder, names)
        if pending:
            _LOG.info("Extracting %d of %d images with %s", len(pending), len(names), found.name)
            STORE_FORMAT.write(store, {**manifest, "files": None})
            batches = _decoded_batches(folder, pending, preprocessing, batch_size)
            done = len(names) - len(pending)
            with progress_bar(len(names), done, "image") as bar:
                _fill(store, batches, encode, bar)
        STORE_FORMAT.write(store, {**manifest, "files": names})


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


def _make_encoder(weights: Weights, preprocessing: Preprocessing) -> Encoder:
    graph, state = nnx.split(convert_resnet18(weights.read(), weights.name))
    mean = np.reshape(preprocessing.mean, (1, 1, 1, 3))
    std = np.reshape(preprocessing.std, (1, 1, 1, 3))

    @jax.jit
    def encode(
        state: Any, pixels: UInt8[Array, "batch size size 3"]
    ) -> dict[str, Float[Array, "batch _"]]:
        # GPUs and TPUs round to fewer bits by default, which would cost the parity with PyTorch.
        with jax.default_matmul_precision("highest"):
            return nnx.merge(graph, state)((pixels.astype(jnp.float32) / 255 - mean) / std)

    return lambda pixels: encode(state, pixels)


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
    batches: Iterator[tuple[dict[str, Stamp], np.ndarray]],
    encode: Encoder,
    bar: tqdm,
) -> None:
    waiting: list[tuple[dict[str, Stamp], dict[str, np.ndarray]]] = []

    def flush() -> None:
        done = waiting.copy()
        waiting.clear()
        if done:
            stamps = {name: stamp for batch, _ in done for name, stamp in batch.items()}
            arrays = {n: np.concatenate([a[n][: len(s)] for s, a in done]) for n in OUTPUT_SIZES}
            append_shard(store, stamps, arrays)

    try:
        for stamps, pixels in batches:
            waiting.append((stamps, jax.device_get(encode(pixels))))
            bar.update(len(stamps))
            if len(waiting) * len(pixels) >= _SHARD_SIZE:
                flush()
    finally:  # Ctrl-C or a bad image loses nothing that was computed.
        flush()
