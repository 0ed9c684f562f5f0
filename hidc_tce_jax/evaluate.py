"""Scores a model on a new labelled table; or a run, or any score matrix, under every protocol.

Usage: hidc-tce evaluate --workdir=RUN TABLE [--precision=P] [--baseline=RUN] [FLAGS]
       hidc-tce evaluate --workdir=RUN [--split=test|val] [FLAGS]
       hidc-tce evaluate --scores=FILE.npz [--val_scores=FILE.npz] [FLAGS]

With a TABLE, or a folder of labelled images, it scores what predict answers for them.

Example: hidc-tce evaluate --workdir=run --precision=0.9 new.csv
"""

import json
from collections.abc import Sequence

from absl import flags

from feature_extraction.common.command import one_argument, run_command
from feature_extraction.common.errors import InputError
from hidc_tce_jax.data_flags import naming_flags
from hidc_tce_jax.model_flags import ANSWERING, LOADING, define_flags, refuse_flags, values_of
from hidc_tce_jax.settings import READING_KEYS

FLAGS = flags.FLAGS
flags.DEFINE_enum("split", "test", ["test", "val"], "The run's split to score.")
flags.DEFINE_string("scores", "", "An .npz file with scores, labels, pairs and seen.")
flags.DEFINE_string("val_scores", None, "A like file on which to choose the bias.")
flags.DEFINE_integer("top_k", 1, "An image is right if its pair is among this many.")
flags.DEFINE_string("baseline", "", "An earlier run or model, to show what changed on the table.")
_FOR_RUN = ("unseen_share", "precision", "adapt")
_ONLY_FOR_TABLE = (*LOADING, "candidates", "bias", "skip_bad_images", "baseline", *READING_KEYS)


def main(arguments: Sequence[str] = ()) -> None:
    from hidc_tce_jax import Model, evaluate_run, evaluate_scores
    from hidc_tce_jax.reporting.terminal.results import format_results, format_table_results

    if bool(FLAGS.workdir) == bool(FLAGS.scores):
        raise InputError("Give either --workdir=RUN or --scores=FILE.npz.")
    if FLAGS["val_scores" if FLAGS.workdir else "split"].present:
        raise InputError("--split goes with --workdir, and --val_scores with --scores.")
    table = one_argument(arguments, "", "the table")
    if FLAGS.scores and (table or any(FLAGS[name].present for name in _FOR_RUN)):
        raise InputError("A table, --unseen_share, --precision and --adapt go with --workdir.")
    if table:
        refuse_flags(["split", "top_k"], "A table does not take")
        model = Model.load(FLAGS.workdir, **values_of(*LOADING))
        with naming_flags():
            results = model.evaluate(table, **(options := values_of(*ANSWERING, *READING_KEYS)))
            if FLAGS.baseline:
                earlier = Model.load(FLAGS.baseline, **values_of("weights", "refit"))
                results["baseline"] = earlier.evaluate(table, **options)
    else:
        refuse_flags(_ONLY_FOR_TABLE, "Only a table takes")
        if FLAGS.workdir:
            results = evaluate_run(FLAGS.workdir, **values_of("split", "top_k", *_FOR_RUN))
        else:
            results = evaluate_scores(FLAGS.scores, **values_of("top_k", "val_scores"))
    if FLAGS.json:
        print(json.dumps(results, indent=2, allow_nan=False))
    else:
        print(format_table_results(results) if table else format_results(results))


if __name__ == "__main__":
    define_flags("workdir", *LOADING, *ANSWERING, "json", *READING_KEYS)
    run_command(main, takes_arguments=True, accelerator="shared")
