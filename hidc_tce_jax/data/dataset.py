"""Puts labels, features and word vectors together, as the data settings ask."""

import dataclasses
import hashlib
import logging
from typing import Any

import filelock
import numpy as np
from etils import epath
from jaxtyping import Float

from feature_extraction.errors import InputError
from feature_extraction.folders import as_path, cache_folder
from hidc_tce_jax.data.benchmark import read_benchmark
from hidc_tce_jax.data.demo import draw_demo
from hidc_tce_jax.data.holdout import hold_out
from hidc_tce_jax.data.image_features import get_features
from hidc_tce_jax.data.labels import Labels
from hidc_tce_jax.data.word_vectors import load_word_vectors
from hidc_tce_jax.settings import DataSettings

_LOG = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Dataset:
    images: epath.Path  # The folder that the labels' paths start from.
    labels: Labels
    features: dict[str, Float[np.ndarray, "_ size"]]  # By split, as the backbone gave them.
    # One row for each attribute, then each object. No columns if the method uses none.
    word_vectors: Float[np.ndarray, "words word_size"]
    recipe: dict[str, Any] | None
    fingerprints: dict[str, str]


def load_dataset(settings: DataSettings, with_word_vectors: bool) -> Dataset:
    """Reads the quick parts first, so that a mistake shows before a long extraction."""
    images, labels = _read_labels(settings)
    if settings.holdout:
        labels = hold_out(labels, settings.holdout, settings.holdout_seed)
    vocabulary = labels.vocabulary
    if min(map(len, (vocabulary.attributes, vocabulary.objects, labels.splits["train"].pairs))) < 2:
        raise InputError("Training needs at least two attributes, two objects and two seen pairs.")
    sizes = [
        f"{name} {len(s.files)} images of {len(s.pairs)} pairs" for name, s in labels.splits.items()
    ]
    _LOG.info(
        "Data: %d attributes, %d objects; %s",
        len(vocabulary.attributes),
        len(vocabulary.objects),
        ", ".join(sizes),
    )

    words = vocabulary.attributes + vocabulary.objects
    word_vectors = np.zeros((len(words), 0), np.float32)
    if with_word_vectors:
        word_vectors = load_word_vectors(settings.word_vectors, words, dict(settings.aliases))

    found = get_features(images, labels.files(), settings.features, settings.weights)
    ends = np.cumsum([len(split.files) for split in labels.splits.values()])
    features = dict(zip(labels.splits, np.split(found.values, ends[:-1]), strict=True))
    fingerprints = {
        "labels": labels.fingerprint(),
        "features": found.fingerprint,
        "word_vectors": hashlib.sha256(word_vectors.tobytes()).hexdigest(),
    }
    return Dataset(images, labels, features, word_vectors, found.recipe, fingerprints)


def _read_labels(settings: DataSettings) -> tuple[epath.Path, Labels]:
    """The folder of images, and their labels."""
    if settings.demo and settings.root:
        raise InputError("The demo draws its own pictures. For data.root use another preset.")
    if settings.demo:
        # The number changes whenever the pictures do.
        folder = cache_folder() / "demo-1"
        folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(f"{folder}.lock"):
            return folder, draw_demo(folder)
    if not settings.root:
        raise InputError("This preset needs data. Add --config.data.root=FOLDER.")
    root = as_path(settings.root)
    return root / "images", read_benchmark(root, settings.split)
