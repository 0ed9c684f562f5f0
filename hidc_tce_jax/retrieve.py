"""Ranks images for labels, even a new combination; or for a sentence, or an example photo.

Usage: hidc-tce search --workdir=RUN --query="ATTRIBUTE OBJECT" [FLAGS] DIR
       hidc-tce search --workdir=RUN --where=COLUMN=VALUE,... [FLAGS] DIR
       hidc-tce search [--workdir=RUN] --query=SENTENCE|--like=PHOTO [FLAGS] DIR

In place of DIR it takes a feature store, whose images need not be at hand.

Example: hidc-tce search --query="red suede ankle boots" --output=hits.html photos/
"""

import json

from absl import flags

from feature_extraction.common.command import run_command
from feature_extraction.common.errors import InputError, require
from hidc_tce_jax.word_flags import define_word_flags, given_words

_WORKDIR = flags.DEFINE_string("workdir", "", "A run folder, or a saved model.")
_QUERY = flags.DEFINE_string("query", "", "An attribute and an object, or a sentence.")
_LIKE = flags.DEFINE_multi_string("like", [], "An example photo. It may be repeated.")
_WHERE = flags.DEFINE_string("where", "", "COLUMN=VALUE or COLUMN!=VALUE, with commas between.")
_ATTRIBUTE = flags.DEFINE_string("attribute", "", "One of the run's attributes.")
_OBJECT = flags.DEFINE_string("object", "", "One of the run's objects.")
_TOP_K = flags.DEFINE_integer("top_k", 10, "The most images.")
_CANDIDATES = flags.DEFINE_string("candidates", None, "all or listed. Default: as in predict.")
_FEATURES = flags.DEFINE_string("features", "", "A feature store or file to take rows from.")
_SEED = flags.DEFINE_integer("seed", None, "One of the run's. Default: the best on validation.")
_WEIGHTS = flags.DEFINE_string("weights", "", "The backbone's, if they moved or there is no run.")
_RESOLUTION = flags.DEFINE_integer("resolution", 0, "Without a run: fewer pixels are faster.")
_SKIP = flags.DEFINE_bool("skip_bad_images", False, "Go on without images that cannot be used.")
_OUTPUT = flags.DEFINE_string(
    "output", "", "A .csv, .xlsx or .html file, in place of the printed list."
)
_JSON = flags.DEFINE_bool("json", False, "Print JSON instead of a list.")


def open_tokenizer_early() -> None:
    """It takes as long as all else that a search by sentence does."""
    from feature_extraction.common.hub import IMAGE_TEXT_WEIGHTS, cached_hub_file
    from feature_extraction.common.tokenizing import start_tokenizer

    is_sentence, name = _QUERY.value and not _WORKDIR.value, _WEIGHTS.value or IMAGE_TEXT_WEIGHTS
    if is_sentence and (path := cached_hub_file(name, "tokenizer.json")):
        start_tokenizer(path)


def main(images: list[str]) -> None:
    from feature_extraction.common.folders import as_path, write_whole
    from hidc_tce_jax import Model
    from hidc_tce_jax.data.conditions import read_conditions
    from hidc_tce_jax.model.opening import open_model
    from hidc_tce_jax.reporting.tables import check_replaceable, write_table
    from hidc_tce_jax.reporting.terminal import answers

    words = {flag.name: flag.value for flag in (_ATTRIBUTE, _OBJECT) if flag.value}
    queries = [query for query in (_QUERY.value, _WHERE.value, words) if query]
    if len(queries) + bool(_LIKE.value) > 1:
        raise InputError(
            "Give only one of --query, --where, --like, and --attribute with --object."
        )
    needs_run = _WHERE.value or words or _SEED.present or given_words()
    require(
        {
            "--workdir=RUN": _WORKDIR.value or not needs_run,
            "--query=TEXT (or --where, or --like)": queries or _LIKE.value,
            "a folder or some images": images,
        }
    )
    if _WORKDIR.value and _RESOLUTION.present:
        raise InputError("A run has its own resolution. Leave out --resolution.")
    read_conditions(_WHERE.value)  # Or a plain word would be taken for a pair.
    output = as_path(_OUTPUT.value) if _OUTPUT.value else None
    page = output if output and output.suffix.lower() in (".html", ".htm") else None
    if page:
        from hidc_tce_jax.reporting.page.rendering import check_page, render_hits

        check_page(page)
    elif output:
        check_replaceable(output, answers.MATCH_COLUMNS, others=())
    if _WORKDIR.value:
        model = Model._of(open_model(_WORKDIR.value, _SEED.value, _WEIGHTS.value))
        model = model.with_words(new) if (new := given_words()) else model
    else:
        model = Model(
            "zero_shot", {"data.weights": _WEIGHTS.value, "data.resolution": _RESOLUTION.value}
        )
    found = model.search(
        images[0] if len(images) == 1 else images,
        queries[0] if queries else "",
        like=_LIKE.value or None,
        candidates=_CANDIDATES.value,
        top_k=_TOP_K.value,
        features=_FEATURES.value,
        skip_bad_images=_SKIP.value,
    )
    if page:
        title = _QUERY.value or _WHERE.value or " ".join(words.values() or _LIKE.value)
        page.parent.mkdir(parents=True, exist_ok=True)
        write_whole(page, render_hits(title, found))
    elif output:
        write_table(output, answers.match_rows(found))
    if _JSON.value:
        print(json.dumps(found, indent=2, allow_nan=False))
    else:
        print(output or answers.format_matches(found))


if __name__ == "__main__":
    define_word_flags()
    run_command(main, takes_arguments=True, accelerator="shared", early=open_tokenizer_early)
