"""What a transformer's tensors do not show, from the two JSON files that Transformers saves."""

import functools
import logging
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from PIL import Image

from feature_extraction.backbones.transformer import ACTIVATIONS
from feature_extraction.common.errors import InputError, first_line
from feature_extraction.images import Preprocessing
from feature_extraction.weights import WeightsFile

_LOG = logging.getLogger(__name__)


class Variant(NamedTuple):
    """A family's design, and its makers' values for what the files leave out."""

    title: str
    preprocessing: Preprocessing
    epsilon: float
    activation: str = "gelu"
    norm_first: bool = False
    has_scales: bool = False
    has_class_token: bool = True


def read_config(variant: Variant, weights: WeightsFile) -> tuple[dict[str, Any], Preprocessing]:
    network = _read(variant, weights, functools.partial(_network, "vision_config"), "config.json")
    return network, _read(variant, weights, _preprocessing, "preprocessor_config.json")


def read_text_config(variant: Variant, weights: WeightsFile) -> dict[str, Any]:
    return _read(variant, weights, functools.partial(_network, "text_config"), "config.json")


def _read(
    variant: Variant, weights: WeightsFile, parse: Callable[[Variant, Any], Any], name: str
) -> Any:
    try:
        if (settings := weights.read_beside(name)) is None:
            message = "There is no %s beside %s, so %s's usual values are taken."
            _LOG.warning(message, name, weights.name, variant.title)
        return parse(variant, settings or {})
    except InputError:
        raise
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{name} of {weights.name} is not usable: {first_line(error)}.") from error


def _network(tower: str, variant: Variant, config: Mapping[str, Any]) -> dict[str, Any]:
    """From config.json. With 0 heads, a head has the usual 64 channels."""
    own = config.get(tower, config)
    activation = own.get("hidden_act", variant.activation)
    if activation not in ACTIVATIONS:
        raise ValueError(f"hidden_act is {activation}, not one of {', '.join(ACTIVATIONS)}")
    return {
        "heads": int(own.get("num_attention_heads", 0)),
        "epsilon": float(own.get("layer_norm_eps", variant.epsilon)),
        "activation": activation,
    }


def _preprocessing(variant: Variant, config: Mapping[str, Any]) -> Preprocessing:
    """From preprocessor_config.json."""
    usual = variant.preprocessing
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
