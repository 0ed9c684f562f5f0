"""What a transformer's tensors do not show, from the JSON files that Transformers saves."""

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


def read_config(
    variant: Variant, weights: WeightsFile, side: int
) -> tuple[dict[str, Any], Preprocessing]:
    """`side` is the resolution that the tensors were trained at, or 0."""
    with _reading(variant, weights, "config.json") as config:
        network = _network("vision_config", variant, config)
    if side and variant.preprocessing.resize == variant.preprocessing.crop:
        # These families take the size that they were trained at, unless a processor says more.
        usual = dataclasses.replace(variant.preprocessing, resize=side, crop=side)
        variant = variant._replace(preprocessing=usual)
    with _reading(variant, weights, _processor_file(weights)) as config:
        return network, _preprocessing(variant, config.get("image_processor", config))


def read_text_config(variant: Variant, weights: WeightsFile) -> dict[str, Any]:
    with _reading(variant, weights, "config.json") as config:
        return _network("text_config", variant, config)


def _processor_file(weights: WeightsFile) -> str:
    """Transformers 5 nests the settings in the processor's file, and reads that first."""
    path = None
    with contextlib.suppress(InputError):  # Offline, the hub's cache may have only the other file.
        path = weights.beside(nesting := "processor_config.json")
    return (
        nesting
        if path and b'"image_processor"' in path.read_bytes()
        else "preprocessor_config.json"
    )


@contextlib.contextmanager
def _reading(variant: Variant, weights: WeightsFile, name: str) -> Iterator[Any]:
    try:
        if (settings := weights.read_beside(name)) is None:
            message = "There is no %s beside %s, so %s's usual values are taken."
            _LOG.warning(message, name, weights.name, variant.title)
        yield settings or {}
    except InputError:
        raise
    except (ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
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
    """From the image processor's settings."""
    usual = variant.preprocessing
    whole = not config.get("do_center_crop", not usual.whole)
    resize = _side(config.get("size", usual.resize))
    filter_ = config.get("resample", Image.Resampling[usual.interpolation.upper()])
    mean, std = config.get("image_mean", usual.mean), config.get("image_std", usual.std)
    if not config.get("do_normalize", True):
        mean, std = (0,) * 3, (1,) * 3
    # The encoder divides by 255, so another factor moves into the mean and the deviation.
    factor = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
    mean, std = (tuple(float(x) / round(255 * factor, 6) for x in xs) for xs in (mean, std))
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
