"""What `predict` is given, as features: images, lists of a product's photos, or a table."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float

from feature_extraction.common.errors import InputError
from feature_extraction.common.folders import as_path
from hidc_tce_jax.model.features import features_of
from hidc_tce_jax.model.images import gather
from hidc_tce_jax.model.loaded_model import LoadedModel
from hidc_tce_jax.scoring.predictor import Predictor

_TABLE_ENDINGS = (
    *(".csv", ".tsv", ".txt", ".xlsx", ".xlsm", ".parquet", ".json", ".jsonl", ".ndjson"),
    *(".gz", ".bz2", ".xz"),
)


def read_inputs(
    loaded: LoadedModel,
    predictor: Predictor,
    images: Any,
    skip_bad: bool,
    reading: Mapping[str, Any],
) -> tuple[list[dict[str, Any]], Float[np.ndarray, "photos size"], Predictor]:
    """Returns the keys that name each answer, the features, and the predictor for them."""
    reading = {"images" if key == "image_folder" else key: reading[key] for key in reading}
    listed = list(images) if isinstance(images, list | tuple) or hasattr(images, "to_list") else []
    data, labels = listed[0] if len(listed) == 1 else images, None
    if any(isinstance(photos, list | tuple) for photos in listed):
        data, labels = listed, [()] * len(listed)
    elif not (hasattr(data, "columns") or _names_a_table(data)):
        if given := [key for key, value in reading.items() if value]:
            raise InputError(f"Only a table takes the option {' or '.join(given)}.")
        named = gather(images)
        predictor.check_count(len(named))
        usable = features_of(named, loaded.backbones, skip_bad)
        return [{"image": name} for name in usable.files], usable.features, predictor

    from hidc_tce_jax.model.tables import NewTable  # Images do without the readers.

    table = NewTable(loaded, data, reading, skip_bad, labels=labels, reads_labels=False)
    photos, features, predictor = table.read_photos(list(table.cells), predictor, keeps=False)
    names = [
        {"image": next(iter(own)), "images": list(own), "product_id": p.id, "row": p.numbers[0]}
        for p, own in photos.items()
    ]
    return names, features, predictor


def _names_a_table(data: Any) -> bool:
    is_path = isinstance(data, str | os.PathLike)
    return is_path and str(data).lower().endswith(_TABLE_ENDINGS) and not as_path(data).is_dir()
