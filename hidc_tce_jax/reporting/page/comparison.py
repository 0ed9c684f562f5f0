"""Which runs may be set side by side, and how much each gains on a baseline."""

import dataclasses
import functools
import posixpath
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from feature_extraction.common.errors import InputError, suggest
from hidc_tce_jax.evaluation.intervals import Interval, jackknife, make_blocks, paired_interval
from hidc_tce_jax.reporting.page.run_report import COLUMN_METRICS, RunReport
from hidc_tce_jax.runs.identity import fixed_settings
from hidc_tce_jax.settings import flatten

Score = tuple[float, float | None]  # A mean and a standard deviation, which one seed lacks.
# The second of each stands in where a split has no images of seen pairs.
_SUMMING_UP = ("deployed.hm", "deployed.unseen"), ("standard.auc", "hidc.h_mean")


@dataclasses.dataclass(frozen=True)
class Contender:
    """A row of the table: one run, or the runs of one config on several splits."""

    runs: list[RunReport]

    @property
    def name(self) -> str:
        return self.runs[0].name

    @property
    def title(self) -> str:
        is_finished = all(run.is_finished for run in self.runs)
        return self.name if is_finished else f"{self.name} (unfinished)"

    def column_keys(self) -> dict[str, list[str]]:
        """Returns the keys of `COLUMN_METRICS` for each label column, and last for all together."""
        starts = {column.name: f"columns.{column.name}" for column in self.runs[0].outcomes.columns}
        starts["all together"] = "deployed"
        return {
            name: [f"{start}.{key}" for key in COLUMN_METRICS] for name, start in starts.items()
        }

    def sample_size(self, target: int, metric: str) -> int:
        return sum(run.outcomes.sample_size(target, metric) for run in self.runs)

    @functools.cached_property
    def values(self) -> dict[str, np.ndarray]:
        """Returns by split and seed each metric that all splits can give, under its dotted key."""
        seeds = [list(map(flatten, run.results["seeds"])) for run in self.runs]
        values = {
            key: np.array([[seed.get(key) for seed in of_run] for of_run in seeds], float)
            for key in flatten(self.runs[0].results["std"])
        }
        return {key: array for key, array in values.items() if np.isfinite(array).all()}

    @functools.cached_property
    def scores(self) -> dict[str, Score]:
        return {
            key: (float(array.mean()), float(array.std(ddof=1)) if array.size > 1 else None)
            for key, array in self.values.items()
        }


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Contenders that were tested on the same images, whatever their features."""

    number: int
    contenders: list[Contender]
    baseline: Contender

    @property
    def runs(self) -> list[RunReport]:
        """Returns the runs on the first split, which the page shows in detail."""
        return [contender.runs[0] for contender in self.contenders]

    @property
    def splits(self) -> list[RunReport]:
        """Returns a run on each split."""
        return self.baseline.runs

    @functools.cached_property
    def keys(self) -> list[str]:
        """Lists the metrics that any contender has."""
        every = dict.fromkeys(key for run in self.runs for key in flatten(run.results["std"]))
        return [key for key in every if any(key in x.scores for x in self.contenders)]

    @functools.cached_property
    def chance(self) -> dict[str, float]:
        trees = [flatten(run.results.get("chance", {})) for run in self.splits]
        levels = {key: [tree.get(key) or 0.0 for tree in trees] for key in self.keys}
        return {key: float(np.mean(level)) for key, level in levels.items() if all(level)}

    def candidates(self, key: str) -> str:
        """Names a metric's candidate sets with their sizes. Only pairs have any."""
        names = flatten(self.runs[0].results.get("candidates", {})).get(key)
        sets = []
        for name in names.split("+") if names else ():
            sizes = [run.results["candidate_sets"][name] for run in self.splits]
            sets.append(f"{name.replace('_', ' ')} ({count_range(sizes)})")
        return ", ".join(sets)

    @property
    def gained(self) -> list[str]:
        """Lists the metrics that sum a run up: a deployed one, and for pairs one of the papers'."""
        shared = (
            [key for key in choices if all(key in x.values for x in self.contenders)]
            for choices in _SUMMING_UP
        )
        return [keys[0] for keys in shared if keys]

    @functools.cached_property
    def gains(self) -> dict[str, list[Interval | None]]:
        """Returns each contender's gain on the baseline in those metrics."""
        if len(self.contenders) == 1:
            return {}
        outcomes = [run.outcomes for run in self.splits]
        pairs = [list(map(x.text, x.labels)) for x in outcomes]
        blocks = make_blocks(pairs, [x.kinds["unseen"].tolist() for x in outcomes])
        gains = {}
        for key in self.gained:
            resampled = {
                x.name: jackknife(x.values[key], [run.measures[key] for run in x.runs], blocks)
                for x in self.contenders
            }
            baseline = resampled[self.baseline.name]
            gains[key] = [
                None if ours is baseline else paired_interval(ours, baseline, blocks)
                for ours in resampled.values()
            ]
        return gains


def count_range(counts: Iterable[int]) -> str:
    ordered = sorted(counts)
    return " to ".join(f"{count:,}" for count in dict.fromkeys([ordered[0], ordered[-1]]))


def compare(runs: Sequence[RunReport], baseline: str | None = None) -> list[Comparison]:
    """Groups the runs. They keep their order, since a ranking invites choosing by test scores."""
    alike: dict[tuple[tuple[str, str], ...], list[list[RunReport]]] = {}
    for repeats in (by_config := _by_config(runs)):
        alike.setdefault(tuple(map(_tested_on, repeats)), []).append(repeats)
    ends = [posixpath.basename(repeats[0].name) for repeats in by_config]
    comparisons, count = list[Comparison](), 0
    for group in alike.values():
        contenders = list[Contender]()
        for repeats in group:
            name, end = repeats[0].name, posixpath.basename(repeats[0].name)
            name = end if repeats[1:] and ends.count(end) == 1 else name
            shown = dataclasses.replace(repeats[0], name=name, number=count + len(contenders))
            contenders.append(Contender([shown, *repeats[1:]]))
        chosen = next((x for x in contenders if x.name == baseline), contenders[0])
        comparisons.append(Comparison(len(comparisons) + 1, contenders, chosen))
        count += len(contenders)
    names = [contender.name for group in comparisons for contender in group.contenders]
    if baseline and baseline not in names:
        raise InputError(f"The baseline {baseline} is no run's name. {suggest(baseline, names)}")
    return comparisons


def _by_config(runs: Sequence[RunReport]) -> list[list[RunReport]]:
    """Joins the runs that differ only in their split's seed, and whose folders have one name."""

    def repeats(run: RunReport, other: RunReport) -> bool:
        return (
            _config_of(run) == _config_of(other)
            and run.settings.data.split_seed != other.settings.data.split_seed
            and _tested_on(run) != _tested_on(other)
        )

    configs: list[list[RunReport]] = []
    for run in runs:
        if earlier := [x for x in configs if all(repeats(run, other) for other in x)]:
            earlier[0].append(run)
        else:
            configs.append([run])
    return [sorted(x, key=lambda run: run.settings.data.split_seed) for x in configs]


def _config_of(run: RunReport) -> tuple[object, ...]:
    settings = fixed_settings(run.settings) | {"data.split_seed": None}
    return posixpath.basename(run.name), settings, run.features, run.settings.train.epochs


def _tested_on(run: RunReport) -> tuple[str, str]:
    candidates: Mapping[str, str] = flatten(run.results.get("candidates", {}))
    return run.fingerprints["labels"], candidates.get("deployed.hm", "")
