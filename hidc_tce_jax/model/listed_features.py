"""Features for a list of images: stored rows where the same content has any, the rest computed."""

import logging
import threading
from collections.abc import Sequence

import numpy as np
from etils import epath
from jaxtyping import Float

from feature_extraction.batches import compute_features
from feature_extraction.common.errors import InputError
from feature_extraction.images import ImageSource
from feature_extraction.store import Features
from hidc_tce_jax.model.backbone import Backbone
from hidc_tce_jax.model.images import screen

_LOG = logging.getLogger(__name__)
_LOADING = threading.Lock()  # So that threads do not each load the backbone.


def listed_features(
    images: Sequence[tuple[str, ImageSource]], backbones: Sequence[Backbone], skip_bad: bool
) -> Features:
    """In the order of `images`, without those that are skipped."""
    with _LOADING:
        parts = [_stored_rows(backbone, images) for backbone in backbones]
        new = [n for n in range(len(images)) if not all(n in rows for rows in parts)]
        encoders = [backbone.encoder for backbone in backbones] if new else []
    if len(new) < len(images):
        _LOG.info(
            "The features of %d of %d images were stored.", len(images) - len(new), len(images)
        )
    usable = [new[position] for position in screen([images[n] for n in new], skip_bad)]
    for backbone, encoder, rows in zip(backbones, encoders, parts, strict=False):
        if lacking := [n for n in usable if n not in rows]:
            values = compute_features(encoder, [images[n][1] for n in lacking], backbone.arrays)
            rows |= zip(lacking, values, strict=True)
    if not (kept := [n for n in range(len(images)) if all(n in rows for rows in parts)]):
        raise InputError("None of the images can be used.")
    features = np.hstack([np.stack([rows[n] for n in kept]) for rows in parts])
    return Features(features, [images[n][0] for n in kept])


def _stored_rows(
    backbone: Backbone, images: Sequence[tuple[str, ImageSource]]
) -> dict[int, Float[np.ndarray, " size"]]:
    paths = {n: source for n, (_, source) in enumerate(images) if isinstance(source, epath.Path)}
    rows: dict[int, np.ndarray] = {}
    if known := backbone.known_images:
        for stamps, arrays in known.find(paths, backbone.arrays):
            rows |= zip(stamps, np.hstack(list(arrays.values())), strict=True)
    return rows
