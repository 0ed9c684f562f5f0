"""Scores a model on a new labelled table; or a run, or any score matrix, under every protocol.

Usage: hidc-tce evaluate --workdir=RUN TABLE [--precision=P] [FLAGS]
       hidc-tce evaluate --workdir=RUN [--split=test|val] [FLAGS]
       hidc-tce evaluate --scores=FILE.npz [--val_scores=FILE.npz] [FLAGS]

With a TABLE, or a folder of labelled images, it scores what predict answers for them.

Example: hidc-tce evaluate --workdir=run --precision=0.9 new.csv
"""

import json
from collections.abc import Sequence
from typing import Any

from absl import flags

from feature_extraction.common.command import one_argument, run_command
from feature_extraction.common.errors import InputError
from hidc_tce_jax.data_flags import naming_flags
from hidc_tce_jax.settings import READING_KEYS

_WORKDIR = flags.DEFINE_string("workdir", "", "A run folder; with a table, also a saved model.")
_SPLIT = flags.DEFINE_enum("split", "test", ["test", "val"], "The run's split to score.")
_SCORES = flags.DEFINE_string("scores", "", "An .npz file with scores, labels, pairs and seen.")
_VAL_SCORES = flags.DEFINE_string("val_scores", None, "A like file on which to choose the bias.")
_TOP_K = flags.DEFINE_integer("top_k", 1, "An image is right if its pair is among this many.")
_ANSWERING: list[flags.FlagHolder[Any]] = [
    flags.DEFINE_float("unseen_share", None, "As in predict, for the deployed figures."),
    flags.DEFINE_float("precision", None, "Also measure this option of predict."),
    flags.DEFINE_bool("adapt", False, "Measure this option of predict (transductive)."),
]
_JSON = flags.DEFINE_bool("json", False, "Print JSON instead of a table.")
_AS_PREDICT = "With a table: as in predict."
_LOADING: list[flags.FlagHolder[Any]] = [
    flags.DEFINE_integer("seed", None, _AS_PREDICT),
    flags.DEFINE_string("weights", "", _AS_PREDICT),
    flags.DEFINE_bool("refit", True, _AS_PREDICT),
]
_FOR_TABLE: list[flags.FlagHolder[Any]] = [
    flags.DEFINE_string("candidates", None, _AS_PREDICT),
    flags.DEFINE_float("bias", None, _AS_PREDICT),
    flags.DEFINE_bool("skip_bad_images", False, _AS_PREDICT),
    *(flags.DEFINE_string(key, "", "With a table: as in dataset.") for key in READING_KEYS),
]


def main(arguments: Sequence[str] = ()) -> None:
    from hidc_tce_jax import Model, evaluate_run, evaluate_scores
    from hidc_tce_jax.reporting.terminal.results import format_results, format_table_results

    if bool(_WORKDIR.value) == bool(_SCORES.value):
        raise InputError("Give either --workdir=RUN or --scores=FILE.npz.")
    if _VAL_SCORES.present if _WORKDIR.value else _SPLIT.present:
        raise InputError("--split goes with --workdir, and --val_scores with --scores.")
    table = one_argument(arguments, "", "the table")
    if _SCORES.value and (table or any(flag.present for flag in _ANSWERING)):
        raise InputError("A table, --unseen_share, --precision and --adapt go with --workdir.")
    others: list[Any] = [_SPLIT, _TOP_K] if table else _LOADING + _FOR_TABLE
    if unused := " or ".join(f"--{flag.name}" for flag in others if flag.present):
        raise InputError(f"{'A table does not take' if table else 'Only a table takes'} {unused}.")
    if table:
        model = Model.load(_WORKDIR.value, **_values(_LOADING))
        with naming_flags():
            results = model.evaluate(table, **_values(_ANSWERING + _FOR_TABLE))
    elif _WORKDIR.value:
        options = _values([_SPLIT, _TOP_K, *_ANSWERING])
        results = evaluate_run(_WORKDIR.value, **options)
    else:
        results = evaluate_scores(_SCORES.value, top_k=_TOP_K.value, val_scores=_VAL_SCORES.value)
    if _JSON.value:
        print(json.dumps(results, indent=2, allow_nan=False))
    else:
        print(format_table_results(results) if table else format_results(results))


def _values(holders: Sequence[Any]) -> dict[str, Any]:
    return {flag.name: flag.value for flag in holders}


if __name__ == "__main__":
    run_command(main, takes_arguments=True, accelerator="shared")
