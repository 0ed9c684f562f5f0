"""All that describes a model but its weights: settings, words, pairs and features."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from feature_extraction.common.errors import InputError
from feature_extraction.recipes import read_preprocessing, recorded_weights
from feature_extraction.texts import TextEncoder
from hidc_tce_jax.data.dataset import Dataset
from hidc_tce_jax.data.image_features import FeatureSource
from hidc_tce_jax.data.labels import BLANK, LabelIds, Vocabulary, distinct, rows_of
from hidc_tce_jax.data.prompts import Prompter
from hidc_tce_jax.data.value_pairs import MissingPairs, find_missing_pairs
from hidc_tce_jax.methods import check_settings, find_method
from hidc_tce_jax.methods.contract import Examples, NewWords, Task
from hidc_tce_jax.settings import RunSettings

SPEC_ARRAYS = ("word_vectors", "feature_mean", "feature_scale")
QUADRANTS = "stage4_grid"  # The array that a method may read in place of patch tokens.


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    settings: RunSettings
    vocabulary: Vocabulary
    pairs: dict[str, LabelIds]  # The listed pairs of each split.
    sources: tuple[FeatureSource, ...]  # The backbones' outputs that are joined as its features.
    fingerprints: dict[str, str]
    word_vectors: Float[np.ndarray, "words word_size"]
    feature_mean: Float[np.ndarray, " size"]
    feature_scale: Float[np.ndarray, " size"]
    images: str | None = None  # The folder that the files' paths started from, if known.
    is_benchmark: bool = False  # Whether the data lists the pairs that its images may show.
    new_words: NewWords | None = None
    text_size: int = 0
    seen_slots: int = 0  # Only a padded fold has these.
    # The width of a patch token, if the tuned backbone adds those after the sources' columns.
    token_size: int = 0
    # Each source's text tower, once it was needed. Converting its weights takes seconds.
    _text_encoders: dict[int, TextEncoder] = dataclasses.field(default_factory=dict, repr=False)

    @classmethod
    def plan(cls, settings: RunSettings, dataset: Dataset) -> "ModelSpec":
        if dataset.product_column:  # A new table may have no labels by which to tell that.
            data = dataclasses.replace(settings.data, product_column=dataset.product_column)
            settings = dataclasses.replace(settings, data=data)
        train = dataset.features["train"]
        mean, scale = np.zeros(train.shape[1]), np.ones(train.shape[1])
        if settings.data.standardize:
            mean = train.mean(0, dtype=np.float64)
            # In blocks, because `std` would hold all the deviations in float64.
            blocks = np.array_split(train, -(-len(train) // 4096))
            spread = np.sqrt(sum(np.sum((x - mean) ** 2, axis=0) for x in blocks) / len(train))
            # A feature that hardly varies in training must not be blown up elsewhere.
            scale = np.maximum(spread, 0.01 * spread.mean() or 1.0)
        spec = cls(
            settings,
            dataset.labels.vocabulary,
            {name: split.pairs for name, split in dataset.labels.splits.items()},
            dataset.sources,
            dataset.fingerprints,
            dataset.word_vectors,
            mean.astype(np.float32),
            scale.astype(np.float32),
            str(dataset.images),
            dataset.split_by == "benchmark",
        )
        if not find_method(settings.method).uses_text_tower:
            return spec
        prompter = spec.prompter()
        return dataclasses.replace(
            spec, word_vectors=prompter.name_tokens(), text_size=prompter.encoder.size
        )

    @classmethod
    def without_data(
        cls, settings: RunSettings, vocabulary: Vocabulary, source: FeatureSource
    ) -> "ModelSpec":
        """Describes a zero-shot model: it has seen no combination, and lists every pair."""
        pairs = {"train": np.zeros((0, len(vocabulary.columns)), np.int32)}
        if vocabulary.is_pairs:
            pairs["test"] = vocabulary.all_pairs()
        word_vectors = np.zeros((len(vocabulary.attributes + vocabulary.objects), 0), np.float32)
        mean, scale = np.zeros(source.size, np.float32), np.ones(source.size, np.float32)
        return cls(settings, vocabulary, pairs, (source,), {}, word_vectors, mean, scale)

    def to_json(self) -> dict[str, Any]:
        """Returns all but the `SPEC_ARRAYS`."""
        return {
            "config": dataclasses.asdict(self.settings),
            "images": self.images,
            "is_benchmark": self.is_benchmark,
            "new_words": self.new_words,
            "text_size": self.text_size,
            **({"seen_slots": self.seen_slots} if self.seen_slots else {}),
            **({"token_size": self.token_size} if self.token_size else {}),
            "parts": [source._asdict() for source in self.sources],
            "fingerprints": self.fingerprints,
            "vocabulary": self.vocabulary.to_json(),
            "pairs": {name: pairs.tolist() for name, pairs in self.pairs.items()},
        }

    @classmethod
    def from_json(cls, saved: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> "ModelSpec":
        vocabulary, new_words = Vocabulary.from_json(saved["vocabulary"]), saved["new_words"]
        spec = cls(
            check_settings(saved["config"]),
            vocabulary,
            {
                name: np.array(pairs, np.int32).reshape(-1, len(vocabulary.columns))
                for name, pairs in saved["pairs"].items()
            },
            tuple(
                FeatureSource(p["recipe"], tuple(p["arrays"]), p["size"]) for p in saved["parts"]
            ),
            saved["fingerprints"],
            arrays["word_vectors"],
            arrays["feature_mean"],
            arrays["feature_scale"],
            images=saved["images"],
            is_benchmark=saved["is_benchmark"],
            new_words=new_words and NewWords(tuple(new_words[0]), *new_words[1:]),
            text_size=saved["text_size"],
            seen_slots=saved.get("seen_slots", 0),
            token_size=saved.get("token_size", 0),
        )
        spec._check_stored()
        return spec

    def _check_stored(self) -> None:
        """Raises a ValueError for what a damaged or edited manifest would get wrong in silence."""
        columns = self.vocabulary.columns
        for column in columns:
            texts = {value for value in column.values if isinstance(value, str)}
            if len(texts) < len(column.values):
                raise ValueError(f"the values of {column.name} must be different texts")
        sizes = np.array([[len(column.cells) for column in columns]])
        lowest = 0 if self.vocabulary.is_pairs else BLANK
        if any((ids < lowest).any() or (ids >= sizes).any() for ids in self.pairs.values()):
            raise ValueError("its pairs name labels that its vocabulary lacks")
        if not isinstance(self.is_benchmark, bool):
            raise ValueError("is_benchmark must be true or false")
        for recipe in filter(None, (source.recipe for source in self.sources)):
            read_preprocessing(recipe)

    @functools.cached_property
    def task(self) -> Task:
        attributes, objects = self.vocabulary.attributes, self.vocabulary.objects
        attribute_vectors, object_vectors = np.split(self.word_vectors, [len(attributes)])
        has_quadrants = self.text_size and self.sources[0].arrays[-1] == QUADRANTS
        quadrant_size = (len(self.feature_mean) - self.text_size) // 4 if has_quadrants else 0
        return Task(
            len(attributes),
            len(objects),
            len(self.feature_mean),
            self.pairs["train"],
            attribute_vectors,
            object_vectors,
            listed_pairs=distinct(np.concatenate(list(self.pairs.values()))),
            attribute_names=attributes,
            columns=() if self.vocabulary.is_pairs else self.vocabulary.columns,
            new_words=self.new_words,
            part_sizes=tuple(source.size for source in self.sources),
            text_size=self.text_size,
            seen_slots=self.seen_slots,
            token_size=self.token_size or quadrant_size,
        )

    @property
    def default_world(self) -> str:
        """Names the candidates that the model answers among, unless the user gives others."""
        return "listed" if self.is_benchmark else "all"

    @functools.cached_property
    def missing_pairs(self) -> MissingPairs:
        return find_missing_pairs(self.vocabulary.columns, self.pairs["train"])

    def unseen_ratio(self, world: str) -> float:
        """Returns how many unseen pairs the candidates have for each seen one; never 0."""
        if self.vocabulary.is_pairs:
            seen = len(self.pairs["train"])
            unseen = len(self.candidates(world)) - seen
        else:
            unseen, seen = self.missing_pairs.missing, self.missing_pairs.present
        return max(unseen, 1) / max(seen, 1)

    def log_odds_from(self, other: "ModelSpec", world: str) -> float:
        """Returns how much more this model must lift an unseen pair than `other` must.

        The bias lifts each unseen pair, so fewer of them need more of it to reach the same total.
        """
        return math.log(other.unseen_ratio(world) / self.unseen_ratio(world))

    def candidates(self, world: str) -> Int[np.ndarray, "pairs 2"]:
        """Returns the "listed" pairs or "all" of them, sorted."""
        return self.task.listed_pairs if world == "listed" else self.vocabulary.all_pairs()

    def is_unseen(self, pairs: Int[np.ndarray, "n columns"]) -> Bool[np.ndarray, " n"]:
        return rows_of(pairs, self.pairs["train"]) < 0

    def scaled(self, features: Float[np.ndarray, "*n size"]) -> Float[np.ndarray, "*n size"]:
        """Returns the backbone's features as the model takes them."""
        if not self.settings.data.standardize:
            return features.astype(np.float32) if self.token_size else features
        scaled = features - self.feature_mean
        scaled /= self.feature_scale
        return scaled

    def seen_rows(self, dataset: Dataset) -> Int[np.ndarray, " images"]:
        return rows_of(dataset.labels.splits["train"].labels, self.pairs["train"])

    def examples(self, dataset: Dataset) -> Examples:
        train = dataset.labels.splits["train"]
        return Examples(
            dataset.features["train"],
            train.labels[:, 0],
            train.labels[:, -1],
            self.seen_rows(dataset),
            self.prompter(),
            dataset.groups_of(train.files),
            self.scaled,
        )

    def prompter(self) -> Prompter:
        def load() -> TextEncoder:
            self.check_comparable_with_texts()
            return self.text_encoder(0)

        return Prompter(self.vocabulary, self.settings.data.names, load)

    def check_comparable_with_texts(self) -> None:
        (_, arrays, _), *others = self.sources
        if find_method(self.settings.method).reads_tokens and arrays[1:] == (QUADRANTS,):
            arrays = arrays[:1]
        if others or arrays != ("features",) or self.settings.data.standardize:
            raise InputError(
                "Texts can be compared only with one backbone's own output. Set data.arrays="
                "features and data.standardize=False, and join no stores."
            )

    def text_encoder(self, source_index: int) -> TextEncoder:
        if not (recipe := self.sources[source_index].recipe):
            raise InputError("These features do not record their weights. Use a feature store.")
        if source_index not in self._text_encoders:
            self._text_encoders[source_index] = TextEncoder(recorded_weights(recipe))
        return self._text_encoders[source_index]
