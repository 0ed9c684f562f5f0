"""An opened image of any mode, depth and orientation as upright RGB of a given size."""

from collections.abc import Callable

import numpy as np
from PIL import ExifTags, Image

from feature_extraction.colour import to_srgb

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS, _FROM_THE_END = (5, 6, 7, 8), (3, 4, 7, 8)
_STRIP_PIXELS = 2**20


class BadImageError(Exception):
    """Its text follows the image's name."""


class Upright:
    """It loads the image, and never changes it. With `srgb` it follows the colour profile."""

    def __init__(self, image: Image.Image, srgb: bool = False) -> None:
        image.load()
        self._to_srgb = to_srgb(image) if srgb else None
        self._image, self._orientation = image, _orientation(image)
        self._to_bytes = _byte_scale(image)
        self.size = image.size[::-1] if self._orientation in _SIDEWAYS else image.size

    def resize(
        self,
        size: tuple[int, int],
        resampling: Image.Resampling,
        box: tuple[float, float, float, float] | None = None,
    ) -> Image.Image:
        image = self._image
        if image.mode != "RGB" or image.has_transparency_data or self._orientation in _TURNS:
            # A strip at a time, because each step on the whole would make another copy of it.
            image, (width, height) = Image.new("RGB", self.size), self.size
            step = max(1, _STRIP_PIXELS // width)
            for top in range(0, height, step):
                image.paste(self._rows(top, min(top + step, height)), (0, top))
        image = image.resize(size, resampling, box)
        # After the resizing, since converting a large photo would take longer than decoding it.
        return self._to_srgb(image) if self._to_srgb and self._image.mode != "CMYK" else image

    def _rows(self, top: int, bottom: int) -> Image.Image:
        (width, height), is_sideways = self.size, self._orientation in _SIDEWAYS
        if self._orientation in _FROM_THE_END:
            top, bottom = height - bottom, height - top
        part = self._image.crop((top, 0, bottom, width) if is_sideways else (0, top, width, bottom))
        if self._orientation in _TURNS:
            part = part.transpose(_TURNS[self._orientation])
        if self._to_bytes:
            part = Image.fromarray(self._to_bytes(np.asarray(part)).astype(np.uint8))
        if self._to_srgb and part.mode == "CMYK":
            return self._to_srgb(part)
        if part.has_transparency_data:
            part = Image.alpha_composite(
                Image.new("RGBA", part.size, "white"), part.convert("RGBA")
            )
        return part if part.mode == "RGB" else part.convert("RGB")


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Of many kinds. Viewers too show an image with broken EXIF as it is stored.
        return 1


def _byte_scale(image: Image.Image) -> Callable[[np.ndarray], np.ndarray] | None:
    """For grey that is not stored in bytes, which Pillow would clip at 255.

    Such a file seldom says what is white, so that is the first usual value that none exceeds.
    """
    if image.mode != "F" and not image.mode.startswith("I"):
        return None
    step, (width, height) = max(1, _STRIP_PIXELS // image.width), image.size
    boxes = ((0, top, width, min(top + step, height)) for top in range(0, height, step))
    ends = np.array(
        [(strip.min(), strip.max()) for strip in map(np.asarray, map(image.crop, boxes))]
    )
    low, high = ends.min(), ends.max()
    # Filters overshoot a little.
    if image.mode == "F" and -0.25 <= low <= high <= 1.25:
        return lambda values: np.rint(values.clip(0, 1) * 255)
    if not 0 <= low <= high < 2**16:
        raise BadImageError(
            f"has values from {low:g} to {high:g}, not within 0 to 1, 255 or 65,535; "
            "save it with 8 bits"
        )
    stated = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample)
    bits = 12 if stated == (12,) else 8 if high < 2**8 else 16
    return lambda values: values // 2 ** (bits - 8)
