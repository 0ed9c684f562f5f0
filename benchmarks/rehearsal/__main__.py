"""Rehearses a benchmark at its full size on drawn pictures, and prints each method's cost.

Run it again to resume. docs/rehearsal.md says what --lists must hold.
"""

import argparse
import json
import pathlib
import sys

from etils import epath

from benchmarks.rehearsal.steps import Steps
from benchmarks.rehearsal.table import describe
from feature_extraction.common.errors import InputError
from feature_extraction.common.folders import FolderFormat
from hidc_tce_jax.data.download.downloads import BENCHMARKS
from hidc_tce_jax.reproduction.exhibits import DATASETS, EXHIBITS, METHODS

_FORMAT = FolderFormat("rehearsal", "rehearsal.json", version=1)
_OWN_METHODS = ("recommended", "linear")  # These have other features than the papers' methods.
_COMMAND, _STOPWATCH = "hidc_tce_jax.cli", "benchmarks.rehearsal.stopwatch"
_MOST_GIGABYTES = 8
_RUNS_IN_REPORT = 2


def prepare(options: argparse.Namespace, steps: Steps) -> str:
    """Draws the archives, prepares every split from them, and returns the data's folder."""

    def needed(name: str, *arguments: object) -> str:
        if (step := steps.run(name, *arguments)).fault:
            raise InputError(f"The step {name} failed, and all the others need it.")
        return step.printed.strip()

    name, archives = options.dataset, options.output / "archives"
    side = (options.resolution or 224) * 256 // 224
    needed("draw", "benchmarks.rehearsal.archives", name, options.lists, archives, side)
    for split in BENCHMARKS[name].split_archives:
        flags = f"--split={split}", f"--data_dir={options.output / 'data'}", f"--mirror={archives}"
        root = needed(f"prepare-{split}", _COMMAND, "prepare", name, *flags)
    for method, users in (("hidc", METHODS), ("recommended", _OWN_METHODS)):
        if set(users) & set(options.methods):
            needed(f"extract-{method}", _STOPWATCH, f"{method}:{name}", _overrides(options, root))
    return root


def rehearse(method: str, root: str, options: argparse.Namespace, steps: Steps) -> None:
    name, output = options.dataset, options.output

    def run(kind: str, *arguments: object) -> str:
        step = steps.run(f"{kind}-{method}", *arguments, most_minutes=options.minutes)
        return "" if step.fault else step.printed

    if earlier := steps.earlier(f"train-{method}"):
        printed = json.loads(earlier.printed)
        if "ending" not in printed["whole"] and printed["seconds"] < options.seconds:
            steps.forget(f"train-{method}")  # More of it may now be run in full.
    workdir = f"--workdir={output / 'runs' / method}"
    flags = workdir, f"--seconds={options.seconds}"
    times = run("train", _STOPWATCH, f"{method}:{name}", _overrides(options, root), *flags)
    whole = json.loads(times)["whole"] if times else {}
    if "ending" in whole:
        run("evaluate", _COMMAND, "evaluate", workdir, "--json")
    cells = {c.name for exhibit in EXHIBITS for c in exhibit.choices if c.method == method}
    if whole and cells and name in DATASETS:
        given = {
            name: root,
            f"{name}_word_vectors": options.word_vectors,
            "weights": options.weights,
            "resolution": options.resolution,
            "epochs": 1,
            "only": ",".join(sorted(cells)),
            "output": output / "tables",
            "workdir": output / "cells",
        }
        run("reproduce", _COMMAND, "reproduce", *(f"--{k}={v}" for k, v in given.items()))


def report(options: argparse.Namespace, steps: Steps) -> None:
    """Writes a page about the runs that were quickest to evaluate, since it evaluates again."""
    evaluated = sorted(
        (step.seconds, options.output / "runs" / name.removeprefix("evaluate-"))
        for name, step in steps.taken.items()
        if name.startswith("evaluate-") and not step.fault
    )
    if runs := [run for _, run in evaluated[:_RUNS_IN_REPORT]]:
        files = {"output": "report.html", "predictions": "predictions.csv"}
        flags = (f"--{flag}={options.output / file}" for flag, file in files.items())
        steps.run("report", _COMMAND, "report", *runs, *flags, most_minutes=options.minutes)


def _overrides(options: argparse.Namespace, root: str) -> str:
    keys = ("resolution", "weights", "word_vectors")
    given = {f"data.{key}": value for key in keys if (value := getattr(options, key))}
    return json.dumps({"data.root": root, **given})


def _parse() -> argparse.Namespace:
    parser, methods = argparse.ArgumentParser(description=__doc__), [*METHODS, *_OWN_METHODS]
    add = parser.add_argument
    add("dataset", choices=("mit_states", "cgqa"))
    add("--lists", required=True, help="the folder with the real file names and pairs")
    add("--output", required=True, type=lambda text: pathlib.Path(text).resolve())
    add("--methods", nargs="+", choices=methods, default=methods)
    add("--resolution", type=int, default=0, help="default: the backbone's")
    add("--weights", default="", help="default: the presets'")
    add("--word_vectors", default="", help="default: the presets'")
    add("--minutes", type=float, default=60, help="a method's step is stopped after this CPU time")
    add("--seconds", type=float, default=900, help="a slower epoch or open world is only sampled")
    return parser.parse_args()


def main() -> None:
    options = _parse()
    data = {k: getattr(options, k) for k in ("dataset", "resolution", "weights", "word_vectors")}
    folder = epath.Path(options.output)
    with _FORMAT.claim(folder):
        if _FORMAT.is_at(folder) and (earlier := _FORMAT.read(folder)["data"]) != data:
            raise InputError(f"{folder} holds a rehearsal with {earlier}. Name another --output.")
        _FORMAT.write(folder, {"data": data})
        steps = Steps(options.output)
        root = prepare(options, steps)
        for method in options.methods:
            rehearse(method, root, options, steps)
        report(options, steps)
        text = describe(options.dataset, options.resolution, options.methods, steps.taken)
        (folder / "times.md").write_text(text, encoding="utf-8")
    print(text)
    faults = [
        f"{name}: {step.fault or f'over {_MOST_GIGABYTES} GB'}"
        for name, step in steps.taken.items()
        if step.fault or step.gigabytes > _MOST_GIGABYTES
    ]
    if faults:
        raise InputError(f"{'; '.join(faults)}. The logs are in {folder / 'steps'}.")


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        sys.exit(f"error: {error}")
