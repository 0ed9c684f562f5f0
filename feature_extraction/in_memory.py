"""Images as programs hold them: bytes, open files, PIL images and arrays."""

import io
import os
from typing import Any

import numpy as np
from PIL import Image

from feature_extraction.common.errors import InputError
from feature_extraction.common.folders import as_path
from feature_extraction.images import ImageSource, is_closed


def is_array(value: Any, dimensions: tuple[int, ...] = (2, 3)) -> bool:
    """Says whether it is an array of NumPy, JAX or PyTorch. A DataFrame has no single dtype."""
    return hasattr(value, "dtype") and getattr(value, "ndim", 0) in dimensions


def is_in_memory(value: Any) -> bool:
    kinds = bytes | bytearray | memoryview | Image.Image
    return isinstance(value, kinds) or hasattr(value, "read") or is_array(value)


def as_source(image: Any) -> tuple[str, ImageSource]:
    """Returns the file name of an image in memory, or "", and a form that can be decoded."""
    if isinstance(image, Image.Image):
        name = os.fsdecode(getattr(image, "filename", ""))
        if name and is_closed(image) and image.tell() == 0:
            # Its pixels were never read, so they cannot differ from its file's first frame.
            return name, as_path(name)
        return name, image
    if is_array(image):
        return "", _from_array(np.asarray(image))
    if not hasattr(image, "read"):
        return "", bytes(image)
    name = getattr(image, "name", "")
    if isinstance(image, io.TextIOBase) or getattr(image, "closed", False):
        raise InputError(f"The file {name or 'object'} must be open, and in binary mode.")
    if hasattr(image, "seekable") and image.seekable():
        image.seek(0)  # A file that was just written or read is at its end. Pillow rewinds too.
    return name if isinstance(name, str) else "", image.read()


def _from_array(pixels: np.ndarray) -> Image.Image:
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    has_image_shape = pixels.size > 0 and pixels.shape[2:] in ((), (3,), (4,))
    if pixels.dtype.kind not in "buif" or not has_image_shape:
        raise InputError(
            "An image's array must be numbers, height x width with 1, 3 (RGB) or 4 channels last; "
            f"this one is {pixels.dtype} of shape {pixels.shape}."
        )
    low, high = pixels.min(), pixels.max()
    white = 1 if pixels.dtype.kind in "bf" and high <= 1 else 255
    if pixels.dtype == np.uint16 and high > 255:
        white = 65535
    if not 0 <= low <= high <= white:
        raise InputError(
            f"An image's array has values from {low:g} to {high:g}. Give 0 to 255, or floats from "
            "0 to 1, before any normalisation."
        )
    return Image.fromarray(np.rint(pixels * np.float32(255 / white)).astype(np.uint8))
