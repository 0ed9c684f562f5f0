"""The backbones, as a table. A new family is a row here, and a name map beside its network."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from feature_extraction.backbones import resnet_weights, transformer_settings, transformer_weights
from feature_extraction.backbones.state_dict import Tensors
from feature_extraction.backbones.text import TextTransformer
from feature_extraction.backbones.tower import ImageTower
from feature_extraction.backbones.transformer_settings import Variant
from feature_extraction.common.errors import InputError, name_some
from feature_extraction.images import Preprocessing
from feature_extraction.weights import WeightsFile

Network = Mapping[str, Any]  # What the tensors do not show. Recipes record it.


class Family(NamedTuple):
    matches: Callable[[Tensors], bool]
    read_config: Callable[[WeightsFile, Tensors], tuple[Network, Preprocessing]]
    # From the tensors, the network, the resolution, and the weights' name for messages.
    image_tower: Callable[[Tensors, Network, int, str], ImageTower]
    text_tower: Callable[[WeightsFile, Tensors], TextTransformer] | None = None


def _resnet(name: str, mark: str) -> Family:
    return Family(
        functools.partial(resnet_weights.has_tensor, mark),
        lambda *_: ({}, Preprocessing()),
        lambda tensors, _, __, source: resnet_weights.convert_resnet(tensors, name, source),
    )


def _transformer(mark: str, variant: Variant, has_text: bool = False) -> Family:
    def read_config(weights: WeightsFile, tensors: Tensors) -> tuple[Network, Preprocessing]:
        side = transformer_weights.trained_resolution(tensors)
        return transformer_settings.read_config(variant, weights, side)

    def text_tower(weights: WeightsFile, tensors: Tensors) -> TextTransformer:
        network = transformer_settings.read_text_config(variant, weights)
        return transformer_weights.convert_text(variant, tensors, network, weights.name)

    return Family(
        functools.partial(transformer_weights.has_tensor, mark),
        read_config,
        functools.partial(transformer_weights.convert_transformer, variant),
        text_tower if has_text else None,
    )


_CLIP_STEPS = Preprocessing(
    224, 224, "bicubic", (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
)
_DINOV2_STEPS = Preprocessing(256, 224, "bicubic")
_VIT_STEPS = Preprocessing(224, 224, "bilinear", (0.5,) * 3, (0.5,) * 3, whole=True)
_SIGLIP_STEPS = Preprocessing(224, 224, "bicubic", (0.5,) * 3, (0.5,) * 3, whole=True)
# By their names in recipes. The first whose mark is among the tensors is taken.
FAMILIES = {
    "clip": _transformer(
        "first_norm.weight",
        Variant("CLIP", _CLIP_STEPS, 1e-5, "quick_gelu", norm_first=True),
        has_text=True,
    ),
    "siglip": _transformer(  # SigLIP 2 too.
        "pooling.fc1.weight",
        Variant("SigLIP", _SIGLIP_STEPS, 1e-6, "gelu_pytorch_tanh", has_class_token=False),
        has_text=True,
    ),
    "dinov2": _transformer(
        "blocks.0.out.scale", Variant("DINOv2", _DINOV2_STEPS, 1e-6, has_scales=True)
    ),
    "vit": _transformer("class_token", Variant("ViT", _VIT_STEPS, 1e-12)),
    "resnet50": _resnet("resnet50", "layer1.0.conv3.weight"),
    "resnet34": _resnet("resnet34", "layer3.2.conv1.weight"),
    "resnet18": _resnet("resnet18", "layer1."),
}


def family_of(tensors: Tensors, source: str) -> str:
    """The nearest. Its conversion then names whatever does not fit."""
    for name, family in FAMILIES.items():
        if family.matches(tensors):
            return name
    raise InputError(
        f"{source} is not a ResNet-18, -34 or -50, nor a Transformers ViT, DINOv2, CLIP or "
        f"SigLIP. It holds: {name_some(tensors, 3) or 'nothing'}."
    )
