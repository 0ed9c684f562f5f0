"""The console command. It imports only the subcommand that is named: absl's flags are global."""

import runpy
import sys

from feature_extraction.common.errors import suggest

COMMANDS = {
    "train": ("hidc_tce_jax.main", "train a model on a table, a folder or a benchmark"),
    "dataset": ("hidc_tce_jax.dataset", "audit a data set, and print its split"),
    "prepare": ("hidc_tce_jax.prepare", "download a benchmark"),
    "extract": ("feature_extraction", "store a backbone's features for a folder of images"),
    "evaluate": ("hidc_tce_jax.evaluate", "score a run, or any model's score matrix"),
    "predict": ("hidc_tce_jax.predict", "name the labels of images, or fill in a table"),
    "review": ("hidc_tce_jax.review", "settle doubtful cells on a page, and apply the corrections"),
    "search": ("hidc_tce_jax.retrieve", "rank images for labels, a sentence or an example"),
    "export": ("hidc_tce_jax.export", "write a model for use offline, or as ONNX or StableHLO"),
    "report": ("hidc_tce_jax.report", "write one HTML page about some runs"),
    "sweep": ("hidc_tce_jax.sweep", "train every combination of some settings"),
    "compare": ("hidc_tce_jax.compare", "train several methods on one split, for one table"),
    "reproduce": ("hidc_tce_jax.reproduce", "regenerate both papers' tables and figures"),
    "cache": ("hidc_tce_jax.cache", "show what the cache holds, or clear it"),
    "check": ("hidc_tce_jax.check", "check this machine's GPU or TPU against its CPU"),
}
_HELP = """Compositional zero-shot learning: recognise attribute-object pairs never seen together.

Usage: hidc-tce COMMAND [FLAGS]

{commands}

Example:
  hidc-tce train labels.csv --workdir=run
  hidc-tce predict --workdir=run photo.jpg

`hidc-tce COMMAND --help` shows a command's flags."""


def main() -> None:
    name = sys.argv.pop(1) if len(sys.argv) > 1 else "--help"
    if name in ("-h", "--help", "help"):
        lines = (f"  {command:<11}{text}" for command, (_, text) in COMMANDS.items())
        print(_HELP.format(commands="\n".join(lines)))
    elif name in COMMANDS:
        runpy.run_module(COMMANDS[name][0], run_name="__main__", alter_sys=True)
    else:
        print(f"error: There is no command {name}. {suggest(name, COMMANDS)}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
