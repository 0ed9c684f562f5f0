"""Finding image files, and turning one into the pixels that a backbone takes."""

import dataclasses
import io
import os

import numpy as np
from etils import epath
from jaxtyping import UInt8
from PIL import Image, ImageOps

from feature_extraction.errors import InputError, first_line

_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff")
# A longer strip would grow to hundreds of megabytes when its short side is enlarged.
_MAX_ASPECT_RATIO = 500


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """The papers' evaluation transform: resize the shorter side, crop the centre, normalise."""

    resize: int = 256
    crop: int = 224
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)


def find_images(folder: epath.Path) -> list[str]:
    """The sorted relative paths of the images below a folder. Hidden files are passed over."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder of images.")
    found: list[str] = []
    for parent, children, names in os.walk(folder, onerror=_raise, followlinks=True):
        prefix = epath.Path(parent).relative_to(folder)
        # Links are followed, except those that lead back up and would never end.
        above = [epath.Path(os.path.realpath(folder / step)) for step in (prefix, *prefix.parents)]
        targets = {child: os.path.realpath(os.path.join(parent, child)) for child in children}
        children[:] = [
            child
            for child, target in targets.items()
            if not child.startswith(".") and not any(step.is_relative_to(target) for step in above)
        ]
        found += [
            (prefix / name).as_posix()
            for name in names
            if name.lower().endswith(_SUFFIXES) and not name.startswith(".")
        ]
    if not found:
        raise InputError(f"{folder} holds no images ({', '.join(_SUFFIXES)}).")
    return sorted(found)


def _raise(error: OSError) -> None:
    raise error


def decode(
    content: bytes, preprocessing: Preprocessing, name: str
) -> UInt8[np.ndarray, "size size 3"]:
    """Decodes, resizes and crops, with torchvision's rounding at each step."""
    try:
        with Image.open(io.BytesIO(content)) as opened:
            image = _to_rgb(ImageOps.exif_transpose(opened))
    except Image.UnidentifiedImageError:
        raise InputError(f"{name} is not an image. Replace or remove it.") from None
    except Exception as error:  # Pillow's decoders raise many kinds for a damaged file.
        raise InputError(
            f"{name} cannot be decoded: {first_line(error)}. Replace or remove it."
        ) from error
    shorter = min(image.size)
    if max(image.size) > _MAX_ASPECT_RATIO * shorter:
        raise InputError(
            f"{name} is {image.width} x {image.height} pixels; one side may be at most "
            f"{_MAX_ASPECT_RATIO} times the other. Crop or remove it."
        )
    width, height = (int(preprocessing.resize * side / shorter) for side in image.size)
    image = image.resize((width, height), Image.Resampling[preprocessing.interpolation.upper()])
    left, top = (round((side - preprocessing.crop) / 2) for side in image.size)
    return np.asarray(image.crop((left, top, left + preprocessing.crop, top + preprocessing.crop)))


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        # Pillow would clip 16-bit grey at 255 instead of scaling it.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")
