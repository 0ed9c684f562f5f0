"""Finds images that look the same across splits, though their files differ."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from feature_extraction.common.folders import is_remote
from feature_extraction.images import shrink
from hidc_tce_jax.data.dataset import Dataset

# Resizing moves a small image's features as far as another colour does, so below this cosine the
# pixels decide: by their thumbnails' difference, as a share of their contrast.
_LEAST_COSINE, _MOST_DIFFERENCE = 0.95, 0.06
_SIDE = 16
_SCORES_AT_ONCE = 2**24


class NearCopy(NamedTuple):
    images: list[str]
    splits: list[str]
    similarity: float  # The cosine of their standardised features.


def find_near_copies(dataset: Dataset) -> list[NearCopy]:
    """Each image is compared with its nearest one in each earlier split. The likest come first."""

    @functools.cache
    def thumbnail(file: str) -> np.ndarray:
        return np.asarray(shrink(dataset.images / file, _SIDE, squeezes=True))

    def look_alike(files: list[str]) -> bool:
        with contextlib.suppress(OSError, ValueError):  # With stored features, there may be none.
            first, second = (thumbnail(file).astype(float) for file in files)
            difference = np.sqrt(np.mean((first - second) ** 2))
            return bool(difference <= _MOST_DIFFERENCE * max(first.std(), second.std()))
        return False

    found = []
    for cosine, *two in _nearest(dataset.features):
        files = [dataset.labels.splits[name].files[row] for name, row in two]
        if cosine >= _LEAST_COSINE or (not is_remote(dataset.images) and look_alike(files)):
            found.append(NearCopy(files, [name for name, _ in two], min(cosine, 1.0)))
    return sorted(found, key=lambda copy: -copy.similarity)


def _nearest(
    features: Mapping[str, Float[np.ndarray, "_ size"]],
) -> Iterator[tuple[float, tuple[str, int], tuple[str, int]]]:
    """The cosine, and two images by their split and row."""
    mean, spread = features["train"].mean(axis=0), features["train"].std(axis=0)
    units = {}
    for name, values in features.items():
        scaled = (values - mean) / np.maximum(spread, 0.01 * spread.mean() or 1)
        units[name] = scaled / np.maximum(np.linalg.norm(scaled, axis=1, keepdims=True), 1e-12)
    for earlier, later in itertools.combinations(units, 2):
        step = max(1, _SCORES_AT_ONCE // len(units[earlier]))
        for start in range(0, len(units[later]), step):
            cosines = units[later][start : start + step] @ units[earlier].T
            for row, nearest in enumerate(cosines.argmax(axis=1).tolist()):
                yield float(cosines[row, nearest]), (later, start + row), (earlier, nearest)
