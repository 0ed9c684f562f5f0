"""Regenerates both papers' tables and figures. Run it again to resume; finished cells are skipped.

Usage: hidc-tce reproduce [--ut_zappos=ROOT] [--mit_states=ROOT] [FLAGS]

Without data it only draws the result files that --output has.

Example: hidc-tce reproduce --ut_zappos=ut-zap50k --only=tce_table3 --output=tables
"""

import logging
from typing import TYPE_CHECKING

from absl import flags

from feature_extraction.common.command import run_command
from feature_extraction.common.errors import InputError, name_some
from hidc_tce_jax.reproduction.exhibits import DATASETS, SEEDS

if TYPE_CHECKING:
    from hidc_tce_jax.reproduction.runner import Source

_LOG = logging.getLogger("hidc_tce_jax.reproduce")
_DATA_FLAGS = {
    "": "The benchmark folder of {}.",
    "_features": "A feature store or file for {}. Default: they are extracted.",
    "_word_vectors": "Word vectors for {}. Default: the presets'.",
    "_note": "A remark on the natural split of {}, for the captions.",
    "_old_note": "A remark on the old split of {}, for the captions.",
}
_DATA = {
    dataset: [
        flags.DEFINE_string(dataset + end, "", text.format(title))
        for end, text in _DATA_FLAGS.items()
    ]
    for dataset, title in DATASETS.items()
}
_WEIGHTS = flags.DEFINE_string("weights", "", "The backbone to extract with: a hub name or file.")
_WEIGHTS_NAME = flags.DEFINE_string(
    "weights_name", "", "What to call the weights of features that record no hub name."
)
_OUTPUT = flags.DEFINE_string("output", "results", "For the result files, tables and plots.")
_WORKDIR = flags.DEFINE_string("workdir", "runs/reproduction", "For the run folders.")
_ONLY = flags.DEFINE_list("only", [], "Tables, figures or cells, such as tce_table3,'hidc_old*'.")
_BASELINE_SEEDS = flags.DEFINE_integer("baseline_seeds", SEEDS, "Seeds for each baseline.")
_EPOCHS = flags.DEFINE_integer(
    "epochs", None, "Makes a trial in OUTPUT/trial: one seed, and this many epochs.", lower_bound=1
)
_RESOLUTION = flags.DEFINE_integer(
    "resolution", 0, "For a trial: extracts at this many pixels.", lower_bound=0
)
_LIST = flags.DEFINE_bool("list", False, "Show the cells and their results, and change nothing.")


def _sources() -> dict[str, "Source"]:
    from feature_extraction.common.folders import as_path
    from hidc_tce_jax.reproduction.runner import Source

    sources = {}
    for dataset, defined in _DATA.items():
        root, features, words, note, old_note = (flag.value for flag in defined)
        if not root:
            if stray := [flag.name for flag in defined if flag.value]:
                raise InputError(f"--{stray[0]} needs --{dataset}=ROOT.")
            continue
        if not as_path(root).is_dir():
            raise InputError(f"There is no folder {root}. Set --{dataset} to the benchmark folder.")
        notes = {"natural": note, "old": old_note}
        sources[dataset] = Source(root, features, words, _WEIGHTS.value, _WEIGHTS_NAME.value, notes)
    return sources


def main() -> None:
    from feature_extraction.common.folders import as_path
    from hidc_tce_jax.reproduction.cells import as_trial, choose_cells, plan_cells, without_slowest
    from hidc_tce_jax.reproduction.page import draw
    from hidc_tce_jax.reproduction.results import ResultsFolder, format_cells
    from hidc_tce_jax.reproduction.runner import run_cells

    sources, output = _sources(), ResultsFolder(_OUTPUT.value)
    workdir, cells = as_path(_WORKDIR.value), plan_cells(_BASELINE_SEEDS.value)
    if _EPOCHS.value:
        cells = [as_trial(cell, _EPOCHS.value, _RESOLUTION.value) for cell in cells]
        whole, output = output, ResultsFolder(output.path / "trial")
    elif _RESOLUTION.value:
        raise InputError("--resolution is for a trial, and needs --epochs.")
    named = choose_cells(cells, _ONLY.value)
    chosen = [cell for cell in named if cell.dataset in sources]
    if sources and not chosen:
        raise InputError(f"--only names cells that need --{named[0].dataset}=ROOT.")
    if _LIST.value:
        print(format_cells(chosen or named, output.read_all()))
        return
    if _EPOCHS.value:
        with whole.locked():  # This marks the folder, or the trial's would be a stranger in it.
            pass
    draw(output, cells)
    chosen = without_slowest(chosen, _ONLY.value)
    failures = run_cells(chosen, sources, output, workdir, lambda: draw(output, cells))
    if chosen:
        print(format_cells(chosen, output.read_all()))
        _LOG.info("The run folders in %s may be large. Finished cells do not need them.", workdir)
    elif not sources:
        _LOG.info("No data was given, so nothing was trained.")
    print(f"Tables and figures: {output.path / 'README.md'}")
    if failures:
        first = next(iter(failures.values()))
        raise InputError(f"Could not run {name_some(failures, 3)}.\n{first}")


if __name__ == "__main__":
    run_command(main)
