"""The sizes of the work, and its files: drawn JPEGs with labels, and random backbones."""

import pathlib
from typing import NamedTuple

import numpy as np
from safetensors.numpy import save_file

from benchmarks.pictures import draw_pictures
from benchmarks.problems import SIZES, Size, write_benchmark
from hidc_tce_jax.checking.inputs import random_resnet18

_PATCH = 16
_RESNET18_FLOPS = 3.627e9  # For an image of 224 pixels.


class Sizes(NamedTuple):
    matrix: int
    side: int  # Of an image, in pixels.
    width: int  # Of the ViT.
    depth: int
    method_width: int  # Of HiDC and TCE. 0 keeps the papers'.
    extracted: int  # How many images an extraction has.
    tuning_batch: int
    data: Size
    held_out: tuple[int, int]  # Images for validation and for the test.
    epochs: int  # Of the training command.
    seconds: float  # For how long the work is repeated.


FULL = Sizes(8192, 224, 768, 12, 0, 4096, 64, SIZES["ut_zappos"], (3214, 2914), 24, 1.5)
QUICK = Sizes(256, 32, 64, 1, 8, 4, 2, Size(3, 3, 5, 9, 20), (7, 7), 1, 0)


class Inputs(NamedTuple):
    folder: pathlib.Path
    sizes: Sizes

    @property
    def images(self) -> pathlib.Path:
        return self.folder / "data/images"

    @property
    def extracted_files(self) -> list[pathlib.Path]:
        return sorted(self.images.iterdir())[: self.sizes.extracted]

    def weights(self, backbone: str) -> pathlib.Path:
        return self.folder / backbone / "model.safetensors"

    def flops(self, backbone: str) -> float:
        """Returns the operations in the products and convolutions of one image's forward pass."""
        side, width = self.sizes.side, self.sizes.width
        if backbone == "resnet":
            return _RESNET18_FLOPS * (side / 224) ** 2
        tokens = (side // _PATCH) ** 2 + 1
        block = 12 * tokens * width**2 + 2 * tokens**2 * width
        return 2 * (3 * side**2 * width + self.sizes.depth * block)


def write_inputs(inputs: Inputs) -> None:
    sizes = inputs.sizes
    write_benchmark(inputs.images.parent, sizes.data, *sizes.held_out)
    draw_pictures(inputs.images, sizes.data.images + sum(sizes.held_out))
    for backbone, tensors in {"resnet": random_resnet18(0), "vit": _random_vit(sizes)}.items():
        inputs.weights(backbone).parent.mkdir()
        save_file(tensors, inputs.weights(backbone))
    for name in ("config.json", "preprocessor_config.json"):  # Empty, they mean a ViT's defaults.
        inputs.weights("vit").with_name(name).write_text("{}")


def _random_vit(sizes: Sizes) -> dict[str, np.ndarray]:
    """Returns a state dict with Transformers' names and shapes."""
    width, random = sizes.width, np.random.default_rng(0)
    block = {f"attention.attention.{name}": (width, width) for name in ("query", "key", "value")}
    block |= {"attention.output.dense": (width, width)}
    block |= {"intermediate.dense": (4 * width, width), "output.dense": (width, 4 * width)}
    layers: dict[str, tuple[int, ...]] = {
        "embeddings.patch_embeddings.projection": (width, 3, _PATCH, _PATCH),
        "layernorm": (width,),
    }
    for number in range(sizes.depth):
        layers |= {f"encoder.layer.{number}.{name}": shape for name, shape in block.items()}
        layers |= {f"encoder.layer.{number}.layernorm_{n}": (width,) for n in ("before", "after")}

    def draw(*shape: int) -> np.ndarray:
        return 0.02 * random.standard_normal(shape, np.float32)

    tensors = {
        "embeddings.cls_token": draw(1, 1, width),
        "embeddings.position_embeddings": draw(1, (sizes.side // _PATCH) ** 2 + 1, width),
    }
    for name, shape in layers.items():
        tensors[f"{name}.weight"] = draw(*shape) + 1 if "layernorm" in name else draw(*shape)
        tensors[f"{name}.bias"] = draw(shape[0])
    return tensors
