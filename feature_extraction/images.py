"""Finding image files, and turning one into the pixels that a backbone takes."""

import contextlib
import dataclasses
import io
import math
import os
import threading
import warnings
from collections.abc import Iterator
from typing import IO, cast

import numpy as np
from etils import epath
from jaxtyping import UInt8
from PIL import Image, ImageOps

from feature_extraction.errors import InputError, first_line
from feature_extraction.folders import BinaryFile

_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff")
# A longer strip would grow to hundreds of megabytes when its short side is enlarged.
_MAX_ASPECT_RATIO = 500
# Above a phone's 200 megapixels and a pixel-shift camera's 400. A pixel takes 4 bytes to decode.
_MAX_PIXELS = 500_000_000
# Larger images take turns, so that memory does not grow with the number of threads.
_LARGE_PIXELS = 64_000_000
_LARGE_IMAGE_TURN = threading.Lock()

# Pillow has one limit for the process, and its default refuses a phone's largest photos. A limit
# that the application chose stays. Up to twice the limit, Pillow would only warn.
if Image.MAX_IMAGE_PIXELS == 2**30 // 12:
    Image.MAX_IMAGE_PIXELS = _MAX_PIXELS
    warnings.filterwarnings("error", f".* limit of {_MAX_PIXELS} ", Image.DecompressionBombWarning)


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """By default the papers' transform: resize the shorter side, crop the centre, normalise."""

    resize: int = 256
    crop: int = 224
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    whole: bool = False  # Both sides are resized, so that nothing is cut off.
    flip: bool = False  # The features are the mean of the picture's and its mirror image's.
    crop_rounds_down: bool = False  # As Transformers does with an odd margin.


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
    resampling = Image.Resampling[preprocessing.interpolation.upper()]
    try:
        with _opened(io.BytesIO(content)) as opened:
            image = _upright_rgb(opened)
            if preprocessing.whole:
                return np.asarray(image.resize((preprocessing.crop,) * 2, resampling))
            shorter = min(image.size)
            width, height = (int(preprocessing.resize * side / shorter) for side in image.size)
            image = image.resize((width, height), resampling)
    except _BadImageError as error:
        raise InputError(f"{name} {error}. Replace or remove it.") from error
    to_pixels = math.floor if preprocessing.crop_rounds_down else round
    left, top = (to_pixels((side - preprocessing.crop) / 2) for side in image.size)
    return np.asarray(image.crop((left, top, left + preprocessing.crop, top + preprocessing.crop)))


def shrink(path: epath.Path, side: int) -> Image.Image:
    """The whole picture, upright and on white, in a square."""
    try:
        with path.open("rb") as file, _opened(file) as image:
            image.draft(None, (2 * side, 2 * side))
            return ImageOps.pad(
                _upright_rgb(image), (side, side), Image.Resampling.LANCZOS, "white"
            )
    except _BadImageError as error:
        raise InputError(f"{path} {error}.") from error


def check_image(path: epath.Path) -> str:
    """Why `decode` would refuse the file, in words that follow its name, or "" if it would not."""
    try:
        with path.open("rb") as file, _opened(file) as image:
            # A JPEG is then read to its end, but only one pixel in 64 is worked out.
            image.draft(None, (1, 1))
            _upright_rgb(image)
    except _BadImageError as error:
        return str(error)
    except FileNotFoundError:
        return "does not exist"
    except OSError as error:
        return f"cannot be read: {error.strerror or first_line(error)}"
    return ""


class _BadImageError(Exception):
    pass


@contextlib.contextmanager
def _opened(file: BinaryFile) -> Iterator[Image.Image]:
    """An image whose header is within the limits. Words the faults found while it is in use."""
    try:
        with Image.open(cast(IO[bytes], file)) as image:
            pixels = image.width * image.height
            if pixels > _MAX_PIXELS:
                raise _BadImageError(f"has more than the limit of {_MAX_PIXELS:,} pixels")
            if max(image.size) > _MAX_ASPECT_RATIO * min(image.size):
                raise _BadImageError(
                    f"is {image.width} x {image.height} pixels; one side may be at most "
                    f"{_MAX_ASPECT_RATIO} times the other"
                )
            with _LARGE_IMAGE_TURN if pixels > _LARGE_PIXELS else contextlib.nullcontext():
                yield image
    except _BadImageError:
        raise
    except Image.UnidentifiedImageError:
        raise _BadImageError("is not an image") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        limit = Image.MAX_IMAGE_PIXELS
        raise _BadImageError(f"has more than the limit of {limit:,} pixels") from None
    except Exception as error:  # Pillow's decoders raise many kinds for a damaged file.
        if "truncated" in str(error).lower():
            raise _BadImageError("is cut short") from error
        raise _BadImageError(f"cannot be decoded: {first_line(error)}") from error


def _upright_rgb(image: Image.Image) -> Image.Image:
    ImageOps.exif_transpose(image, in_place=True)  # This loads the pixels.
    if image.mode.startswith("I"):
        # Pillow would clip 16-bit grey at 255 instead of scaling it.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
