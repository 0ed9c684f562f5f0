"""Writes a page of the cells that need a person, or applies the corrections that it saved.

Usage: hidc-tce review TABLE --workdir=RUN [--output=review.html] [FLAGS]
       hidc-tce review TABLE --apply=corrections.csv [--output=FILE]

The page has the suspect labels and the blank cells; with --precision, only those blank cells
whose answers are not accepted.

Example: hidc-tce review catalogue.filled.csv --workdir=run
"""

from absl import flags

from feature_extraction.common.command import one_argument, run_command
from feature_extraction.common.errors import require
from hidc_tce_jax.data_flags import naming_flags
from hidc_tce_jax.model_flags import BIAS, LOADING, define_flags, refuse_flags, values_of
from hidc_tce_jax.settings import READING_KEYS

FLAGS = flags.FLAGS
flags.DEFINE_string("apply", "", "The corrections that the page saved.")
flags.DEFINE_string("output", "", "Default: review.html, or NAME.corrected.ENDING with --apply.")
flags.DEFINE_bool("suspects", True, "List suspect labels, which may take some training.")
flags.DEFINE_integer("limit", 500, "The most suspects, and the most blank cells.", lower_bound=1)
_FOR_PAGE = ("workdir", *LOADING, *BIAS, "precision", "skip_bad_images")


def main(arguments: list[str]) -> None:
    table, reading = one_argument(arguments, "", "the table"), values_of(*READING_KEYS)
    require({"a table": table, "--workdir=RUN or --apply=FILE": FLAGS.workdir or FLAGS.apply})
    with naming_flags():
        if FLAGS.apply:
            from hidc_tce_jax.reporting.corrections import apply_corrections

            unused = [*_FOR_PAGE, "suspects", "limit", "images", "download"]
            refuse_flags(unused, "--apply does not take")
            print(apply_corrections(table, FLAGS.apply, FLAGS.output, reading))
        else:
            from hidc_tce_jax.reporting.review import review_table

            options = values_of("precision", "skip_bad_images", "suspects", "limit")
            options |= {"loading": values_of(*LOADING), "answering": values_of(*BIAS)}
            page = FLAGS.output or "review.html"
            print(review_table(FLAGS.workdir, table, page, reading, **options))


if __name__ == "__main__":
    define_flags(*_FOR_PAGE, *READING_KEYS)
    run_command(main, takes_arguments=True, accelerator="shared")
