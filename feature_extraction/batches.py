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

Stamps = dict[int, Any]  # Each picture's Stamp, by its position. None if it is not a file.

# A second batch fills the gaps of the first: a transfer, or a core that waits for another.
_BATCHES_AT_ONCE, _MOST_AT_ONCE = 2, 16
_SHARD_SIZE = 256


def encode_in_shards(
    encode: Encoder,
    sources: Sequence[ImageSource],
    batch_size: int | None,
    keep: Callable[[Stamps, Pooled], None],
    bar: tqdm,
) -> None:
    """Hands the results to `keep` in order, a few hundred pictures at a time."""
    waiting: list[tuple[Stamps, Pooled]] = []

    def collect(stamps: Stamps, arrays: Pooled) -> None:
        waiting.append((stamps, arrays))
        bar.update(len(stamps))
        if sum(len(batch) for batch, _ in waiting) >= _SHARD_SIZE:
            hand_over()

    def hand_over() -> None:
        stamps = {position: stamp for batch, _ in waiting for position, stamp in batch.items()}
        arrays: Pooled = {
            n: np.concatenate([pooled[n] for _, pooled in waiting]) for n in encode.sizes
        }
        waiting.clear()
        keep(stamps, arrays)

    try:
        _encode_in_batches(encode, sources, batch_size, collect)
    finally:  # Ctrl-C or a bad image loses nothing that was computed.
        if waiting:
            hand_over()


def _encode_in_batches(
    encode: Encoder,
    sources: Sequence[ImageSource],
    batch_size: int | None,
    keep: Callable[[Stamps, Pooled], None],
) -> None:
    """Hands each finished batch to `keep`, in order."""
    is_many = len(sources) >= MANY_IMAGES
    running: collections.deque[tuple[Stamps, Future[Pooled]]] = collections.deque()

    def finish_oldest() -> None:
        stamps, future = running[0]
        arrays = future.result()  # Ctrl-C during this wait leaves the batch among the running.
        running.popleft()
        keep(stamps, {name: array[: len(stamps)] for name, array in arrays.items()})

    size = choose_batch_size(batch_size, len(sources), encode.preprocessing.crop)
    size = size if is_many else encode.fixed_batch_size or size
    batches = _decoded_batches(sources, encode.preprocessing, size)
    # A CPU shares out the small products of one batch badly, so each core gets a batch.
    cores = usable_cores() if is_many and jax.default_backend() == "cpu" else 0
    at_once = min(max(_BATCHES_AT_ONCE, cores), _MOST_AT_ONCE)
    with ThreadPoolExecutor(at_once) as pool:
        try:
            for stamps, pixels in batches:
                running.append((stamps, pool.submit(encode, pixels, is_many)))
                if len(running) > at_once:
                    finish_oldest()
        finally:  # Also after Ctrl-C or a bad image.
            while running:
                finish_oldest()


def _decoded_batches(
    sources: Sequence[ImageSource], preprocessing: Preprocessing, batch_size: int
) -> Iterator[tuple[Stamps, UInt8[np.ndarray, "batch size size 3"]]]:
    """Full-size batches. Threads decode two batches ahead while the network runs, and no more."""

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
