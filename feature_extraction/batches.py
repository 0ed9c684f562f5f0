"""Keeps the network busy: threads decode ahead of it, and several batches run at once."""

import collections
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from etils import epath
from jaxtyping import UInt8
from tqdm import tqdm

from feature_extraction.common.cores import usable_cores
from feature_extraction.encoder import MANY_IMAGES, Encoder, Pooled, choose_batch_size
from feature_extraction.images import ImageSource, Preprocessing, decode
from feature_extraction.store import Stamp, read_stamped

# This maps an image's position to its Stamp, or to None if the image is not a file.
Stamps = dict[int, Any]

# A second batch fills the gaps of the first: a transfer, or a core that waits for another.
_MIN_RUNNING, _MAX_RUNNING = 2, 16
_SHARD_SIZE = 256


def encode_in_shards(
    encoder: Encoder,
    sources: Sequence[ImageSource],
    batch_size: int | None,
    keep: Callable[[Stamps, Pooled], None],
    bar: tqdm,
) -> None:
    """Encodes the images, and hands the results to `keep` in order, a few hundred at a time."""
    finished: list[tuple[Stamps, Pooled]] = []

    def collect(stamps: Stamps, arrays: Pooled) -> None:
        finished.append((stamps, arrays))
        bar.update(len(stamps))
        if sum(len(batch) for batch, _ in finished) >= _SHARD_SIZE:
            flush()

    def flush() -> None:
        stamps = {position: stamp for batch, _ in finished for position, stamp in batch.items()}
        arrays: Pooled = {
            name: np.concatenate([batch[name] for _, batch in finished]) for name in encoder.sizes
        }
        finished.clear()
        keep(stamps, arrays)

    try:
        _encode_in_batches(encoder, sources, batch_size, collect)
    finally:  # Ctrl-C or a bad image loses nothing that was computed.
        if finished:
            flush()


def _encode_in_batches(
    encoder: Encoder,
    sources: Sequence[ImageSource],
    batch_size: int | None,
    collect: Callable[[Stamps, Pooled], None],
) -> None:
    """Hands each finished batch to `collect`, in order and without its padding."""
    is_many = len(sources) >= MANY_IMAGES
    if encoder.fixed_batch_size and not is_many:
        batch_size = encoder.fixed_batch_size
    else:
        batch_size = choose_batch_size(batch_size, len(sources), encoder.preprocessing.crop)
    threads = _MIN_RUNNING
    if is_many and jax.default_backend() == "cpu":
        # A CPU shares out the small products of one batch badly, so each core gets a batch.
        threads = min(max(_MIN_RUNNING, usable_cores()), _MAX_RUNNING)
    running: collections.deque[tuple[Stamps, Future[Pooled]]] = collections.deque()

    def finish_oldest() -> None:
        stamps, future = running[0]
        arrays = future.result()  # Ctrl-C during this wait leaves the batch among the running.
        running.popleft()
        collect(stamps, {name: array[: len(stamps)] for name, array in arrays.items()})

    with ThreadPoolExecutor(threads) as pool:
        try:
            for stamps, pixels in _decoded_batches(sources, encoder.preprocessing, batch_size):
                running.append((stamps, pool.submit(encoder, pixels, is_many)))
                if len(running) > threads:
                    finish_oldest()
        finally:  # The running batches are finished after Ctrl-C or a bad image too.
            while running:
                finish_oldest()


def _decoded_batches(
    sources: Sequence[ImageSource], preprocessing: Preprocessing, batch_size: int
) -> Iterator[tuple[Stamps, UInt8[np.ndarray, "batch size size 3"]]]:
    """Yields batches that are padded to full size. Threads decode at most two batches ahead."""

    def load(source: ImageSource) -> tuple[Stamp | None, np.ndarray]:
        if not isinstance(source, epath.Path):
            return None, decode(source, preprocessing, "An image in memory")
        content, stamp = read_stamped(source)
        return stamp, decode(content, preprocessing, str(source))

    with ThreadPoolExecutor(usable_cores()) as pool:
        ahead: collections.deque[Future] = collections.deque()
        for start in range(0, len(sources), batch_size):
            unsent = sources[start + len(ahead) : start + 3 * batch_size]
            ahead.extend(pool.submit(load, source) for source in unsent)
            stamps = {}
            pixels = np.zeros((batch_size, preprocessing.crop, preprocessing.crop, 3), np.uint8)
            for row in range(min(batch_size, len(sources) - start)):
                stamps[start + row], pixels[row] = ahead.popleft().result()
            yield stamps, pixels
