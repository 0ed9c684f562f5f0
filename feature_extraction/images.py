"""Turns an image, in a file or in memory, into the pixels that a backbone takes."""

import contextlib
import dataclasses
import importlib.util
import io
import math
import threading
import warnings
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
from etils import epath
from jaxtyping import UInt8
from PIL import Image, ImageOps

from feature_extraction.colour import to_srgb
from feature_extraction.common.errors import InputError, first_line
from feature_extraction.common.workers import LARGE_PIXELS
from feature_extraction.pixels import BadImageError, Upright, size_as_shown

ImageSource: TypeAlias = epath.Path | bytes | Image.Image

# A longer strip would grow to hundreds of megabytes when its short side is enlarged.
_MAX_ASPECT_RATIO = 500
# This is above a phone's 200 megapixels and a pixel-shift camera's 400.
_MAX_PIXELS = 500_000_000
# Large images take turns, so that memory does not grow with the number of threads.
_LARGE_IMAGE_TURN = threading.Lock()
# A draft is rougher than a resized picture, so the resizing is left this factor to smooth it.
_DRAFT_MARGIN = 1.4

# Pillow has one limit for the process, and its default refuses a phone's largest photos. A limit
# that the application chose stays. Up to twice the limit, Pillow would only warn.
if Image.MAX_IMAGE_PIXELS == 2**30 // 12:
    Image.MAX_IMAGE_PIXELS = _MAX_PIXELS
    warnings.filterwarnings("error", f".* limit of {_MAX_PIXELS} ", Image.DecompressionBombWarning)

_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")
if _HAS_HEIC := importlib.util.find_spec("pi_heif") is not None:
    import pi_heif

    pi_heif.register_heif_opener()


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """How a picture becomes a network's input. The defaults are the papers' transform."""

    resize: int = 256
    crop: int = 224
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    whole: bool = False  # Both sides are resized, so that nothing is cut off.
    flip: bool = False  # The features are the mean of the picture's and its mirror image's.
    crop_rounds_down: bool = False  # Transformers rounds an odd margin down.
    draft: bool = False  # A large JPEG is decoded at down to an eighth of its size.
    srgb: bool = False  # A picture with a colour profile is converted to sRGB.
    picks_positions: bool = False  # At another size, patches keep trained position embeddings.

    def __post_init__(self) -> None:
        if not all(type(side) is int and side > 0 for side in (self.resize, self.crop)):
            raise ValueError("the sizes to resize and crop to must be whole numbers above 0")
        if self.interpolation.upper() not in Image.Resampling.__members__:
            raise ValueError(f"there is no interpolation {self.interpolation}")
        numbers = *self.mean, *self.std
        is_usable = len(self.mean) == len(self.std) == 3 and all(map(math.isfinite, numbers))
        if not is_usable or min(self.std) <= 0:
            raise ValueError("the mean must have three finite values, and the std three above 0")


def decode(
    content: bytes | Image.Image, preprocessing: Preprocessing, name: str
) -> UInt8[np.ndarray, "size size 3"]:
    """Decodes, resizes and crops, with torchvision's rounding at each step."""
    resampling = Image.Resampling[preprocessing.interpolation.upper()]
    with _upright(content, name, preprocessing, preprocessing.resize) as upright:
        if preprocessing.whole:
            return np.asarray(upright.resize((preprocessing.crop,) * 2, resampling))
        shorter = min(upright.size)
        width, height = (int(preprocessing.resize * side / shorter) for side in upright.size)
        image = upright.resize((width, height), resampling)
    to_pixels = math.floor if preprocessing.crop_rounds_down else round
    left, top = (to_pixels((side - preprocessing.crop) / 2) for side in image.size)
    return np.asarray(image.crop((left, top, left + preprocessing.crop, top + preprocessing.crop)))


def decode_whole(
    content: bytes | Image.Image, preprocessing: Preprocessing, name: str, size: tuple[int, int]
) -> UInt8[np.ndarray, "height width 3"]:
    """Decodes the whole picture, and squeezes it to that width and height."""
    with _upright(content, name, preprocessing, max(size)) as upright:
        resampling = Image.Resampling[preprocessing.interpolation.upper()]
        return np.asarray(upright.resize(size, resampling))


def upright_size(path: str) -> tuple[int, int]:
    """Returns the picture's width and height as a viewer shows it, if it can from the header."""
    try:
        with _opened(epath.Path(path)) as image:
            return size_as_shown(image)
    except BadImageError as error:
        raise InputError(f"{path} {error}. Replace or remove it.") from error


