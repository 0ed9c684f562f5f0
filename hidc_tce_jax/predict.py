"""Names the attribute and the object in images.

Usage: hidc-tce predict --workdir=RUN [FLAGS] IMAGE_OR_DIR...

Example: hidc-tce predict --workdir=run --top_k=1 --output=tags.csv photos/
"""

import json

from absl import flags

from feature_extraction.common.command import run_command
from feature_extraction.common.errors import require

_WORKDIR = flags.DEFINE_string("workdir", "", "A run folder, or a saved model.")
_TOP_K = flags.DEFINE_integer("top_k", 5, "The most pairs for each image.")
_CANDIDATES = flags.DEFINE_string("candidates", "listed", "listed, all, or a file of pairs.")
_BIAS = flags.DEFINE_float("bias", None, "Added to unseen pairs. Default: from --unseen_share.")
_SHARE = flags.DEFINE_float(
    "unseen_share", None, "Of the images, how many show an unseen pair. Default: from the data."
)
_PRECISION = flags.DEFINE_float("precision", None, "Accept answers that are right this often.")
_ADAPT = flags.DEFINE_bool("adapt", False, "Learn the pairs' frequencies from these images.")
_REFIT = flags.DEFINE_bool("refit", True, "Use the run's model on every row, if it has one.")
_SEED = flags.DEFINE_integer("seed", None, "One of the run's. Default: the best on validation.")
_WEIGHTS = flags.DEFINE_string("weights", "", "The backbone's, if they moved or are unrecorded.")
_SKIP = flags.DEFINE_bool("skip_bad_images", False, "Go on without images that cannot be used.")
_OUTPUT = flags.DEFINE_string("output", "", "A .csv or .xlsx file, in place of the printed list.")
_JSON = flags.DEFINE_bool("json", False, "Print JSON instead of a list.")


def main(images: list[str]) -> None:
    from feature_extraction.common.folders import as_path
    from hidc_tce_jax import Model
    from hidc_tce_jax.reporting.tables import check_replaceable, write_table
    from hidc_tce_jax.reporting.terminal import answers

    require({"--workdir=RUN": _WORKDIR.value, "at least one image or folder": images})
    output = as_path(_OUTPUT.value) if _OUTPUT.value else None
    if output:
        check_replaceable(output, answers.PREDICTION_COLUMNS)
    model = Model.load(_WORKDIR.value, seed=_SEED.value, weights=_WEIGHTS.value, refit=_REFIT.value)
    found = model.predict(
        images,
        top_k=_TOP_K.value,
        candidates=_CANDIDATES.value,
        bias=_BIAS.value,
        skip_bad_images=_SKIP.value,
        unseen_share=_SHARE.value,
        precision=_PRECISION.value,
        adapt=_ADAPT.value,
    )
    if output:
        write_table(output, answers.prediction_rows(found))
    if _JSON.value:
        print(json.dumps(found, indent=2, allow_nan=False))
    else:
        print(output or answers.format_predictions(found))


if __name__ == "__main__":
    run_command(main, takes_arguments=True, accelerator="shared")
