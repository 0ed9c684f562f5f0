"""Reads what a transformer's tensors do not show from the JSON files that Transformers saves."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Mapping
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


def read_network(variant: Variant, weights: WeightsFile, tower: str) -> dict[str, Any]:
    """Returns the settings of one tower in config.json. With 0 heads, each has 64 channels."""
    with _naming_faults(weights, "config.json"):
        config = _read_or_warn(variant, weights, "config.json")
        config = config.get(tower, config)
        activation = config.get("hidden_act", variant.activation)
        if activation not in ACTIVATIONS:
            raise ValueError(f"hidden_act is {activation}, not one of {', '.join(ACTIVATIONS)}")
        return {
            "heads": int(config.get("num_attention_heads", 0)),
            "epsilon": float(config.get("layer_norm_eps", variant.epsilon)),
            "activation": activation,
        }


def read_processor(variant: Variant, weights: WeightsFile, resolution: int) -> Preprocessing:
    """Returns the image processor's preprocessing. `resolution` is that of training, or 0."""
    usual = variant.preprocessing
    if resolution and usual.resize == usual.crop:
        # These families take the size that they were trained at, unless a processor says more.
        usual = dataclasses.replace(usual, resize=resolution, crop=resolution)
    # Transformers 5 nests the settings in this file. Offline, the hub's cache may lack it.
    with _naming_faults(weights, "processor_config.json"), contextlib.suppress(InputError):
        config = weights.read_beside("processor_config.json") or {}
        if "image_processor" in config:
            return _preprocessing(usual, config["image_processor"])
    with _naming_faults(weights, "preprocessor_config.json"):
        config = _read_or_warn(variant, weights, "preprocessor_config.json")
        return _preprocessing(usual, config.get("image_processor", config))


def _read_or_warn(variant: Variant, weights: WeightsFile, name: str) -> Any:
    if (config := weights.read_beside(name)) is None:
        message = "There is no %s beside %s, so %s's usual values are taken."
        _LOG.warning(message, name, weights.name, variant.title)
    return config or {}


@contextlib.contextmanager
def _naming_faults(weights: WeightsFile, name: str) -> Iterator[None]:
    """Turns the errors that a file's wrong values cause into one that names the file."""
    try:
        yield
    except InputError:
        raise
    except (ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise InputError(f"{name} of {weights.name} is not usable: {first_line(error)}.") from error


def _preprocessing(usual: Preprocessing, config: Mapping[str, Any]) -> Preprocessing:
    whole = not config.get("do_center_crop", not usual.whole)
    resize = _side(config.get("size", usual.resize))
    resampling = config.get("resample", Image.Resampling[usual.interpolation.upper()])
    mean, std = config.get("image_mean", usual.mean), config.get("image_std", usual.std)
    if not config.get("do_normalize", True):
        mean, std = (0,) * 3, (1,) * 3
    # The encoder divides by 255, so another factor moves into the mean and the deviation.
    factor = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
    mean, std = (tuple(float(x) / round(255 * factor, 6) for x in xs) for xs in (mean, std))
    return Preprocessing(
        resize=resize,
        crop=resize if whole else _side(config.get("crop_size", usual.crop)),
        interpolation=Image.Resampling(resampling).name.lower(),
        mean=mean,
        std=std,
        whole=whole,
        crop_rounds_down=not whole,
        picks_positions=usual.picks_positions,
    )


def _side(size: int | Mapping[str, int]) -> int:
    if not isinstance(size, Mapping):
        return int(size)
    sides = {side for side in size.values() if side}
    if len(sides) != 1:
        raise ValueError(f"the size {size} is not a square")
    return int(sides.pop())