@contextlib.contextmanager
def _upright(
    content: bytes | Image.Image, name: str, preprocessing: Preprocessing, side: int
) -> Iterator[Upright]:
    """Opens the image. A JPEG's draft may have fewer pixels, but has enough for `side`."""
    try:
        with _opened(content) as opened:
            # A user's own image is not changed.
            if preprocessing.draft and isinstance(content, bytes):
                opened.draft(None, (round(_DRAFT_MARGIN * side),) * 2)
            yield Upright(opened, preprocessing.srgb)
    except BadImageError as error:
        raise InputError(f"{name} {error}. Replace or remove it.") from error


def shrink(path: epath.Path, side: int, squeezes: bool = False) -> Image.Image:
    """Returns a square thumbnail: the whole picture on white, or squeezed to fit if asked."""
    try:
        with _opened(path) as image:
            image.draft(None, (2 * side, 2 * side))
            upright = Upright(image, srgb=True)
            width, height = (
                side if squeezes else max(1, round(side * length / max(upright.size)))
                for length in upright.size
            )
            small = upright.resize((width, height), Image.Resampling.LANCZOS)
    except BadImageError as error:
        raise InputError(f"{path} {error}.") from error
    return ImageOps.pad(small, (side, side), color="white")


def check_image(source: ImageSource) -> str:
    """Returns why `decode` would refuse the image, in words that follow its name, or ""."""
    try:
        with _opened(source) as image:
            # A JPEG is still read to its end, but only one pixel in 64 is worked out.
            if image is not source and image.format in ("JPEG", "MPO"):
                image.draft(None, (1, 1))
            Upright(image)
    except BadImageError as error:
        return str(error)
    except FileNotFoundError:
        return "does not exist"
    except OSError as error:
        return f"cannot be read: {error.strerror or first_line(error)}"
    return ""


def has_colour_profile(source: ImageSource) -> bool:
    """Says whether the picture has a profile other than sRGB. Only its header is read."""
    with contextlib.suppress(BadImageError, OSError), _opened(source) as image:
        return to_srgb(image) is not None
    return False


def is_closed(image: Image.Image) -> bool:
    """Says whether the image's file was closed before Pillow, which is lazy, read its pixels."""
    file = getattr(image, "fp", None)
    return bool(getattr(image, "tile", None)) and (file is None or getattr(file, "closed", False))


@contextlib.contextmanager
def _opened(source: ImageSource) -> Iterator[Image.Image]:
    """Opens an image within the limits, and turns Pillow's faults into a `BadImageError`."""
    with contextlib.ExitStack() as stack:
        if not isinstance(source, Image.Image):
            file: Any = io.BytesIO(source) if isinstance(source, bytes) else source.open("rb")
            stack.enter_context(file)
        elif is_closed(source):
            raise BadImageError("was closed before its pixels were read")
        try:
            is_open = isinstance(source, Image.Image)
            image: Any = source if is_open else stack.enter_context(Image.open(file))
            _check_size(*image.size)
            if image.width * image.height > LARGE_PIXELS:
                stack.enter_context(_LARGE_IMAGE_TURN)
            yield image
        except BadImageError:
            raise
        except Image.UnidentifiedImageError:
            file.seek(4)
            if file.read(8) in _HEIC_BRANDS and not _HAS_HEIC:
                raise BadImageError("is HEIC, which needs a decoder: pip install pi-heif") from None
            raise BadImageError("is not an image of a kind that can be read") from None
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            limit = Image.MAX_IMAGE_PIXELS
            raise BadImageError(f"has more than the limit of {limit:,} pixels") from None
        except Exception as error:  # Pillow's decoders raise many kinds for a damaged file.
            if "truncated" in str(error).lower():
                raise BadImageError("is cut short") from error
            raise BadImageError(f"cannot be decoded: {first_line(error)}") from error


def _check_size(width: int, height: int) -> None:
    if not width * height:
        raise BadImageError("has no pixels")
    if width * height > _MAX_PIXELS:
        raise BadImageError(f"has more than the limit of {_MAX_PIXELS:,} pixels")
    if max(width, height) > _MAX_ASPECT_RATIO * min(width, height):
        raise BadImageError(
            f"is {width} x {height} pixels; one side may be at most {_MAX_ASPECT_RATIO} times "
            "the other"
        )
