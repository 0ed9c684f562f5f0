"""Does what `hidc-tce train` does, for an epoch or two, and prints each part's CPU seconds.

Usage: python -m benchmarks.rehearsal.stopwatch CONFIG OVERRIDES_AS_JSON [FLAGS]
"""

import dataclasses
import json
import time
from typing import Any
from unittest import mock

import jax
import numpy as np
from absl import flags
from etils import epath

from feature_extraction.common.command import run_command
from feature_extraction.common.folders import remove_folder
from hidc_tce_jax import load_config
from hidc_tce_jax.arrays import evenly
from hidc_tce_jax.data.dataset import Dataset
from hidc_tce_jax.methods import check_settings
from hidc_tce_jax.runs.run import Run
from hidc_tce_jax.settings import RunSettings
from hidc_tce_jax.training.input_cache import InputCache
from hidc_tce_jax.training.loop import train_run
from hidc_tce_jax.training.runner import Runner
from hidc_tce_jax.training.validation import Validator
from hidc_tce_jax.training.workflow import train_model

_LONG_EPOCH_SECONDS = 100
_PROBE_SECONDS = 1
_SAMPLE_SIZE = 1024  # It is a multiple of every preset's batch size.
_WORKDIR = flags.DEFINE_string("workdir", "", "Without one, it only extracts the features.")
_MOST_SECONDS = flags.DEFINE_float("seconds", 0, "A slower part is timed on a sample alone.")


def time_training(
    preset: RunSettings, workdir: epath.Path, inputs: InputCache, is_long: bool = False
) -> tuple[RunSettings, dict[str, float]]:
    """Trains afresh, and returns the run's settings and the seconds of its parts.

    Beside an epoch that `is_long`, compiling hardly counts, so no second one is needed to time it.
    """
    advance, score, marks = Runner.advance, Validator.score, [time.process_time()]

    def timed_advance(runner: Runner) -> None:
        marks.append(time.process_time())
        advance(runner)
        runner.wait()
        marks.append(time.process_time())

    def timed_score(*arguments: Any) -> Any:
        jax.block_until_ready(arguments)
        marks.append(time.process_time())
        return score(*arguments)

    if workdir.exists():
        remove_folder(workdir)
    with (
        mock.patch.object(Runner, "advance", timed_advance),
        mock.patch.object(Validator, "score", timed_score),
    ):
        for epochs in (1,) if is_long else (1, 2):
            train = dataclasses.replace(preset.train, epochs=epochs, validate_every=1)
            train_run(settings := dataclasses.replace(preset, train=train), workdir, inputs)
    epoch, validation = np.diff(marks[-3:])
    set_up = max(marks[3] - marks[0] - epoch - validation, 0)
    return settings, {"set_up": set_up, "epoch": epoch, "validation": validation}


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


def sample_of(dataset: Dataset) -> Dataset:
    """Returns a few images of each split, with all of its pairs."""
    splits, features = {}, {}
    for name, split in dataset.labels.splits.items():
        rows = evenly(len(split.files), _SAMPLE_SIZE)
        splits[name] = dataclasses.replace(split.take(rows), pairs=split.pairs)
        features[name] = dataset.features[name][rows]
    labels = dataclasses.replace(dataset.labels, splits=splits)
    return dataclasses.replace(dataset, labels=labels, features=features)


def measure(preset: RunSettings, workdir: epath.Path, most_seconds: float) -> dict[str, Any]:
    """Scales each part's time up from a sample, and then runs in full what is not too slow."""
    inputs = InputCache()
    dataset, loading = inputs.dataset(preset), time.process_time()
    images = {split: len(rows) for split, rows in dataset.features.items()}
    _, scaled = time_training(preset, workdir, InputCache(dataset=sample_of(dataset)))
    for part, split in (("epoch", "train"), ("validation", "val")):
        scaled[part] *= max(images[split] / _SAMPLE_SIZE, 1)
    each = time_open_world(Run.open(workdir))
    scaled["ending"] = each * images["val"]
    scaled["open_world"] = each * (images["val"] + images["test"])
    whole: dict[str, float] = {}
    if scaled["epoch"] + scaled["validation"] <= most_seconds:
        settings, whole = time_training(
            preset, workdir, inputs, scaled["epoch"] > _LONG_EPOCH_SECONDS
        )
        if scaled["open_world"] <= most_seconds:
            began = time.process_time()
            train_model(settings, workdir, inputs, refit=None)
            whole["ending"] = time.process_time() - began
    (whole or scaled)["set_up"] += loading
    schedule = {"epochs": preset.train.epochs, "validate_every": preset.train.validate_every}
    return {**schedule, "seconds": most_seconds, "scaled": scaled, "whole": whole}


def main(arguments: list[str]) -> None:
    config, overrides = arguments
    settings = check_settings(load_config(config, json.loads(overrides)))
    if _WORKDIR.value:
        print(json.dumps(measure(settings, epath.Path(_WORKDIR.value), _MOST_SECONDS.value)))
    else:
        InputCache().dataset(settings)


if __name__ == "__main__":
    run_command(main, takes_arguments=True)
