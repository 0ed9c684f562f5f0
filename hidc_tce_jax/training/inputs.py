"""The slow inputs of a run, kept for the next one: a sweep's runs mostly share them."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from hidc_tce_jax.data.dataset import Dataset, load_dataset
from hidc_tce_jax.methods import method_of
from hidc_tce_jax.methods.contract import Examples
from hidc_tce_jax.settings import RunSettings
from hidc_tce_jax.training.run_folder import Run

T = TypeVar("T")


class Inputs:
    def __init__(self) -> None:
        self._latest: dict[str, tuple[Any, Any]] = {}

    def dataset(self, settings: RunSettings) -> Dataset:
        kind, own = method_of(settings)
        source = settings.data, kind.needs_word_vectors(own)
        return self._reuse("dataset", source, lambda: load_dataset(*source))

    def fitted(self, run: Run, examples: Examples) -> dict[str, np.ndarray]:
        kind, own = method_of(run.settings)
        source = kind, own, run.settings.data
        return self._reuse("fitted", source, lambda: kind.fit(own, run.task, examples))

    def _reuse(self, name: str, source: Any, make: Callable[[], T]) -> T:
        if name not in self._latest or self._latest[name][0] != source:
            self._latest.pop(name, None)  # Freed first: two data sets may not fit in memory.
            self._latest[name] = source, make()
        return self._latest[name][1]
