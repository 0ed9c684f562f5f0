"""Trains a model. Run the same command again to resume.

Usage: hidc-tce train [DATA] [--config=NAME[:PRESET]] [--workdir=RUN] [--config.KEY=VALUE]

DATA is a table, a folder of images or a benchmark. Without it, a config runs the demo. The
benchmarks' presets are ut_zappos, mit_states, cgqa, ut_zappos_old and mit_states_old. Common keys
are data.weights, train.epochs, seed and num_seeds. From --columns on, --KEY is --config.data.KEY.

Example: hidc-tce train catalogue.csv --columns=colour,material,type --workdir=run
"""

import logging
import shlex
import sys
from collections.abc import Sequence
from typing import Any

from absl import flags

from feature_extraction.common.command import (
    NextArgument,
    one_argument,
    run_command,
    split_overrides,
)
from feature_extraction.common.errors import InputError
from hidc_tce_jax.data_flags import define_data_flags, with_data_flags
from hidc_tce_jax.settings import RunSettings

_LOG = logging.getLogger("hidc_tce_jax.main")
_CONFIG = flags.DEFINE_string(
    "config", "", "A name such as hidc, or a file; then :PRESET. Default: recommended."
)
_WORKDIR = flags.DEFINE_string("workdir", "", "Default: under runs/, named after the settings.")
_REFIT = flags.DEFINE_bool(
    "refit", None, "Then train on every row. Default: if the data has no split of its own."
)


def main(overrides: dict[str, Any], data: Sequence[str] = ()) -> None:
    from feature_extraction.common import hosts
    from feature_extraction.common.folders import as_path
    from hidc_tce_jax import evaluate_run
    from hidc_tce_jax.formats import RUN_FORMAT
    from hidc_tce_jax.reporting.terminal.results import HEADLINES, format_results
    from hidc_tce_jax.runs.identity import default_workdir
    from hidc_tce_jax.training.input_cache import InputCache
    from hidc_tce_jax.training.workflow import train_model

    job = hosts.everyone()
    with job.in_step():
        settings = _settings(overrides, data)
    workdir = _WORKDIR.value or default_workdir(settings)
    results = train_model(settings, as_path(workdir), InputCache(), _REFIT.value)
    if not job.is_first:
        return
    if settings.data.demo:
        results = evaluate_run(workdir)
    if results is None:
        print("This split has no validation set, so the run keeps its last epoch.")
    else:
        print(format_results(results, HEADLINES))
    if "test" in RUN_FORMAT.read(as_path(workdir))["pairs"]:
        command = f"hidc-tce evaluate --workdir={shlex.quote(workdir)}"
        _LOG.info("\nAll test figures: %s", command)
    else:
        _LOG.info("\nThis split has no test set, so there are no test figures.")


def _settings(overrides: dict[str, Any], data: Sequence[str]) -> RunSettings:
    from hidc_tce_jax.methods import check_settings
    from hidc_tce_jax.presets import locate
    from hidc_tce_jax.training.config_files import load_config, names_data, override

    has_data = any(data) or names_data(overrides)
    config = load_config(_CONFIG.value or "recommended", has_data=has_data)
    for key, value in overrides.items():
        section, name = locate(config, key)
        follows_switch = isinstance(value, NextArgument) and isinstance(section.get(name), bool)
        # In `--config.finetune.augment labels.csv`, the second word is the data and not a value.
        if follows_switch and value.lower() not in ("true", "false"):
            return _settings(overrides | {key: True}, [*data, str(value)])
    if root := one_argument(data, overrides.get("data.root", ""), "the data"):
        overrides = overrides | {"data.root": root}
    if not _CONFIG.value and "data.root" not in overrides:
        raise InputError("Name the data, such as labels.csv. The demo is --config=hidc.")
    return check_settings(override(config, overrides))


if __name__ == "__main__":
    # These are not defined on import, since a program may have flags of the same names.
    define_data_flags(trains=True)
    sys.argv[:], given = split_overrides(sys.argv)
    run_command(
        lambda data: main(with_data_flags(given), data), across_hosts=True, takes_arguments=True
    )
