"""PyTorch's cells, eager or at its best. In their processes JAX has only the CPU."""

import functools
import pathlib
import tempfile

import jax
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import commands, pytorch
from benchmarks.accelerator.inputs import Inputs
from benchmarks.cases import Case
from benchmarks.pytorch.extraction import extract, in_bfloat16, make_loader
from benchmarks.pytorch.finetuning import stepper
from benchmarks.pytorch.resnet import ResNet18
from benchmarks.pytorch.training import Loop
from benchmarks.pytorch.vit import ViT
from benchmarks.timing import Speed, Timing, sustained
from feature_extraction.common.cores import usable_cores
from feature_extraction.images import Preprocessing
from feature_extraction.recipes import Options, make_recipe, read_preprocessing
from feature_extraction.weights import WeightsFile, find_weights
from hidc_tce_jax import load_config
from hidc_tce_jax.training.input_pipeline import TUNING_STEPS_PER_CALL

jax.config.update("jax_platforms", "cpu")  # It only draws the first weights.


def platform() -> str:
    """Returns JAX's name for the kind of device that PyTorch runs on."""
    return "gpu" if pytorch.DEVICE.type == "cuda" else "cpu"


def product(inputs: Inputs, dtype: str) -> Speed:
    size = inputs.sizes.matrix
    timing = sustained(pytorch.product(size, dtype), inputs.sizes.seconds / 2)
    return Speed(2 * size**3 / 1e9, timing, 1e9)


def training(inputs: Inputs, method: str, is_best: bool) -> Speed:
    images = inputs.sizes.data.images
    case = Case(f"{method}:ut_zappos", images=images, width=inputs.sizes.method_width)
    loop = functools.partial(Loop, settings=case.settings, problem=case.problem)
    # The factored form has the project's algebra, and so its count of operations.
    rows = torch.arange(min(case.settings.train.batch_size, images), device=pytorch.DEVICE)
    counted = loop(case.baseline("Factored"))
    with FlopCounterMode(display=False) as counter:
        counted.loss(rows).backward()
    epoch = loop(case.baseline("Factored" if is_best else "Plain"), is_graphed=is_best)
    flops = counter.get_total_flops() / len(rows)
    return Speed(images, sustained(epoch, inputs.sizes.seconds), flops)


def extraction(inputs: Inputs, backbone: str, is_best: bool) -> Speed:
    """As on the project's side, each round reads the weights. The workers start only once."""
    torch.backends.cudnn.benchmark = is_best
    weights, preprocessing = _backbone(inputs, backbone)
    paths = inputs.extracted_files
    loader = make_loader(paths, 128, usable_cores() if is_best else 0, preprocessing)

    def work() -> None:
        tensors = weights.read()
        network = (ViT(tensors, preprocessing) if backbone == "vit" else ResNet18(tensors)).forward
        output = inputs.folder / f"{backbone}-{'best' if is_best else 'eager'}.npy"
        extract(in_bfloat16(network) if is_best else network, loader, output)

    return Speed(len(paths), sustained(work, inputs.sizes.seconds))


def tuning(inputs: Inputs, is_best: bool) -> Speed:
    sizes, (weights, preprocessing) = inputs.sizes, _backbone(inputs, "vit")
    shape = sizes.tuning_batch, sizes.side, sizes.side, 3
    pixels = torch.randint(256, shape, dtype=torch.uint8, device=pytorch.DEVICE)
    network = ViT(weights.read(), preprocessing)
    steps = stepper(network, pixels, sizes.data.seen_pairs, TUNING_STEPS_PER_CALL, is_best)
    return Speed(TUNING_STEPS_PER_CALL * len(pixels), sustained(steps, sizes.seconds))


def command(inputs: Inputs, is_best: bool) -> Speed:
    sizes, output = inputs.sizes, pathlib.Path(tempfile.mkdtemp(dir=inputs.folder))
    options = {"weights": inputs.weights("resnet"), "images": inputs.images, "output": output}
    numbers = {"side": sizes.side, "train": sizes.data.images, "pairs": sizes.data.seen_pairs}
    numbers |= {"epochs": sizes.epochs, "best": int(is_best)}
    numbers |= {"batch": load_config("recommended:ut_zappos").train.batch_size}
    flags = (f"--{name}={value}" for name, value in (options | numbers).items())
    cost = commands.run(output, "benchmarks.pytorch.script", *flags)
    return Speed(1, Timing(cost.seconds, [cost.seconds]))


def _backbone(inputs: Inputs, backbone: str) -> tuple[WeightsFile, Preprocessing]:
    weights = find_weights(str(inputs.weights(backbone)))
    return weights, read_preprocessing(make_recipe(weights, Options(resolution=inputs.sizes.side)))
