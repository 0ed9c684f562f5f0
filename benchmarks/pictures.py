"""Made-up JPEGs, and a run that was trained on some."""

import pathlib
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image

from feature_extraction.common.cores import usable_cores
from hidc_tce_jax import Model


def draw_pictures(folder: pathlib.Path, count: int) -> pathlib.Path:
    """Writes pictures of smooth blotches, of the size of UT-Zappos's photos."""
    blotches = np.random.default_rng(0).integers(0, 256, (count, 12, 16, 3), np.uint8)
    folder.mkdir()

    def draw(number: int) -> None:
        picture = Image.fromarray(blotches[number]).resize((136, 102), Image.Resampling.BICUBIC)
        picture.save(folder / f"{number:06d}.jpg")

    with ThreadPoolExecutor(usable_cores()) as pool:
        list(pool.map(draw, range(count)))
    return folder


def draw_large_pictures(folder: pathlib.Path, count: int) -> pathlib.Path:
    """Writes copies of eight pictures like a phone's: 12 megapixels, 3 to 4 MB, and detailed."""
    random = np.random.default_rng(0)
    folder.mkdir()
    for number in range(min(count, 8)):
        picture = Image.new("RGB", (4, 3), "grey")
        for width in (16, 64, 256, 1024, 4000):
            smooth = np.asarray(picture.resize((width, width * 3 // 4), Image.Resampling.BICUBIC))
            detail = random.standard_normal(smooth.shape, np.float32) * 120 / width**0.38
            picture = Image.fromarray((smooth + detail).clip(0, 255).astype(np.uint8))
        picture.save(folder / f"{number:06d}.jpg", quality=92)
    for number in range(8, count):
        shutil.copy(folder / f"{number % 8:06d}.jpg", folder / f"{number:06d}.jpg")
    return folder


def train_run(scratch: pathlib.Path, weights: str) -> pathlib.Path:
    """Trains the recommended model on made-up pictures of 16 attributes and 12 objects."""
    files = sorted(draw_pictures(scratch / "images", 464).iterdir())
    pairs = [(f"a{n % 16}", f"o{(n + n // 48) % 12}") for n in range(116)] * 4
    model = Model("recommended", {"data.weights": weights, "train.epochs": 2})
    model.fit(files, pairs, workdir=scratch / "run", refit=False)
    return scratch / "run"
