"""Made-up inputs, the same on every machine, so that the check needs no download."""

import numpy as np
from etils import epath
from safetensors.numpy import save_file

from hidc_tce_jax.data.dataset import Dataset
from hidc_tce_jax.data.demo import draw_demo
from hidc_tce_jax.data.labels import Labels

# UT-Zappos's sizes, but for the number of images.
_ATTRIBUTES, _OBJECTS, _FEATURES, _WORD_SIZE = 16, 12, 512, 300
_IMAGES = 2048
_ONE_PICTURE_IN = 4


def made_up_dataset() -> Dataset:
    random = np.random.RandomState(0)
    pairs = [(a, o) for a, o in np.ndindex(_ATTRIBUTES, _OBJECTS) if (a + 3 * o) % 7 < 3]
    names = [(f"a{a}", f"o{o}") for a, o in pairs]
    images = [(f"{row}.jpg", names[row % len(names)]) for row in range(_IMAGES)]
    labels = Labels.from_names({"train": names}, {"train": images})
    a, o = labels.splits["train"].labels.T
    means = random.randn(_ATTRIBUTES, _FEATURES)[a] + random.randn(_OBJECTS, _FEATURES)[o]
    features = np.maximum(means / 4 + random.randn(_IMAGES, _FEATURES), 0).astype(np.float32)
    words = (0.3 * random.randn(_ATTRIBUTES + _OBJECTS, _WORD_SIZE)).astype(np.float32)
    return Dataset(epath.Path(), labels, {"train": features}, words, (), {})


def write_images(folder: epath.Path) -> None:
    """Writes `images/` with a `labels.csv`, and a backbone as `weights.safetensors`."""
    labels = draw_demo(folder / "images", _ONE_PICTURE_IN)
    attributes, objects = labels.vocabulary.attributes, labels.vocabulary.objects
    rows = [
        f"{file},{attributes[a]},{objects[o]},{name}\n"
        for name, split in labels.splits.items()
        for file, (a, o) in zip(split.files, split.labels, strict=True)
    ]
    (folder / "images/labels.csv").write_text("".join(["image,attribute,object,split\n", *rows]))
    save_file(random_resnet18(0), folder / "weights.safetensors")


def random_resnet18(seed: int) -> dict[str, np.ndarray]:
    """Returns a state dict with torchvision's names and shapes."""
    random = np.random.RandomState(seed)
    tensors = {"fc.weight": np.zeros((10, 512)), "fc.bias": np.zeros(10)}

    def add(convolution: str, norm: str, inputs: int, outputs: int, size: int) -> None:
        shape = (outputs, inputs, size, size)
        tensors[f"{convolution}.weight"] = random.randn(*shape) / (size * inputs**0.5)
        for part in ("weight", "running_var"):
            tensors[f"{norm}.{part}"] = random.uniform(0.5, 1.5, outputs)
        for part in ("bias", "running_mean"):
            tensors[f"{norm}.{part}"] = 0.1 * random.randn(outputs)
        tensors[f"{norm}.num_batches_tracked"] = np.zeros(1)

    add("conv1", "bn1", 3, 64, 7)
    inputs = 64
    for stage, width in enumerate((64, 128, 256, 512), start=1):
        for block in (f"layer{stage}.0", f"layer{stage}.1"):
            add(f"{block}.conv1", f"{block}.bn1", inputs, width, 3)
            add(f"{block}.conv2", f"{block}.bn2", width, width, 3)
            if inputs != width:
                add(f"{block}.downsample.0", f"{block}.downsample.1", inputs, width, 1)
            inputs = width
    return {name: tensor.astype(np.float32) for name, tensor in tensors.items()}
