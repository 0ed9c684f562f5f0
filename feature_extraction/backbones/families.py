"""The table of backbones, and the way from a weights file to the network of its family."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from feature_extraction.backbones import resnet_weights, transformer_weights
from feature_extraction.backbones.tower import ImageTower
from feature_extraction.backbones.transformer_settings import (
    Variant,
    read_network,
    read_processor,
)
from feature_extraction.common.errors import InputError, name_some
from feature_extraction.images import Preprocessing
from feature_extraction.weights import Tensors, WeightsFile


class Family(NamedTuple):
    marker: str  # A tensor's name, after renaming, that no family further down the table has.
    variant: Variant | None = None  # A ResNet has none.
    has_text_tower: bool = False


_CLIP = Preprocessing(
    224, 224, "bicubic", (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
)
_DINOV2 = Preprocessing(256, 224, "bicubic")
_VIT = Preprocessing(224, 224, "bilinear", (0.5,) * 3, (0.5,) * 3, whole=True)
_SIGLIP = dataclasses.replace(_VIT, interpolation="bicubic", picks_positions=True)
# Recipes record these keys.
FAMILIES = {
    "clip": Family(
        "first_norm.weight",
        Variant("CLIP", _CLIP, 1e-5, "quick_gelu", norm_first=True),
        has_text_tower=True,
    ),
    "siglip": Family(  # SigLIP 2 has the same design.
        "pooling.fc1.weight",
        Variant("SigLIP", _SIGLIP, 1e-6, "gelu_pytorch_tanh", has_class_token=False),
        has_text_tower=True,
    ),
    "dinov2": Family("blocks.0.out.scale", Variant("DINOv2", _DINOV2, 1e-6, has_scales=True)),
    "vit": Family("class_token", Variant("ViT", _VIT, 1e-12)),
    "resnet50": Family("layer1.0.conv3.weight"),
    "resnet34": Family("layer3.2.conv1.weight"),
    "resnet18": Family("layer1."),
}


def family_of(tensors: Tensors, source: str) -> str:
    """Returns the name of the nearest family. Its conversion reports whatever does not fit."""
    names = transformer_weights.image_tensors(tensors)
    is_transformer = "class_token" in names
    if not is_transformer:
        names = resnet_weights.torchvision_tensors(tensors)
    for family, (marker, variant, _) in FAMILIES.items():
        if bool(variant) == is_transformer and any(name.startswith(marker) for name in names):
            return family
    raise InputError(
        f"{source} is not a ResNet-18, -34 or -50, nor a Transformers ViT, DINOv2, CLIP or "
        f"SigLIP. It holds: {name_some(tensors, 3) or 'nothing'}."
    )


def identify(weights: WeightsFile) -> tuple[str, dict[str, Any], Preprocessing]:
    """Returns the family, the settings that the tensors do not show, and the preprocessing."""
    tensors = weights.read()
    family = family_of(tensors, weights.name)
    if not (variant := FAMILIES[family].variant):
        return family, {}, Preprocessing()
    network = read_network(variant, weights, "vision_config")
    resolution = transformer_weights.trained_resolution(tensors)
    return family, network, read_processor(variant, weights, resolution)


def image_tower(
    family: str, weights: WeightsFile, network: Mapping[str, Any], view: Preprocessing
) -> ImageTower:
    tensors, source = weights.read(), weights.name
    if variant := FAMILIES[family].variant:
        return transformer_weights.convert_vision(variant, tensors, network, view, source)
    return resnet_weights.convert_resnet(tensors, family, source)
