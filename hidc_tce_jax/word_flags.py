"""The flags that give words to `predict`, `search` and `export`."""

import sys
from typing import Any

from absl import flags

from feature_extraction.common.errors import InputError

WORD_FLAGS = ("attributes", "objects", "values", "name")


def define_word_flags() -> None:
    shown: Any = {"module_name": sys.argv[0]}  # For --help.
    flags.DEFINE_string("attributes", "", "Words without training photos: these,", **shown)
    flags.DEFINE_string("objects", "", "and these, with commas between.", **shown)
    flags.DEFINE_multi_string("values", [], "Or COLUMN=A,B,... once for each column.", **shown)
    flags.DEFINE_multi_string(
        "name", [], "LABEL=TEXT: a plainer name. It may be repeated.", **shown
    )


def given_words() -> dict[str, dict[str, str]]:
    """As `Model` takes them. An empty name stands for the label's own words."""
    from feature_extraction.common.lists import split_names
    from hidc_tce_jax.data.names import fold

    def cut(flag: str) -> list[tuple[str, str]]:
        texts = flags.FLAGS[flag].value or []
        if wrong := [text for text in texts if "=" not in text]:
            raise InputError(f"--{flag} needs an equals sign in {wrong[0]!r} (see --help).")
        return [(left.strip(), right) for left, _, right in (t.partition("=") for t in texts)]

    columns = [("attribute", flags.FLAGS.attributes), ("object", flags.FLAGS.objects)]
    columns = [(title, own) for title, own in columns + cut("values") if own]
    names = {fold(label): name for label, name in cut("name")}
    words = {title: {x: names.get(fold(x), "") for x in split_names(own)} for title, own in columns}
    if len(words) < len(columns):
        raise InputError("--values names a column twice.")
    if stray := names.keys() - {fold(word) for own in words.values() for word in own}:
        raise InputError(f"--name is for {min(stray)}, which is not among the given words.")
    return words
