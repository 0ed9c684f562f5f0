"""Draws the demo's pictures: shapes with a surface whose look depends on the shape."""

import colorsys
import io
import math

import numpy as np
from etils import epath
from jaxtyping import Bool, Float
from PIL import Image, ImageDraw

from feature_extraction.common.cache_folder import mark_used
from feature_extraction.common.folders import write_whole
from feature_extraction.images import check_image
from hidc_tce_jax.data.labels import SPLITS, Labels, NamedPair

ATTRIBUTES = ("checked", "dotted", "hollow", "plain", "striped")
OBJECTS = ("circle", "cross", "square", "star", "triangle")
_SIZE = 128
_IMAGES_PER_SEEN_PAIR = {"train": 20, "val": 3, "test": 4}
_IMAGES_PER_UNSEEN_PAIR = 12


def draw_demo(images: epath.Path, one_in: int = 1) -> Labels:
    """Draws the pictures that the folder lacks, and returns all labels.

    Each attribute has two unseen objects. `one_in` thins every pair's pictures by that factor.
    """
    labelled: dict[str, list[tuple[str, NamedPair]]] = {split: [] for split in SPLITS}
    for a, o in np.ndindex(len(ATTRIBUTES), len(OBJECTS)):
        pair = (ATTRIBUTES[a], OBJECTS[o])
        unseen_in = {1: "val", 3: "test"}.get((o - a) % len(OBJECTS))
        counts = {unseen_in: _IMAGES_PER_UNSEEN_PAIR} if unseen_in else _IMAGES_PER_SEEN_PAIR
        folder = "_".join(pair)
        (images / folder).mkdir(parents=True, exist_ok=True)
        mark_used(images / folder)
        splits = [split for split, count in counts.items() for _ in range(0, count, one_in)]
        for number, split in enumerate(splits):
            name = f"{folder}/{number:02d}.jpg"
            if check_image(images / name):  # It is missing or damaged.
                write_whole(images / name, _draw(a, o, np.random.RandomState([a, o, number])))
            labelled[split].append((name, pair))
    pairs = {split: [pair for _, pair in labelled[split]] for split in SPLITS}
    return Labels.from_names(pairs, labelled)


def _draw(attribute: int, object_: int, random: np.random.RandomState) -> bytes:
    corners = _outline(OBJECTS[object_], random.uniform(-0.25, 0.25)) * random.uniform(40, 50)
    corners += _SIZE / 2 + random.uniform(-5, 5, (1, 2))
    inside, edge = Image.new("1", (_SIZE, _SIZE)), Image.new("1", (_SIZE, _SIZE))
    polygon = corners.ravel().tolist()
    ImageDraw.Draw(inside).polygon(polygon, fill=1)
    ImageDraw.Draw(edge).polygon(polygon, outline=1, width=2 + object_ % 3)
    inked = (np.asarray(inside) & _surface(attribute, object_, random)) | np.asarray(edge)
    ink = 255 * np.array(colorsys.hsv_to_rgb(random.uniform(), 0.8, random.uniform(0.4, 0.7)))
    pixels = np.where(inked[..., None], ink, random.uniform(215, 250, 3))
    pixels += random.normal(0, 4, pixels.shape)
    buffer = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(buffer, "JPEG", quality=90)
    return buffer.getvalue()


def _outline(shape: str, turn: float) -> Float[np.ndarray, "corners 2"]:
    if shape == "cross":
        arm = np.array([1 - 0.35j, 1 + 0.35j, 0.35 + 0.35j])
        points = np.concatenate([arm * 1j**quarter for quarter in range(4)])
    else:
        radii = {"circle": [0.9] * 48, "square": [1.1] * 4, "star": [1.1, 0.5] * 5}
        radius = np.array(radii.get(shape, [1.1] * 3))
        start = math.pi / 4 if shape == "square" else -math.pi / 2
        points = radius * np.exp(1j * (start + 2 * math.pi * np.arange(len(radius)) / len(radius)))
    points *= np.exp(1j * turn)
    return np.stack([points.real, points.imag], axis=1)


def _surface(
    attribute: int, object_: int, random: np.random.RandomState
) -> Bool[np.ndarray, "h w"]:
    """Returns where there is ink. Each object has its own scale and direction for a pattern."""
    period, angle = 9 + 1.5 * object_, 0.6 * object_ + random.uniform(-0.1, 0.1)
    y, x = np.indices((_SIZE, _SIZE)) + random.uniform(0, period, (2, 1, 1))
    turned = (x + 1j * y) * np.exp(1j * angle) / period
    u, v = turned.real % 1, turned.imag % 1
    return {
        "checked": (u < 0.5) ^ (v < 0.5),
        "dotted": np.hypot(u - 0.5, v - 0.5) < 0.25,
        "hollow": np.zeros_like(u, bool),
        "plain": np.ones_like(u, bool),
        "striped": u < 0.5,
    }[ATTRIBUTES[attribute]]
