"""Trains several configs on the same splits, and writes one table. Run it again to resume.

Usage: hidc-tce compare DATA --configs=[NAME=]CONFIG,... [--config.[NAME.]KEY=VALUE] [FLAGS]

A CONFIG is written as for train: hidc, hidc:ut_zappos,paper or mine.py. --config.KEY is for all
of them, and --config.NAME.KEY for one. From --columns on, --KEY is --config.data.KEY.

Example: hidc-tce compare pacs --configs=hidc,tce,recommended,linear --seeds=5 --baseline=linear
"""

import sys
from collections.abc import Sequence

from absl import flags

from feature_extraction.common.command import one_argument, run_command, split_overrides
from feature_extraction.common.errors import InputError
from hidc_tce_jax.data_flags import define_data_flags, with_data_flags

_CONFIGS = flags.DEFINE_multi_string("configs", [], "The configs, with commas between.")
_SEEDS = flags.DEFINE_integer("seeds", 3, "How many seeds each config trains.", lower_bound=1)
_SPLITS = flags.DEFINE_integer("splits", 1, "How many splits to repeat it on.", lower_bound=1)
_BASELINE = flags.DEFINE_string("baseline", "", "The name to compare with. Default: the first.")
_SCORED = flags.DEFINE_enum("on", "test", ["test", "val"], "What to score: test, or val to choose.")
_WORKDIR = flags.DEFINE_string("workdir", "", "Default: under runs/, named after data and flags.")
define_data_flags(trains=True)


def main(given: dict[str, str], data: Sequence[str]) -> None:
    from feature_extraction.common.folders import as_path
    from hidc_tce_jax.comparing.entries import overrides_by_owner, read_entries, settings_by_name
    from hidc_tce_jax.comparing.runner import default_folder, run_comparison

    overrides = with_data_flags(given)
    if _SEEDS.present and "num_seeds" in overrides:
        raise InputError("The seeds are given both as --seeds and as --config.num_seeds.")
    overrides.setdefault("num_seeds", _SEEDS.value)
    if root := one_argument(data, overrides.get("data.root", ""), "the data"):
        overrides["data.root"] = root
    entries = read_entries(_CONFIGS.value)
    by_owner = overrides_by_owner(entries, overrides)
    configs = settings_by_name(entries, by_owner)
    folder = as_path(_WORKDIR.value or default_folder(by_owner[None]))
    table, failures = run_comparison(configs, folder, _SPLITS.value, _BASELINE.value, _SCORED.value)
    if table:
        print(table)
    elif len(set(failures.values())) == 1:
        raise InputError(next(iter(failures.values())).splitlines()[0])
    if failures:
        reasons = (f"{name}: {reason.splitlines()[0]}" for name, reason in failures.items())
        raise InputError("\n  ".join([f"{len(failures)} of {len(configs)} failed.", *reasons]))


if __name__ == "__main__":
    sys.argv[:], overridden = split_overrides(sys.argv)
    run_command(lambda data: main(overridden, data), takes_arguments=True)
