"""Ranks images for some columns' values, even a combination that no training image had.

Usage: hidc-tce search --workdir=RUN --query="ATTRIBUTE OBJECT" [FLAGS] DIR
       hidc-tce search --workdir=RUN --where=COLUMN=VALUE,... [FLAGS] DIR

Example: hidc-tce search --workdir=run --where=Material=Suede,Closure=Zipper photos/
"""

import json

from absl import flags

from feature_extraction.common.command import run_command
from feature_extraction.common.errors import InputError, require

_WORKDIR = flags.DEFINE_string("workdir", "", "A run folder, or a saved model.")
_QUERY = flags.DEFINE_string("query", "", "An attribute and an object.")
_WHERE = flags.DEFINE_string("where", "", "COLUMN=VALUE or COLUMN!=VALUE, with commas between.")
_ATTRIBUTE = flags.DEFINE_string("attribute", "", "One of the run's attributes.")
_OBJECT = flags.DEFINE_string("object", "", "One of the run's objects.")
_TOP_K = flags.DEFINE_integer("top_k", 10, "The most images.")
_FEATURES = flags.DEFINE_string("features", "", "A feature store or file to take rows from.")
_SEED = flags.DEFINE_integer("seed", None, "One of the run's. Default: the best on validation.")
_WEIGHTS = flags.DEFINE_string("weights", "", "The backbone's, if they moved or are unrecorded.")
_SKIP = flags.DEFINE_bool("skip_bad_images", False, "Go on without images that cannot be used.")
_OUTPUT = flags.DEFINE_string("output", "", "A .csv or .xlsx file, in place of the printed list.")
_JSON = flags.DEFINE_bool("json", False, "Print JSON instead of a list.")


def main(images: list[str]) -> None:
    from feature_extraction.common.folders import as_path
    from hidc_tce_jax import load_model
    from hidc_tce_jax.data.conditions import read_conditions
    from hidc_tce_jax.reporting.tables import check_replaceable, write_table
    from hidc_tce_jax.reporting.terminal import answers

    words = {flag.name: flag.value for flag in (_ATTRIBUTE, _OBJECT) if flag.value}
    queries = [query for query in (_QUERY.value, _WHERE.value, words) if query]
    if len(queries) > 1:
        raise InputError("Give only one of --query, --where, and --attribute with --object.")
    usage = '--query="ATTRIBUTE OBJECT" (or --where=COLUMN=VALUE)'
    require({"--workdir=RUN": _WORKDIR.value, usage: queries, "a folder or some images": images})
    read_conditions(_WHERE.value)  # Or a plain word would be taken for a pair.
    output = as_path(_OUTPUT.value) if _OUTPUT.value else None
    if output:
        check_replaceable(output, answers.MATCH_COLUMNS)
    found = load_model(_WORKDIR.value, seed=_SEED.value, weights=_WEIGHTS.value).search(
        images[0] if len(images) == 1 else images,
        queries[0],
        top_k=_TOP_K.value,
        features=_FEATURES.value,
        skip_bad_images=_SKIP.value,
    )
    if output:
        write_table(output, answers.match_rows(found))
    if _JSON.value:
        print(json.dumps(found, indent=2, allow_nan=False))
    else:
        print(output or answers.format_matches(found))


if __name__ == "__main__":
    run_command(main, takes_arguments=True, accelerator="shared")
