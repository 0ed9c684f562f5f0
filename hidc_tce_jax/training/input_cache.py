"""The slow inputs of a run, kept for the next one: a sweep's runs mostly share them."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from feature_extraction.backbones.tower import ImageTower
from feature_extraction.recipes import load_tower, read_preprocessing, recorded_weights
from hidc_tce_jax.data.dataset import Dataset, EarlierRun, load_dataset
from hidc_tce_jax.data.extraction import FirstPass
from hidc_tce_jax.data.listing import Listing
from hidc_tce_jax.methods import method_of
from hidc_tce_jax.scoring.spec import ModelSpec
from hidc_tce_jax.settings import RunSettings

T = TypeVar("T")


class InputCache:
    def __init__(self, listing: Listing | None = None, dataset: Dataset | None = None) -> None:
        self._listing = listing  # In place of `data.root`.
        self._dataset = dataset  # In place of all `data` settings.
        self._latest: dict[str, tuple[Any, Any]] = {}  # Each input, after its key.

    def dataset(
        self,
        settings: RunSettings,
        earlier: EarlierRun | None = None,
        first_pass: FirstPass | None = None,
    ) -> Dataset:
        """Returns the data. `earlier` describes what the run was trained on, if it resumes."""
        if self._dataset:
            return self._dataset
        method, model_settings = method_of(settings)
        needs_words, needs_pairs = method.needs_word_vectors(model_settings), not method.for_columns
        loaded = self._latest["dataset"][1].fingerprints if "dataset" in self._latest else None
        if earlier and loaded and loaded != earlier.fingerprints:
            self._latest.clear()  # This run may go on from another revision or split.
        return self._reuse(
            "dataset",
            (settings.data, needs_words, needs_pairs),
            lambda: load_dataset(
                settings.data, needs_words, earlier, self._listing, needs_pairs, first_pass
            ),
        )

    def fitted(self, spec: ModelSpec) -> dict[str, np.ndarray]:
        """Returns the first values that the method works out on the host."""
        method, model_settings = method_of(spec.settings, spec.task)
        dataset = self.dataset(spec.settings)
        return self._reuse(
            "fitted",
            (method, model_settings, spec.settings.data),
            lambda: method.fit(model_settings, spec.task, spec.examples(dataset)),
        )

    def image_tower(self, recipe: Mapping[str, Any]) -> ImageTower:
        """Returns the network that a recipe names, for fine-tuning."""
        view = read_preprocessing(recipe)
        key = recipe["weights_sha256"], recipe.get("network"), view.crop, view.picks_positions
        return self._reuse("tower", key, lambda: load_tower(recipe, recorded_weights(recipe))[0])

    def _reuse(self, name: str, key: Any, make: Callable[[], T]) -> T:
        if name not in self._latest or self._latest[name][0] != key:
            self._latest.pop(name, None)  # It is freed first, since two may not fit in memory.
            self._latest[name] = key, make()
        return self._latest[name][1]
