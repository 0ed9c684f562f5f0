"""Keeps the network busy: threads decode ahead of it, and several batches run at once."""

import collections
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from etils import epath
from jaxtyping import Float, UInt8

from feature_extraction.common.cores import usable_cores
from feature_extraction.common.progress import progress_bar
from feature_extraction.encoder import MANY_IMAGES, Encoder, Pooled, choose_batch_size
from feature_extraction.images import ImageSource, Preprocessing, decode
from feature_extraction.store import Stamp, read_stamped

Stamps = dict[int, Any]  # Each picture's Stamp, by its position. None if it is not a file.

# A second batch fills the gaps of the first: a transfer, or a core that waits for another.
_BATCHES_AT_ONCE, _MOST_AT_ONCE = 2, 16
_FEWEST_FOR_A_BAR = 100


def compute_features(
    encode: Encoder, sources: Sequence[ImageSource], wanted: Sequence[str]
) -> Float[np.ndarray, "pictures size"]:
    """The `wanted` arrays, side by side. Nothing is stored."""
    parts = []
    with progress_bar(len(sources), 0, "image", hidden=len(sources) < _FEWEST_FOR_A_BAR) as bar:

        def keep(stamps: Stamps, arrays: Pooled) -> None:
            parts.append(np.hstack([arrays[name] for name in wanted]))
            bar.update(len(stamps))

        encode_in_batches(encode, sources, None, keep)
    return np.concatenate(parts)


def encode_in_batches(
    encode: Encoder,
    sources: Sequence[ImageSource],
    batch_size: int | None,
    keep: Callable[[Stamps, Pooled], None],
    done: int = 0,
) -> None:
    """Hands each finished batch to `keep`, in order. The first `done` sources are left out."""
    is_many, sources = len(sources) >= MANY_IMAGES, sources[done:]
    running: collections.deque[tuple[Stamps, Future[Pooled]]] = collections.deque()

    def finish_oldest() -> None:
        stamps, future = running[0]
        arrays = future.result()  # Ctrl-C during this wait leaves the batch among the running.
        running.popleft()
        keep(stamps, {name: array[: len(stamps)] for name, array in arrays.items()})

    size = choose_batch_size(batch_size, done + len(sources), encode.preprocessing.crop)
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
