"""Names the labels of images, or fills in a table's blank cells.

Usage: hidc-tce predict --workdir=RUN [FLAGS] IMAGE_OR_DIR...
       hidc-tce predict --workdir=RUN --fill TABLE [--output=FILE] [FLAGS]
       hidc-tce predict --zero_shot --attributes=A,... --objects=O,... [FLAGS] IMAGE_OR_DIR...

Example: hidc-tce predict --workdir=run --top_k=1 --output=tags.csv photos/
"""

import json
import re
import sys
from typing import Any

from absl import flags

from feature_extraction.common.command import run_command
from feature_extraction.common.errors import InputError, require
from hidc_tce_jax.data_flags import naming_flags
from hidc_tce_jax.settings import READING_KEYS
from hidc_tce_jax.word_flags import WORD_FLAGS, define_word_flags, given_words

_WORKDIR = flags.DEFINE_string("workdir", "", "A run folder, or a saved model.")
_TOP_K = flags.DEFINE_integer(
    "top_k", 5, "The most pairs for each image, and values for each column."
)
_CANDIDATES = flags.DEFINE_string(
    "candidates", None, "all, listed, or a file of pairs. Default: all, but listed for a benchmark."
)
_BIAS = flags.DEFINE_float("bias", None, "Added to unseen pairs. Default: from --unseen_share.")
_SHARE = flags.DEFINE_float(
    "unseen_share", None, "Of the images, how many show an unseen pair. Default: up to a fifth."
)
_PRECISION = flags.DEFINE_float("precision", None, "Accept answers that are right this often.")
_ADAPT = flags.DEFINE_bool("adapt", False, "Learn the pairs' frequencies from these images.")
_REFIT = flags.DEFINE_bool("refit", True, "Use the run's model on every row, if it has one.")
_SEED = flags.DEFINE_integer("seed", None, "One of the run's. Default: the best on validation.")
_WEIGHTS = flags.DEFINE_string("weights", "", "The backbone's, if they moved or are unrecorded.")
_SKIP = flags.DEFINE_bool("skip_bad_images", False, "Go on without images that cannot be used.")
_OUTPUT = flags.DEFINE_string("output", "", "A .csv or .xlsx file, in place of the printed list.")
_JSON = flags.DEFINE_bool("json", False, "Print JSON instead of a list.")
_FILL = flags.DEFINE_bool("fill", False, "Write a copy of a table with its blank cells filled.")
_READING = [flags.DEFINE_string(key, "", "With --fill: as in dataset.") for key in READING_KEYS]
_ZERO_SHOT = flags.DEFINE_bool("zero_shot", False, "Ask an image-text model, in place of a run.")
_PROMPTING: list[flags.FlagHolder[Any]] = [
    flags.DEFINE_multi_string("template", [], "Such as 'a photo of {}'. Several are averaged."),
    flags.DEFINE_integer("resolution", 0, "With --zero_shot: fewer pixels are faster."),
]


def zero_shot_model() -> Any:
    from hidc_tce_jax import Model

    templates, resolution = (flag.value for flag in _PROMPTING)
    vocabulary = given_words()
    require({"--attributes and --objects, or --values=COLUMN=A,B": vocabulary})
    overrides = {"data.weights": _WEIGHTS.value, "data.resolution": resolution}
    overrides |= {"model.templates": templates}
    return Model("zero_shot", {k: v for k, v in overrides.items() if v}, vocabulary=vocabulary)


def opened() -> Any:
    from hidc_tce_jax.model.opening import open_model

    return open_model(_WORKDIR.value, _SEED.value, _WEIGHTS.value, _REFIT.value)


def fill(tables: list[str]) -> None:
    from hidc_tce_jax.reporting.filling import fill_table

    require({"--workdir=RUN": _WORKDIR.value, "one table to fill": len(tables) == 1})
    others: list[Any] = [_TOP_K, _ADAPT, _JSON, _ZERO_SHOT, *_PROMPTING]
    others += (flags.FLAGS[name] for name in WORD_FLAGS)
    if unused := [f"--{flag.name}" for flag in others if flag.present]:
        raise InputError(f"--fill does not take {' or '.join(unused)}.")
    learnt = opened()
    reading = {flag.name: flag.value for flag in _READING}
    with naming_flags():
        answering: list[Any] = [_CANDIDATES, _BIAS, _SHARE, _PRECISION]
        options = {flag.name: flag.value for flag in answering}
        print(
            fill_table(learnt, tables[0], _OUTPUT.value, reading, **options, skip_bad=_SKIP.value)
        )


def main(images: list[str]) -> None:
    from feature_extraction.common.folders import as_path
    from hidc_tce_jax import Model
    from hidc_tce_jax.reporting.tables import check_replaceable, check_table_name, write_table
    from hidc_tce_jax.reporting.terminal import answers

    source = _WORKDIR.value or _ZERO_SHOT.value
    if _ZERO_SHOT.value and _WORKDIR.value:
        raise InputError("--zero_shot takes the place of --workdir. Leave one out.")
    if not _ZERO_SHOT.value and (
        unused := [f"--{flag.name}" for flag in _PROMPTING if flag.present]
    ):
        raise InputError(f"Only --zero_shot takes {' and '.join(unused)}.")
    require({"--workdir=RUN": source, "at least one image or folder": images})
    output = as_path(_OUTPUT.value) if _OUTPUT.value else None
    if unused := [f"--{flag.name}" for flag in _READING if flag.present]:
        raise InputError(f"Only --fill takes {' and '.join(unused)}.")
    if output:
        check_table_name(output)
    model = zero_shot_model() if _ZERO_SHOT.value else Model._of(opened())
    if _WORKDIR.value and (words := given_words()):
        model = model.with_words(words)
    spec = model._learnt.fitted.spec
    if output:
        check_replaceable(output, answers.prediction_mark(spec), answers.prediction_words(spec))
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
        write_table(output, answers.prediction_rows(spec, found))
    if _JSON.value:
        print(json.dumps(found, indent=2, allow_nan=False))
    else:
        print(output or answers.format_predictions(found))


if __name__ == "__main__":
    define_word_flags()
    # --fill=TABLE means --fill TABLE.
    sys.argv[:] = [p for a in sys.argv for p in re.split(r"(?<=^--fill)=(?!(?i:true|false)$)", a)]
    run_command(
        lambda given: (fill if _FILL.value else main)(given),
        takes_arguments=True,
        accelerator="shared",
    )
