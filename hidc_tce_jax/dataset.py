"""Audits a data set, and prints its split. Training reads it in the same way.

Usage: hidc-tce dataset TABLE_OR_FOLDER [FLAGS]

train takes these flags too, from --columns on.

Example: hidc-tce dataset labels.csv --group_column=sku --output=split.csv
"""

import json
import sys

from absl import flags

from feature_extraction.common.command import one_argument, run_command
from feature_extraction.common.errors import InputError
from hidc_tce_jax.data_flags import define_data_flags, given_data_flags, naming_flags

_DATA = flags.DEFINE_string("data", "", "A table, a folder of images, a benchmark or TFDS data.")
_JSON = flags.DEFINE_bool("json", False, "Print JSON instead of a table.")
_OUTPUT = flags.DEFINE_string(
    "output", "", "Saves the rows with their split, or else the suspects, as .csv or .xlsx."
)
_SUSPECTS = flags.DEFINE_bool(
    "suspects", False, "Finds wrong labels and near copies. It extracts features, and trains."
)
_REPORT = flags.DEFINE_string("report", "", "An .html page on which to settle the suspects.")
_WEIGHTS = flags.DEFINE_string("weights", "", "The backbone for --suspects. Default: as in train.")
define_data_flags()


def main(arguments: list[str]) -> None:
    from hidc_tce_jax.reporting.inspection import inspect_dataset
    from hidc_tce_jax.reporting.terminal.dataset import format_dataset
    from hidc_tce_jax.settings import DataSettings, parse_settings

    if not (root := one_argument(arguments, _DATA.value, "the data")):
        raise InputError("Name the data, such as labels.csv.")
    if (_REPORT.value or _WEIGHTS.value) and not _SUSPECTS.value:
        raise InputError("--report and --weights go with --suspects.")
    given = {"data.root": root, "data.weights": _WEIGHTS.value, **given_data_flags()}
    with naming_flags():
        if _SUSPECTS.value:
            from hidc_tce_jax.reporting.review import review_labels

            summary = review_labels(given, _OUTPUT.value, _REPORT.value)
        else:
            keys = {key.removeprefix("data."): value for key, value in given.items()}
            summary = inspect_dataset(parse_settings(DataSettings, keys, "data"), _OUTPUT.value)
    print(json.dumps(summary, indent=2) if _JSON.value else format_dataset(summary))


if __name__ == "__main__":
    trains = any(argument.startswith("--suspects") for argument in sys.argv)
    run_command(main, takes_arguments=True, accelerator="shared" if trains else "none")
