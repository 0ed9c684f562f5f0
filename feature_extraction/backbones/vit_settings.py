"""What a transformer's tensors do not show, from the two JSON files that Transformers saves."""

import math
from collections.abc import Mapping
from typing import Any

from PIL import Image

from feature_extraction.backbones.vit import ACTIVATIONS
from feature_extraction.images import Preprocessing

# The makers' values, for what the files leave out.
_EPSILONS = {"vit": 1e-12, "dinov2": 1e-6, "clip": 1e-5}
_PREPROCESSING = {
    "vit": Preprocessing(224, 224, "bilinear", (0.5,) * 3, (0.5,) * 3, whole=True),
    "dinov2": Preprocessing(256, 224, "bicubic"),
    "clip": Preprocessing(
        224,
        224,
        "bicubic",
        (0.48145466, 0.4578275, 0.40821073),
        (0.26862954, 0.26130258, 0.27577711),
    ),
}


def read_network(family: str, config: Mapping[str, Any]) -> dict[str, Any]:
    """From config.json. With 0 heads, a head has the usual 64 channels."""
    own = config.get("vision_config", config)
    activation = own.get("hidden_act", "quick_gelu" if family == "clip" else "gelu")
    if activation not in ACTIVATIONS:
        raise ValueError(f"hidden_act is {activation}, not one of {', '.join(ACTIVATIONS)}")
    return {
        "heads": int(own.get("num_attention_heads", 0)),
        "epsilon": float(own.get("layer_norm_eps", _EPSILONS[family])),
        "activation": activation,
    }


def read_preprocessing(family: str, config: Mapping[str, Any]) -> Preprocessing:
    """From preprocessor_config.json."""
    usual = _PREPROCESSING[family]
    whole = not config.get("do_center_crop", not usual.whole)
    resize = _side(config.get("size", usual.resize))
    filter_ = config.get("resample", Image.Resampling[usual.interpolation.upper()])
    mean, std = config.get("image_mean", usual.mean), config.get("image_std", usual.std)
    if not config.get("do_normalize", True):
        mean, std = (0,) * 3, (1,) * 3
    mean, std = tuple(map(float, mean)), tuple(map(float, std))
    if len(mean) != 3 or len(std) != 3 or not all(map(math.isfinite, mean + std)) or min(std) <= 0:
        raise ValueError("image_mean must have three finite values, and image_std three above 0")
    return Preprocessing(
        resize=resize,
        crop=resize if whole else _side(config.get("crop_size", usual.crop)),
        interpolation=Image.Resampling(filter_).name.lower(),
        mean=mean,
        std=std,
        whole=whole,
        crop_rounds_down=not whole,
    )


def _side(size: int | Mapping[str, int]) -> int:
    if not isinstance(size, Mapping):
        return int(size)
    sides = {side for side in size.values() if side}
    if len(sides) != 1:
        raise ValueError(f"the size {size} is not a square")
    return int(sides.pop())
