"""Trains and scores the cells that have no result yet."""

import dataclasses
import importlib.metadata
import json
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
from hidc_tce_jax.reproduction.exhibits import METRICS
from hidc_tce_jax.reproduction.experiments import Experiment, essence
from hidc_tce_jax.reproduction.results import Result, ResultsFolder, digest
from hidc_tce_jax.runs import checkpoints
from hidc_tce_jax.runs.evaluate import Run, evaluate_run, validation_figures
from hidc_tce_jax.runs.resuming import run_name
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


def run_experiments(
    cells: Sequence[Experiment],
    sources: Mapping[str, Source],
    output: ResultsFolder,
    workdir: epath.Path,
    after_each: Callable[[], None],
) -> dict[str, str]:
    """Gives the reason for each cell that could not run. One such does not stop the others."""
    worker = _Worker(output, workdir)
    failures: dict[str, str] = {}
    for number, cell in enumerate(cells, start=1):
        place = f"Cell {number} of {len(cells)}, {cell.name}"
        try:
            has_changed = worker.settle(cell, sources[cell.dataset], place)
        except InputError as error:
            is_news = str(error) not in failures.values()
            _LOG.warning("%s: %s", place, error if is_news else "cannot run either.")
            failures[cell.name] = str(error)
        else:
            if has_changed:
                after_each()
    return failures


class _Worker:
    def __init__(self, output: ResultsFolder, workdir: epath.Path) -> None:
        self._output, self._workdir, self._inputs = output, workdir, InputCache()
        self._identities: dict[Any, tuple[dict[str, str], str] | InputError] = {}

    def settle(self, cell: Experiment, source: Source, place: str) -> bool:
        """Whether a result was written."""
        settings = source.apply(cell.settings)
        fingerprints, recorded = self._identify(settings)
        with self._output.holding(cell.name, fingerprints) as is_ours:
            if not is_ours:
                _LOG.info("%s: another process has it.", place)
                return False
            old = self._output.find(cell.name, fingerprints)
            state = old.state(cell) if old else "new"
            if old and state in ("done", "diverged"):
                _LOG.info("%s: %s before.", place, state)
                result = old
            else:
                _LOG.info("\n%s: %s.", place, state)
                result = self._measure(cell, settings, fingerprints)
            # Names and notes can be mended without training, and outlive a call that gives none.
            weights = recorded if is_hub_name(recorded) else source.weights_name
            note = source.split_notes.get(cell.choices[0].split)
            result = dataclasses.replace(
                result,
                weights=weights or (old or result).weights or _without_folders(recorded),
                split_note=note or (old or result).split_note,
            )
            if result != old:
                self._output.write(result)
            return result != old

    def _identify(self, settings: RunSettings) -> tuple[dict[str, str], str]:
        """The data's fingerprints and weights, kept so that skipping a cell loads nothing."""
        key = dataclasses.replace(settings.data, standardize=False), _uses_words(settings)
        if key not in self._identities:
            try:
                dataset = self._inputs.dataset(settings)
                self._identities[key] = dataset.fingerprints, name_weights(dataset.parts)
            except InputError as error:
                self._identities[key] = error
        if isinstance(identity := self._identities[key], InputError):
            raise identity
        return identity

    def _measure(
        self, cell: Experiment, settings: RunSettings, fingerprints: dict[str, str]
    ) -> Result:
        # Named after the data's content, so that a run resumes after the data has moved.
        name = run_name(cell.settings, also=["train.epochs"], digits=10)
        folder = self._workdir / f"{name}-{digest(fingerprints)}"
        began, done = time.monotonic(), checkpoints.latest_epoch(folder)
        try:
            outcome = self._train(cell, settings, folder)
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
            settings=essence(settings),
            versions={"hidc_tce_jax": _version(), "jax": jax.__version__},
            device=f"{jax.device_count()} x {jax.devices()[0].device_kind}",
            seconds=round(time.monotonic() - began, 1),
            resumed_after_epoch=done,
            **outcome,
        )

    def _train(self, cell: Experiment, settings: RunSettings, folder: epath.Path) -> dict[str, Any]:
        train_run(settings, folder, self._inputs)
        scored = {"val": validation_figures(Run.open(folder))}
        if cell.scores_test:
            scored["test"] = evaluate_run(folder)
        seeds = {split: results["seeds"] for split, results in scored.items() if results}
        return {
            "figures": {split: _by_metric(by_seed) for split, by_seed in seeds.items()},
            "best_epochs": tuple(seed["epoch"] for seed in next(iter(seeds.values()), [])),
            "rvc_active": _logged_means(folder, "rvc_active"),
        }


def _by_metric(seeds: Sequence[Mapping[str, Any]]) -> dict[str, tuple[float, ...]]:
    flat = [flatten(seed) for seed in seeds]
    given = (metric for metric in METRICS if flat[0][metric] is not None)
    return {metric: tuple(round(seed[metric], 4) for seed in flat) for metric in given}


def _logged_means(folder: epath.Path, name: str) -> tuple[float, ...]:
    """For each seed, the mean over all epochs; nothing if the method does not log it."""
    logged: dict[int, list[float]] = {}
    for record in map(json.loads, (folder / "metrics.jsonl").read_bytes().splitlines()):
        if name in record["train"]:
            logged.setdefault(record["seed"], []).append(record["train"][name])
    return tuple(statistics.fmean(values) for values in logged.values())


def _uses_words(settings: RunSettings) -> bool:
    kind, model_settings = method_of(settings)
    return kind.needs_word_vectors(model_settings)


def _without_folders(name: str) -> str:
    """Results are published, so they say nothing of where a machine keeps its files."""
    paths = {part: pathlib.Path(part) for part in split_paths(name)}
    return ",".join(n if is_hub_name(n) and not p.exists() else p.name for n, p in paths.items())


def _version() -> str:
    try:
        return importlib.metadata.version("hidc_tce_jax")
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
