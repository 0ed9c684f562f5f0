"""Converts a picture that has an ICC profile to sRGB, as a viewer does."""

import functools
import io
from collections.abc import Callable

import numpy as np
from PIL import Image

Conversion = Callable[[Image.Image], Image.Image]

_MODES = {"RGB": "RGB", "GRAY": "L", "CMYK": "CMYK"}


def to_srgb(image: Image.Image) -> Conversion | None:
    """Returns None if the picture needs no conversion. A viewer too ignores a broken profile."""
    if not (profile := image.info.get("icc_profile")):
        return None
    if Image.getmodebase(image.mode) == "L" and image.mode not in ("P", "PA"):
        return _conversion(profile, "L")
    return _conversion(profile, "CMYK" if image.mode == "CMYK" else "RGB")


@functools.lru_cache(maxsize=32)
def _conversion(profile: bytes, mode: str) -> Conversion | None:
    from PIL import ImageCms  # Few pictures need it.

    # Threads share a transform, which is safe only without its cache of the last pixel.
    flags = ImageCms.Flags.NOCACHE
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if _MODES.get(source.profile.xcolor_space.strip()) != mode:
            return None
        target = ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(source, target, mode, "RGB", flags=flags)
    except (ImageCms.PyCMSError, OSError, TypeError, UnicodeError):
        return None

    def convert(image: Image.Image) -> Image.Image:
        converted = transform.apply(image.convert(mode))
        converted.info.clear()  # Its new profile has today's date, which would enter a saved copy.
        return converted

    # Many profiles are sRGB itself, and converting from those would only add rounding.
    levels = np.linspace(0, 255, 16).astype(np.uint8)
    probe = Image.fromarray(np.stack(np.meshgrid(levels, levels, levels), -1).reshape(64, 64, 3))
    change = np.asarray(convert(probe), int) - np.asarray(probe.convert(mode).convert("RGB"))
    return convert if np.abs(change).max() > 1 else None
