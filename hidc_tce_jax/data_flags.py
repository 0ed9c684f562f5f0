"""The flags that `dataset`, `train` and `compare` share. Each is a key of `config.data`."""

import contextlib
import re
import sys
from collections.abc import Iterator
from typing import Any

from absl import flags

from feature_extraction.common.errors import InputError
from hidc_tce_jax.settings import DataSettings

_KEYS = {
    "columns": "The label columns, one or many, with commas between.",
    "separator": "What parts several values in a cell, such as ';|'; by column, 'Tags=|,Type=;'.",
    "image_column": "The column with the images' paths or ids.",
    "attribute_column": "The column with the attributes.",
    "object_column": "The column with the objects.",
    "folders": "How folders name labels: pairs, as in wet_dog/, or nested, as in wet/dog/.",
    "split_column": "The column with train, val or test. none makes a new split.",
    "group_column": "Rows with the same value here stay in one split. none ignores a column group.",
    "product_column": "Rows with the same value here are one product. Default: a shop's own; none.",
    "sheet": "The workbook's sheet, or the key that holds a JSON file's table.",
    "encoding": "The text's encoding, such as cp1250 or shift_jis. Default: guessed.",
    "blank_values": "What stands for an empty cell, with commas between, such as NA,#N/A.",
    "images": "The folder that the table's paths start from. Default: the table's.",
    "download": "Fetches the photos that the table names by links into --images.",
    "features": "Stored features, in place of the images.",
    "skip_bad_rows": "Leaves out the rows that have faults, instead of stopping.",
    "where": "Keeps the rows that meet conditions, such as gender=Men,season!=2019.",
    "sample": "Keeps this many rows, drawn at random.",
    "min_count": "Drops the labels that have fewer rows.",
    "merge_rare": "Gives those labels this name instead, such as other.",
    "split_seed": "The seed of a new split.",
    "unseen_share": "A new split leaves up to this share of the pairs out of training.",
    "holdout_pairs": "The unseen pairs of a new split's test set, such as sketch/dog,photo/horse.",
    "group_copies": "Keeps identical files in one split.",
    "keep_split": "A run folder, whose images stay in the splits that they had there.",
    "split": "A benchmark's split: natural or old.",
    "holdout": "Makes the validation set from this share of the training pairs.",
    "holdout_seed": "The seed of that validation set.",
    "holdout_words": "Labels whose photos are all kept apart, to be tested as new words.",
}
_DEFINE: dict[type, Any] = {
    str: flags.DEFINE_string,
    bool: flags.DEFINE_bool,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
}


def define_data_flags(*, trains: bool = False) -> None:
    for key, text in _KEYS.items():
        default = getattr(DataSettings(), key)
        # --help lists only the flags of the main module.
        _DEFINE[type(default)](key, default, text, module_name=sys.argv[0])
    if trains:
        text = "The backbone's: float32, bfloat16 or auto."
        flags.DEFINE_string("dtype", None, text, module_name=sys.argv[0])


def given_data_flags() -> dict[str, Any]:
    """Returns only the flags that were given, by dotted key, so that a preset keeps the rest."""
    return {f"data.{key}": flags.FLAGS[key].value for key in _KEYS if flags.FLAGS[key].present}


def with_data_flags(overrides: dict[str, str]) -> dict[str, Any]:
    """Returns the `--config.KEY` overrides of a command that trains, and its data flags."""
    as_flags = given_data_flags()
    if flags.FLAGS["dtype"].present:
        as_flags["data.dtype"] = flags.FLAGS.dtype
    if twice := overrides.keys() & as_flags:
        raise InputError(f"{min(twice)} is given both as a flag and as --config.{min(twice)}.")
    return overrides | as_flags


@contextlib.contextmanager
def naming_flags() -> Iterator[None]:
    """Makes errors name the flags, in place of the keys."""
    try:
        yield
    except InputError as error:
        text = re.sub(rf"(?<!\S)data\.({'|'.join(_KEYS)})\b(?!\.\w)", r"--\1", str(error))
        raise InputError(text.replace("--skip_bad_rows=True", "--skip_bad_rows")) from error
