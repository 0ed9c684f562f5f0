"""Trains and scores the cells that have no result yet."""

import dataclasses
import importlib.metadata
import logging
import pathlib
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from etils import epath

from feature_extraction.common.errors import InputError
from feature_extraction.common.hub import is_hub_name
from feature_extraction.common.lists import split_paths
from hidc_tce_jax.data.image_features import name_weights
from hidc_tce_jax.evaluation.summary import NonFiniteScoresError
from hidc_tce_jax.methods import method_of
from hidc_tce_jax.reproduction.cells import Cell, deciding_settings
from hidc_tce_jax.reproduction.exhibits import METRICS
from hidc_tce_jax.reproduction.results import Result, ResultsFolder, digest
from hidc_tce_jax.runs import checkpoints
from hidc_tce_jax.runs.evaluate import evaluate
from hidc_tce_jax.runs.identity import run_name
from hidc_tce_jax.runs.logs import read_records
from hidc_tce_jax.runs.run import Run
from hidc_tce_jax.settings import RunSettings, flatten
from hidc_tce_jax.training.input_cache import InputCache
from hidc_tce_jax.training.loop import DivergedError, train_run

_LOG = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Source:
    """A data set as the user gave it. What is left empty is as the preset has it."""

    root: str
    features: str = ""
    word_vectors: str = ""
    weights: str = ""
    weights_name: str = ""
    split_notes: dict[str, str] = dataclasses.field(default_factory=dict)

    def apply(self, settings: RunSettings) -> RunSettings:
        keys = ("root", "features", "word_vectors", "weights")
        given = {key: getattr(self, key) for key in keys if getattr(self, key)}
        return dataclasses.replace(settings, data=dataclasses.replace(settings.data, **given))


def run_cells(
    cells: Sequence[Cell],
    sources: Mapping[str, Source],
    output: ResultsFolder,
    workdir: epath.Path,
    after_each: Callable[[], None],
) -> dict[str, str]:
    """Returns the reason for each cell that could not run. Such a cell does not stop the others."""
    runner = _Runner(output, workdir)
    failures: dict[str, str] = {}
    for number, cell in enumerate(cells, start=1):
        heading = f"Cell {number} of {len(cells)}, {cell.name}"
        try:
            has_changed = runner.update(cell, sources[cell.dataset], heading)
        except InputError as error:
            is_repeated = str(error) in failures.values()
            _LOG.warning("%s: %s", heading, "cannot run either." if is_repeated else error)
            failures[cell.name] = str(error)
        else:
            if has_changed:
                after_each()
    return failures


class _Runner:
    def __init__(self, output: ResultsFolder, workdir: epath.Path) -> None:
        self._output, self._workdir, self._inputs = output, workdir, InputCache()
        self._identities: dict[Any, tuple[dict[str, str], str] | InputError] = {}

    def update(self, cell: Cell, source: Source, heading: str) -> bool:
        """Brings a cell's result file up to date, and returns whether it changed."""
        settings = source.apply(cell.settings)
        fingerprints, recorded_weights = self._identify(settings)
        with self._output.holding(cell.name, fingerprints) as is_ours:
            if not is_ours:
                _LOG.info("%s: another process has it.", heading)
                return False
            old = self._output.find(cell.name, fingerprints)
            state = old.state(cell) if old else "new"
            if old and state in ("done", "diverged"):
                _LOG.info("%s: %s before.", heading, state)
                result = old
            else:
                _LOG.info("\n%s: %s.", heading, state)
                result = self._measure(cell, settings, fingerprints)
            # Names and notes can be mended without training, and outlive a call that gives none.
            weights = recorded_weights if is_hub_name(recorded_weights) else source.weights_name
            note = source.split_notes.get(cell.choices[0].split)
            result = dataclasses.replace(
                result,
                weights=weights or (old or result).weights or _without_folders(recorded_weights),
                split_note=note or (old or result).split_note,
            )
            if result != old:
                self._output.write(result)
            return result != old

    def _identify(self, settings: RunSettings) -> tuple[dict[str, str], str]:
        """Returns the data's fingerprints and weights, remembered so that a skip loads nothing."""
        key = dataclasses.replace(settings.data, standardize=False), _uses_words(settings)
        if key not in self._identities:
            try:
                dataset = self._inputs.dataset(settings)
                self._identities[key] = dataset.fingerprints, name_weights(dataset.sources)
            except InputError as error:
                self._identities[key] = error
        if isinstance(identity := self._identities[key], InputError):
            raise identity
        return identity

    def _measure(self, cell: Cell, settings: RunSettings, fingerprints: dict[str, str]) -> Result:
        # The folder is named after the data's content, so that a run resumes if the data has moved.
        name = run_name(cell.settings, also=["train.epochs"], digits=10)
        folder = self._workdir / f"{name}-{digest(fingerprints)}"
        began, epochs_before = time.monotonic(), checkpoints.latest_epoch(folder)
        try:
            train_run(settings, folder, self._inputs)
            outcome = _score(Run.open(folder), cell.scores_test)
        except (DivergedError, NonFiniteScoresError) as error:
            outcome = {"diverged": str(error).partition(". ")[0]}
            _LOG.warning("%s diverged: %s. The others go on.", cell.name, outcome["diverged"])
        words = settings.data.word_vectors if _uses_words(settings) else ""
        return Result(
            cell=cell.name,
            seeds=tuple(settings.seeds),
            weights="",
            word_vectors=_without_folders(words),
            split_note="",
            fingerprints=fingerprints,
            settings=deciding_settings(settings),
            versions={"hidc_tce_jax": _version(), "jax": jax.__version__},
            device=f"{jax.device_count()} x {jax.devices()[0].device_kind}",
            seconds=round(time.monotonic() - began, 1),
            resumed_after_epoch=epochs_before,
            **outcome,
        )


def _score(run: Run, scores_test: bool) -> dict[str, Any]:
    """Returns the fields of a `Result` that come from a trained run."""
    splits = ["val"] if "val" in run.spec.pairs else []
    if scores_test:
        splits.append("test")
    figures, seeds = {}, []
    for split in splits:
        seeds = [flatten(seed) for seed in evaluate(run, split)["seeds"]]
        metrics = [metric for metric in METRICS if seeds[0][metric] is not None]
        figures[split] = {m: tuple(round(seed[m], 4) for seed in seeds) for m in metrics}
    activity: dict[int, list[float]] = {}
    for record in read_records(run.folder, run.epochs):
        if "rvc_active" in record["train"]:
            activity.setdefault(record["seed"], []).append(record["train"]["rvc_active"])
    return {
        "figures": figures,
        "best_epochs": tuple(seed["epoch"] for seed in seeds),
        "rvc_active": tuple(map(statistics.fmean, activity.values())),
    }


def _uses_words(settings: RunSettings) -> bool:
    kind, model_settings = method_of(settings)
    return kind.needs_word_vectors(model_settings)


def _without_folders(name: str) -> str:
    """Returns hub names whole and files by their names alone, since results get published."""
    paths = {part: pathlib.Path(part) for part in split_paths(name)}
    return ",".join(n if is_hub_name(n) and not p.exists() else p.name for n, p in paths.items())


def _version() -> str:
    try:
        return importlib.metadata.version("hidc_tce_jax")
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
