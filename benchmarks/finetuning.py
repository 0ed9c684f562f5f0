"""A fine-tuning step of the config `finetuned`: the project beside PyTorch, on the same layers."""

import argparse
import pathlib
import tempfile

from benchmarks.pictures import draw_pictures
from benchmarks.pytorch.finetuning import stepper
from benchmarks.timing import alternate, print_table
from feature_extraction.weights import find_weights
from hidc_tce_jax import load_config
from hidc_tce_jax.data.extraction import planned_passes
from hidc_tce_jax.methods import check_settings
from hidc_tce_jax.scoring.spec import ModelSpec
from hidc_tce_jax.training.input_cache import InputCache
from hidc_tce_jax.training.input_pipeline import TUNING_STEPS_PER_CALL
from hidc_tce_jax.training.runner import Runner


def measure(options: argparse.Namespace, scratch: pathlib.Path) -> None:
    changes = {"data.root": scratch / "labels.csv", "data.weights": options.weights}
    changes |= {"finetune.frozen_epochs": 0, "train.epochs": 1000}
    settings = check_settings(load_config("finetuned", changes))
    # Without a validation set, a call of the runner is an epoch's steps and nothing else.
    steps, size = TUNING_STEPS_PER_CALL, settings.train.batch_size
    files = sorted(draw_pictures(scratch / "images", steps * size).iterdir())
    rows = (f"{file},a{n % 16},o{n % 13},train\n" for n, file in enumerate(files))
    (scratch / "labels.csv").write_text("image,attribute,object,split\n" + "".join(rows))
    inputs = InputCache()
    spec = ModelSpec.plan(settings, inputs.dataset(settings))
    runner = Runner(spec, inputs)
    runner.start()
    first = min(int(path.split(".")[1]) for path in runner.abstract().backbone)
    tensors = find_weights(options.weights).read()
    side = planned_passes(settings.data)[0][1].resolution
    theirs = stepper(tensors, first, side, size, len(spec.task.seen_pairs))
    contenders = {
        "this project": runner.advance,
        "PyTorch": lambda: [theirs() for _ in range(steps)],
    }
    timings = alternate(contenders, options.rounds)
    print_table(
        f"{steps} steps of {size} images, with {settings.finetune.rates}",
        [
            {
                "Contender": name,
                "Seconds": timing,
                "Images a second": f"{steps * size / timing.median:.0f}",
            }
            for name, timing in timings.items()
        ],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", default="timm/resnet18.a1_in1k")
    parser.add_argument("--rounds", type=int, default=5)
    with tempfile.TemporaryDirectory() as scratch:
        measure(parser.parse_args(), pathlib.Path(scratch))


if __name__ == "__main__":
    main()
