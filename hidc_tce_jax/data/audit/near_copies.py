"""Finds images that look the same across splits, though their files differ."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from feature_extraction.common.folders import is_remote
from feature_extraction.images import shrink
from hidc_tce_jax.data.dataset import Dataset

_COPY_COSINE = 0.95
# Resizing moves a small image's features as far as another colour does. So below that cosine the
# thumbnails decide, by their difference as a fraction of their contrast.
_MOST_DIFFERENCE, _THUMBNAIL_SIZE = 0.06, 16
_COSINES_AT_ONCE = 2**24


class NearCopy(NamedTuple):
    images: list[str]
    splits: list[str]
    similarity: float  # The cosine of their standardised features.


def find_near_copies(
    dataset: Dataset, standardise: Callable[[np.ndarray], np.ndarray]
) -> list[NearCopy]:
    """Compares each image with its nearest in each earlier split. The most similar come first."""

    @functools.cache
    def thumbnail(file: str) -> np.ndarray:
        return np.asarray(shrink(dataset.images / file, _THUMBNAIL_SIZE, squeezes=True))

    def look_alike(files: list[str]) -> bool:
        with contextlib.suppress(OSError, ValueError):  # With stored features, there may be none.
            first, second = (thumbnail(file).astype(float) for file in files)
            difference = np.sqrt(np.mean((first - second) ** 2))
            return bool(difference <= _MOST_DIFFERENCE * max(first.std(), second.std()))
        return False

    units = {name: _unit_rows(standardise(values)) for name, values in dataset.features.items()}
    splits, copies = dataset.labels.splits, []
    for earlier, later in itertools.combinations(units, 2):
        neighbours = _nearest(units[later], units[earlier])
        for file, (row, cosine) in zip(splits[later].files, neighbours, strict=True):
            files = [file, splits[earlier].files[row]]
            if cosine >= _COPY_COSINE or (not is_remote(dataset.images) and look_alike(files)):
                copies.append(NearCopy(files, [later, earlier], min(cosine, 1.0)))
    return sorted(copies, key=lambda copy: -copy.similarity)


def _unit_rows(features: Float[np.ndarray, "n size"]) -> Float[np.ndarray, "n size"]:
    return features / np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-12)


def _nearest(
    queries: Float[np.ndarray, "queries size"], others: Float[np.ndarray, "others size"]
) -> Iterator[tuple[int, float]]:
    """Yields each query's nearest row among the others, with their cosine."""
    step = max(1, _COSINES_AT_ONCE // len(others))
    for start in range(0, len(queries), step):
        cosines = queries[start : start + step] @ others.T
        yield from zip(cosines.argmax(axis=1).tolist(), cosines.max(axis=1).tolist(), strict=True)
