"""Puts labels, features and word vectors together, as the data settings ask."""

import dataclasses
import functools
import hashlib
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from etils import epath
from jaxtyping import Float, Int, Shaped

from feature_extraction.common.errors import shown
from feature_extraction.common.lists import split_names
from hidc_tce_jax.data.assigning import SplitBy
from hidc_tce_jax.data.extraction import Extraction, Recipe
from hidc_tce_jax.data.image_features import (
    FeatureSource,
    get_features,
    open_features,
    text_part,
)
from hidc_tce_jax.data.labels import Labels, Split, distinct
from hidc_tce_jax.data.listing import Listing
from hidc_tce_jax.data.sources import Audited, FeaturesFrom, read_labels
from hidc_tce_jax.data.word_vectors import load_word_vectors
from hidc_tce_jax.settings import DataSettings

_LOG = logging.getLogger(__name__)


class EarlierRun(NamedTuple):
    """What a run that resumes was trained on."""

    fingerprints: Mapping[str, str]
    recipes: Sequence[Recipe | None]
    # Called before extraction, with the fingerprints so far and the digests of its weights.
    check: Callable[[dict[str, str], list[str]], None]


class NewWordImages(NamedTuple):
    """Those of `data.holdout_words`."""

    features: Float[np.ndarray, "images size"]
    names: Shaped[np.ndarray, "images 2"]


@dataclasses.dataclass(frozen=True)
class Dataset:
    images: epath.Path  # The folder that the labels' paths start from.
    labels: Labels
    features: dict[str, Float[np.ndarray, "_ size"]]  # By split, as the backbone gave them.
    # One row for each attribute, then each object. No columns if the method uses none.
    word_vectors: Float[np.ndarray, "words word_size"]
    parts: tuple[FeatureSource, ...]
    fingerprints: dict[str, str]
    groups: dict[str, str] = dataclasses.field(default_factory=dict)  # Of images that have one.
    split_by: SplitBy = "benchmark"
    new_words: NewWordImages | None = None

    def groups_of(self, files: Sequence[str]) -> list[str]:
        """Names each image's group. An image without one is a group by itself."""
        return [self.groups.get(file, file) for file in files]

    def resplit(self, rows: Mapping[str, Int[np.ndarray, " _"]]) -> "Dataset":
        """Returns the same images in other splits. The rows count as in `Labels.files`."""
        files, ids = self.labels.files(), self.labels.ids()
        splits = {
            name: Split([files[row] for row in chosen.tolist()], ids[chosen], distinct(ids[chosen]))
            for name, chosen in rows.items()
        }
        labels = Labels(self.labels.vocabulary, splits)
        features = np.concatenate([self.features[name] for name in self.labels.splits])
        return dataclasses.replace(
            self,
            labels=labels,
            features={name: features[chosen] for name, chosen in rows.items()},
            fingerprints=self.fingerprints | {"labels": labels.fingerprint()},
            new_words=None,
        )


def load_dataset(
    settings: DataSettings,
    with_word_vectors: bool,
    earlier: EarlierRun | None = None,
    listing: Listing | None = None,
    needs_pairs: bool = False,
) -> Dataset:
    """Reads the quick parts first, so that a mistake shows before a long extraction."""
    source = feature_source(settings, earlier)
    read = functools.partial(read_labels, source=source, listing=listing, needs_pairs=needs_pairs)
    audited = read(settings)
    if (
        earlier
        and audited.has_copies
        and audited.labels.fingerprint() != earlier.fingerprints["labels"]
    ):
        _LOG.info("The run may have been split with its identical files apart. Trying that.")
        audited = read(dataclasses.replace(settings, group_copies=False))
    return with_features(audited, source, settings, with_word_vectors, earlier)


def feature_source(settings: DataSettings, earlier: EarlierRun | None = None) -> FeaturesFrom:
    return open_features(settings) or Extraction(settings, earlier.recipes if earlier else ())


def with_features(
    audited: Audited,
    source: FeaturesFrom,
    settings: DataSettings,
    with_word_vectors: bool = False,
    earlier: EarlierRun | None = None,
) -> Dataset:
    images, labels, _, groups, split_by, *_ = audited
    vocabulary, fingerprint = labels.vocabulary, labels.fingerprint()
    kinds = [f"{len(vocabulary.attributes)} attributes", f"{len(vocabulary.objects)} objects"]
    sizes = [
        f"{name} {len(s.files)} images"
        + ("" if not vocabulary.is_pairs else f" of {len(s.pairs)} pairs")
        for name, s in labels.splits.items()
    ]
    if not vocabulary.is_pairs:
        kinds = [f"{len(column.values)} of {shown(column.name)}" for column in vocabulary.columns]
    _LOG.info("Data: %s; %s; fingerprint %.12s", ", ".join(kinds), ", ".join(sizes), fingerprint)

    words = vocabulary.attributes + vocabulary.objects
    word_vectors = np.zeros((len(words), 0), np.float32)
    if with_word_vectors:
        word_vectors = load_word_vectors(
            settings.word_vectors, words, dict(settings.aliases), settings.names
        )

    fingerprints = {
        "labels": fingerprint,
        "word_vectors": hashlib.sha256(word_vectors.tobytes()).hexdigest(),
    }
    if audited.held_rows:
        text_part(_planned_parts(source, settings))  # Before the hours of extraction and training.
    if earlier:
        recipes = source.recipes if isinstance(source, Extraction) else []
        earlier.check(fingerprints, [recipe["weights_sha256"] for recipe in recipes])

    files = labels.files() + [row.image for row in audited.held_rows]
    stores = source.run(images, files) if isinstance(source, Extraction) else source
    found = get_features(images, files, stores)
    ends = np.cumsum([len(split.files) for split in labels.splits.values()])
    *by_split, held = np.split(found.values, ends)
    features = dict(zip(labels.splits, by_split, strict=True))
    new = NewWordImages(held, np.array([row.labels for row in audited.held_rows]))
    fingerprints["features"] = found.fingerprint
    return Dataset(
        images,
        labels,
        features,
        word_vectors,
        found.parts,
        fingerprints,
        groups,
        split_by,
        new if len(held) else None,
    )


def _planned_parts(source: FeaturesFrom, settings: DataSettings) -> list[FeatureSource]:
    if not isinstance(source, Extraction):
        return [FeatureSource(one.loaded.recipe, one.loaded.arrays, 0) for one in source]
    arrays = split_names(settings.arrays.replace("all", "features"))
    return [FeatureSource(recipe, arrays, 0) for recipe in source.recipes]
