"""Scores a run, or any model's score matrix, under every protocol.

Usage: hidc-tce evaluate --workdir=RUN [--split=test|val] [FLAGS]
       hidc-tce evaluate --scores=FILE.npz [--val_scores=FILE.npz] [FLAGS]

Example: hidc-tce evaluate --workdir=run --json
"""

import json

from absl import flags

from feature_extraction.common.command import run_command
from feature_extraction.common.errors import InputError

_WORKDIR = flags.DEFINE_string("workdir", "", "A run folder.")
_SPLIT = flags.DEFINE_enum("split", "test", ["test", "val"], "The run's split to score.")
_SCORES = flags.DEFINE_string("scores", "", "An .npz file with scores, labels, pairs and seen.")
_VAL_SCORES = flags.DEFINE_string("val_scores", None, "A like file on which to choose the bias.")
_TOP_K = flags.DEFINE_integer("top_k", 1, "An image is right if its pair is among this many.")
_SHARE = flags.DEFINE_float("unseen_share", None, "As in predict, for the deployed figures.")
_PRECISION = flags.DEFINE_float("precision", None, "Also measure this option of predict.")
_ADAPT = flags.DEFINE_bool("adapt", False, "Also measure this option of predict (transductive).")
_JSON = flags.DEFINE_bool("json", False, "Print JSON instead of a table.")


def main() -> None:
    from hidc_tce_jax import evaluate_run, evaluate_scores
    from hidc_tce_jax.reporting.terminal.results import format_results

    if bool(_WORKDIR.value) == bool(_SCORES.value):
        raise InputError("Give either --workdir=RUN or --scores=FILE.npz.")
    if _VAL_SCORES.present if _WORKDIR.value else _SPLIT.present:
        raise InputError("--split goes with --workdir, and --val_scores with --scores.")
    if _WORKDIR.value:
        results = evaluate_run(
            _WORKDIR.value,
            split=_SPLIT.value,
            top_k=_TOP_K.value,
            unseen_share=_SHARE.value,
            precision=_PRECISION.value,
            adapt=_ADAPT.value,
        )
    elif _SHARE.present or _PRECISION.present or _ADAPT.present:
        raise InputError("--unseen_share, --precision and --adapt go with --workdir.")
    else:
        results = evaluate_scores(_SCORES.value, top_k=_TOP_K.value, val_scores=_VAL_SCORES.value)
    print(
        json.dumps(results, indent=2, allow_nan=False) if _JSON.value else format_results(results)
    )


if __name__ == "__main__":
    run_command(main, accelerator="shared")
