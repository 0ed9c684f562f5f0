"""Times the answer for one new photo, from a process's start and from Python, beside timm."""

import argparse
import functools
import os
import pathlib
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping

from PIL import Image

from benchmarks.commands import own_cache
from benchmarks.pictures import train_run
from benchmarks.pytorch import one_photo
from benchmarks.timing import alternate, print_table
from feature_extraction.weights import find_weights
from hidc_tce_jax import Model

_WEIGHTS = "timm/resnet18.a1_in1k"
_WARM_CALLS = 20


def compare(title: str, contenders: Mapping[str, Callable[[], object]], rounds: int) -> None:
    """Prints each contender's time, and its ratio to the first one's."""
    timings = alternate(contenders, rounds)
    first = next(iter(timings.values())).median
    print_table(
        title,
        [
            {
                "Contender": name,
                "Seconds": timing,
                "Relative": f"{timing.median / first:.2f}",
                "The very first": f"{timing.first:.2f}",
            }
            for name, timing in timings.items()
        ],
    )


def measure(scratch: pathlib.Path, rounds: int) -> None:
    run, saved, photo = train_run(scratch, _WEIGHTS), scratch / "model", str(scratch / "new.jpg")
    (model := Model.load(run)).save(saved)
    Image.effect_noise((136, 102), 40).convert("RGB").save(photo)
    weights, predict = str(find_weights(_WEIGHTS).path), ["-m", "hidc_tce_jax.cli", "predict"]
    commands = {
        "only JAX and Flax": ["-c", "import jax, flax.nnx; jax.devices()"],
        "a run folder": [*predict, f"--workdir={run}", photo],
        "a saved model": [*predict, f"--workdir={saved}", photo],
        "timm": ["-m", one_photo.__name__, weights, photo],
    }
    start = functools.partial(subprocess.run, check=True, capture_output=True)
    processes = {k: functools.partial(start, [sys.executable, *v]) for k, v in commands.items()}
    compare("From the start of a process", processes, rounds)
    theirs = one_photo.load(weights)
    warm = {
        "timm": lambda: [theirs(photo) for _ in range(_WARM_CALLS)],
        "this project": lambda: [model.predict(photo) for _ in range(_WARM_CALLS)],
    }
    compare(f"{_WARM_CALLS} calls from Python", warm, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= own_cache(pathlib.Path(scratch, "cache"))
        measure(pathlib.Path(scratch), options.rounds)


if __name__ == "__main__":
    main()
