"""A recipe says how pixels become features. Stores and runs record it, and it is followed here."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from feature_extraction.backbones.resnet import OUTPUT_SIZES
from feature_extraction.backbones.resnet_weights import convert_resnet18
from feature_extraction.encoder import Encoder
from feature_extraction.errors import InputError
from feature_extraction.images import Preprocessing
from feature_extraction.weights import Weights


def make_recipe(weights: Weights) -> dict[str, Any]:
    return {
        "backbone": "resnet18",
        "weights": weights.name,
        "weights_sha256": weights.sha256,
        "preprocessing": dataclasses.asdict(Preprocessing()),
    }


def follow_recipe(recipe: Mapping[str, Any], weights: Weights) -> Encoder:
    """The only way from a recipe to a network, so that new images get what the stored ones got."""
    if recipe["backbone"] != "resnet18":
        raise InputError(
            f"This release has no backbone {recipe['backbone']}. Upgrade hidc_tce_jax."
        )
    steps: Any = {
        k: tuple(v) if isinstance(v, list) else v for k, v in recipe["preprocessing"].items()
    }
    backbone = convert_resnet18(weights.read(), weights.name)
    return Encoder(backbone, Preprocessing(**steps), OUTPUT_SIZES)


def name_weights(recipe: Mapping[str, Any]) -> str:
    return f"{recipe['weights']}, sha256 {recipe['weights_sha256'][:8]}"
