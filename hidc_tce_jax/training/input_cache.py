"""The slow inputs of a run, kept for the next one: a sweep's runs mostly share them."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from hidc_tce_jax.data.dataset import Dataset, EarlierRun, load_dataset
from hidc_tce_jax.data.listing import Listing
from hidc_tce_jax.methods import method_of
from hidc_tce_jax.methods.contract import Method
from hidc_tce_jax.scoring.spec import ModelSpec
from hidc_tce_jax.settings import RunSettings

T = TypeVar("T")


class InputCache:
    def __init__(self, listing: Listing | None = None, dataset: Dataset | None = None) -> None:
        self._listing = listing  # In place of `data.root`.
        self._dataset = dataset  # In place of all `data` settings.
        self._latest: dict[str, tuple[Any, Any]] = {}

    def dataset(self, settings: RunSettings, earlier: EarlierRun | None = None) -> Dataset:
        if self._dataset:
            return self._dataset
        kind, model_settings = method_of(settings)
        source, needs_pairs = (
            (settings.data, kind.needs_word_vectors(model_settings)),
            not kind.for_columns,
        )
        _, latest = self._latest.get("dataset", (None, None))
        if earlier and latest and latest.fingerprints != earlier.fingerprints:
            self._latest.clear()  # This run may go on from another revision or split.
        del latest
        return self._reuse(
            "dataset",
            (source, needs_pairs),
            lambda: load_dataset(*source, earlier, self._listing, needs_pairs),
        )

    def fitted(self, run: ModelSpec) -> dict[str, np.ndarray]:
        kind, model_settings = method_of(run.settings, run.task)
        if inspect.getattr_static(kind, "fit") is inspect.getattr_static(Method, "fit"):
            return {}  # It fits nothing, so a scaled copy of the features is spared.
        source, dataset = (kind, model_settings, run.settings.data), self.dataset(run.settings)
        return self._reuse(
            "fitted", source, lambda: kind.fit(model_settings, run.task, run.examples(dataset))
        )

    def _reuse(self, name: str, source: Any, make: Callable[[], T]) -> T:
        if name not in self._latest or self._latest[name][0] != source:
            self._latest.pop(name, None)  # Freed first: two data sets may not fit in memory.
            self._latest[name] = source, make()
        return self._latest[name][1]
