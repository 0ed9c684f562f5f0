"""Writes a table with hundreds of pairs and a long tail, from UT-Zappos's training photos.

python -m benchmarks.long_tail --data=ut-zap50k --output=table.csv [--photos=1000] [--by_product]

An attribute becomes a colour with a material, such as "red Suede". A rule on the pixels gives the
colour, so the labels suit a comparison of methods and nothing else.
"""

import csv
import os

import numpy as np
from absl import flags
from jaxtyping import UInt8
from PIL import Image, ImageColor

from feature_extraction.common.command import run_command
from hidc_tce_jax.data.sources import read_labels
from hidc_tce_jax.settings import DataSettings

_COLOURS = ("black", "gray", "silver", "saddlebrown", "tan", "firebrick", "steelblue", "pink")
_BACKGROUND = 240


def name_colour(pixels: UInt8[np.ndarray, "h w 3"]) -> str:
    """Returns the colour nearest to the median of what is not white background."""
    shoe = pixels[pixels.min(axis=2) < _BACKGROUND]
    median = np.median(shoe, axis=0) if len(shoe) else np.full(3, 255)
    return min(_COLOURS, key=lambda name: float(np.linalg.norm(median - ImageColor.getrgb(name))))


def write_table(data: str, output: str, photos: int | None, by_product: bool = False) -> None:
    folder, labels, *_ = read_labels(DataSettings(root=data, split="natural"), [])
    train, names = labels.splits["train"], labels.vocabulary
    # A photo's name is PRODUCT.COLOUR.jpg.
    products = [os.path.basename(file).partition(".")[0] for file in train.files]
    units = np.unique(products, return_inverse=True)[1] if by_product else np.arange(len(products))
    turns = np.argsort(np.random.RandomState(0).permutation(units.max() + 1))
    with open(output, "x", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(["image", "attribute", "object", "product"])
        for row in np.argsort(turns[units], kind="stable")[:photos]:
            path, (a, o) = os.path.abspath(folder / train.files[row]), train.labels[row]
            with Image.open(path) as photo:
                colour = name_colour(np.asarray(photo.convert("RGB")))
            table.writerow(
                [path, f"{colour} {names.attributes[a]}", names.objects[o], products[row]]
            )


if __name__ == "__main__":
    # Flags are global, so defining them on import would clash with other commands' in the tests.
    _DATA = flags.DEFINE_string("data", None, "The UT-Zappos folder.", required=True)
    _OUTPUT = flags.DEFINE_string("output", None, "A new CSV file.", required=True)
    _PHOTOS = flags.DEFINE_integer("photos", None, "Keeps a seeded sample of this size.", 1)
    _WHOLE = flags.DEFINE_bool("by_product", False, "Samples whole products.")
    run_command(lambda: write_table(_DATA.value, _OUTPUT.value, _PHOTOS.value, _WHOLE.value))
