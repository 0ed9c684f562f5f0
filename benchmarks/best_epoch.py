"""What choosing the epoch on the test set would gain: an oracle, which no result may rest on.

python -m benchmarks.best_epoch --config=hidc:ut_zappos_old --config.data.root=ut-zap50k
    [--config.KEY=VALUE] [--metric=hidc.h_mean]

It scores the test set after every epoch, and prints the last epoch's figure beside the best one's.
"""

import dataclasses
import sys
import tempfile

import numpy as np
from absl import flags
from etils import epath

from benchmarks.timing import print_table
from feature_extraction.common.command import run_command, split_overrides
from hidc_tce_jax import evaluate_run, load_config
from hidc_tce_jax.methods import check_settings
from hidc_tce_jax.settings import RunSettings, flatten
from hidc_tce_jax.training.input_cache import InputCache
from hidc_tce_jax.training.loop import train_run


def measure(settings: RunSettings, metric: str) -> list[dict[str, object]]:
    inputs, by_epoch = InputCache(), []
    with tempfile.TemporaryDirectory() as folder:
        for epochs in range(1, settings.train.epochs + 1):
            train = dataclasses.replace(settings.train, epochs=epochs, keep="last")
            train_run(dataclasses.replace(settings, train=train), epath.Path(folder), inputs)
            by_epoch.append([flatten(seed)[metric] for seed in evaluate_run(folder)["seeds"]])
    rows = {"the last": by_epoch[-1], "oracle: the best on test": np.max(by_epoch, axis=0)}
    return [
        {"Epoch": name, metric: f"{np.mean(x):.1f}", "By seed": " ".join(f"{v:.1f}" for v in x)}
        for name, x in rows.items()
    ]


def main(overrides: dict[str, str]) -> None:
    settings = check_settings(load_config(_CONFIG.value, overrides))
    print_table(_CONFIG.value, measure(settings, _METRIC.value))


if __name__ == "__main__":
    _CONFIG = flags.DEFINE_string("config", None, "A config and its preset.", required=True)
    _METRIC = flags.DEFINE_string("metric", "hidc.h_mean", "A key of `evaluate --json`.")
    sys.argv[:], given = split_overrides(sys.argv)
    run_command(lambda: main(given))
