"""Does what `hidc-tce train` does, for an epoch or two, and prints each part's CPU seconds.

Usage: python -m benchmarks.rehearsal.stopwatch CONFIG OVERRIDES_AS_JSON [FLAGS]
"""

import dataclasses
import json
import time
from typing import Any
from unittest import mock

import jax
from absl import flags
from etils import epath

from feature_extraction.common.command import run_command
from feature_extraction.common.folders import remove_folder
from hidc_tce_jax import load_config
from hidc_tce_jax.methods import check_settings
from hidc_tce_jax.runs.run import Run
from hidc_tce_jax.settings import RunSettings
from hidc_tce_jax.training.input_cache import InputCache
from hidc_tce_jax.training.loop import train_run
from hidc_tce_jax.training.runner import Runner
from hidc_tce_jax.training.validation import Validator
from hidc_tce_jax.training.workflow import train_model

# Beside a longer epoch compiling hardly counts, so no second one is needed to time it.
_LONG_EPOCH_SECONDS = 30
_PROBE_SECONDS = 1
_WORKDIR = flags.DEFINE_string("workdir", "", "Without one, it only extracts the features.")
_MOST_SECONDS = flags.DEFINE_float("open_world_seconds", 0, "A slower one is timed in part.")


def time_training(
    settings: RunSettings, workdir: epath.Path, inputs: InputCache
) -> tuple[float, float]:
    """Trains or resumes, and returns the seconds of the last epoch and of its validation."""
    advance, score, marks = Runner.advance, Validator.score, []

    def timed_advance(runner: Runner) -> None:
        marks.append(time.process_time())
        advance(runner)
        runner.wait()
        marks.append(time.process_time())

    def timed_score(*arguments: Any) -> Any:
        jax.block_until_ready(arguments)
        marks.append(time.process_time())
        return score(*arguments)

    with (
        mock.patch.object(Runner, "advance", timed_advance),
        mock.patch.object(Validator, "score", timed_score),
    ):
        train_run(settings, workdir, inputs)
    began, trained, validated = marks[-3:]
    return trained - began, validated - trained


def time_open_world(run: Run) -> float:
    """Returns the seconds that scoring one image against every pair takes, timed on a few."""
    trained, features = run.seeds[0], run.held_out("test").features
    pairs, images = run.spec.vocabulary.all_pairs(), 0
    for index, chunk in enumerate(trained.score_chunks(features, pairs)):
        if not index:  # The first chunk embeds the pairs and compiles.
            began = time.process_time()
            continue
        images += len(chunk)
        if time.process_time() - began > _PROBE_SECONDS:
            break
    return (time.process_time() - began) / max(images, 1)


def measure(preset: RunSettings, workdir: epath.Path, most_seconds: float) -> dict[str, Any]:
    """The run's ending is left out if the open world would take more than `most_seconds`."""
    if workdir.exists():  # A run that resumed would seem faster.
        remove_folder(workdir)

    def shortened(epochs: int) -> RunSettings:
        train = dataclasses.replace(preset.train, epochs=epochs, validate_every=1)
        return dataclasses.replace(preset, train=train)

    inputs, settings = InputCache(), shortened(1)
    epoch, validation = time_training(settings, workdir, inputs)
    until_now = time.process_time()
    if epoch < _LONG_EPOCH_SECONDS:
        epoch, validation = time_training(settings := shortened(2), workdir, inputs)
    images = {split: len(rows) for split, rows in inputs.dataset(settings).features.items()}
    each = time_open_world(Run.open(workdir))
    times = {
        "epochs": preset.train.epochs,
        "validate_every": preset.train.validate_every,
        "set_up": until_now - epoch - validation,
        "epoch": epoch,
        "validation": validation,
        "ending": each * images["val"],
        "open_world": each * (images["val"] + images["test"]),
    }
    if times["open_world"] > most_seconds:
        return times | {"is_scaled": True}
    began = time.process_time()
    train_model(settings, workdir, inputs, refit=None)
    return times | {"ending": time.process_time() - began, "is_scaled": False}


def main(arguments: list[str]) -> None:
    config, overrides = arguments
    settings = check_settings(load_config(config, json.loads(overrides)))
    if _WORKDIR.value:
        print(json.dumps(measure(settings, epath.Path(_WORKDIR.value), _MOST_SECONDS.value)))
    else:
        InputCache().dataset(settings)


if __name__ == "__main__":
    run_command(main, takes_arguments=True)
