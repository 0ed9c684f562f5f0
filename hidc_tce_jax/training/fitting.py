"""Trains on whatever `Model.fit` was given."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from etils import epath

from feature_extraction.common.errors import InputError
from hidc_tce_jax.data.readers.dataframe import is_dataframe, read_dataframe, read_labelled
from hidc_tce_jax.training.config_files import settings_of
from hidc_tce_jax.training.input_cache import InputCache
from hidc_tce_jax.training.refitting import train_and_refit


def fit_run(
    config: Any,
    overrides: Mapping[str, Any],
    data: Any,
    labels: Iterable[Any] | None,
    workdir: epath.Path,
    refit: bool | None,
) -> dict[str, Any] | None:
    """The validation figures, as `train_and_evaluate` gives them."""
    is_path = isinstance(data, str | os.PathLike) and labels is None
    if labels is None and not is_path and not is_dataframe(data):
        raise InputError(
            "The data must be a table's path, a folder, a pandas or Polars DataFrame, or images "
            f"with their labels; this is a {type(data).__name__}, and there are no labels."
        )
    changes = {**overrides, "data.root": os.fspath(data) if is_path else ""}
    settings, listing = settings_of(config, changes), None
    if labels is not None:
        listing = read_labelled(data, labels, settings.data)
    elif not is_path:
        listing = read_dataframe(data, settings.data)
    return train_and_refit(settings, workdir, InputCache(listing), refit)
