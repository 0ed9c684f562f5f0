"""All that a report shows of a run, and which runs may be compared."""

import contextlib
import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath
from jaxtyping import Float

from feature_extraction.common.cache_folder import cache_folder
from feature_extraction.common.folders import as_path
from hidc_tce_jax.data.labels import kinds_of
from hidc_tce_jax.evaluation.curves import Curve, exact_curve, find_bias_thresholds
from hidc_tce_jax.reporting.page.outcomes import Combination, Outcomes
from hidc_tce_jax.runs.evaluate import evaluate
from hidc_tce_jax.runs.logs import read_records
from hidc_tce_jax.runs.run import Run
from hidc_tce_jax.scoring.predictor import Predictor
from hidc_tce_jax.scoring.retrieval import retrieval_scores
from hidc_tce_jax.scoring.spec import ModelSpec
from hidc_tce_jax.settings import RunSettings, flatten

_LOG = logging.getLogger(__name__)

COLUMN_METRICS = ("accuracy", "seen", "unseen", "partial", "exact", "ece", "new_pairs")
MOST_QUERIES, MOST_RETRIEVED = 8, 6


class Query(NamedTuple):
    pair: Combination
    images: int  # The split has this many images of the pair.
    best_rows: list[int]


class Score(NamedTuple):
    """A metric over the seeds, in percent. One seed has no `std`."""

    mean: float
    std: float | None


@dataclasses.dataclass(frozen=True)
class RunReport:
    name: str
    settings: RunSettings
    is_pairs: bool
    select_by: str | None  # This validation metric chose the epochs.
    fingerprints: Mapping[str, str]
    results: Mapping[str, Any]  # These are what `evaluate_run` returns.
    log: Sequence[Mapping[str, Any]]
    image_folder: epath.Path | None
    seed_index: int  # The outcomes and the queries are of this seed.
    outcomes: Outcomes
    # Only a run on pairs has these. Each candidate set has a curve for every seed.
    curves: Mapping[str, Sequence[Curve]]
    queries: Sequence[Query]

    @property
    def seed(self) -> Mapping[str, Any]:
        """Returns the shown seed's number, epoch, biases and metrics."""
        return self.results["seeds"][self.seed_index]

    @property
    def is_finished(self) -> bool:
        return self.results["epochs"] >= self.settings.train.epochs

    def scores(self) -> dict[str, Score]:
        """Returns the metrics that the split can give, by their dotted keys."""
        return _scores(self.results, self.results["std"])

    def column_scores(self) -> list[tuple[str, dict[str, Score]]]:
        """Returns each column's name and metrics, and last those of the whole combination."""
        means, stds = self.results, self.results["std"]
        return [
            *(
                (name, _scores(means["columns"][name], std))
                for name, std in stds["columns"].items()
            ),
            ("all together", _scores(means["deployed"], stds["deployed"])),
        ]


def _scores(means: Mapping[str, Any], stds: Mapping[str, Any]) -> dict[str, Score]:
    means = flatten(means)
    return {k: Score(means[k], std) for k, std in flatten(stds).items() if means[k] is not None}


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Runs on the same split and the same features. Only these are set side by side."""

    number: int
    runs: list[RunReport]

    @property
    def chance(self) -> dict[str, float | None]:
        return flatten(self.runs[0].results["chance"])

    def table(self) -> dict[str, list[Score | None]]:
        """Returns every run's score, for each metric of the papers' protocols that any run has."""
        scores = [run.scores() for run in self.runs]
        rows = {key: [by_key.get(key) for by_key in scores] for key in self.chance}
        return {key: row for key, row in rows.items() if any(row)}


def compare(runs: Sequence[RunReport]) -> list[Comparison]:
    """Groups the runs. They keep their order, since a ranking invites choosing by test scores."""
    alike: dict[tuple[str, str], list[RunReport]] = {}
    for run in runs:
        alike.setdefault((run.fingerprints["labels"], run.fingerprints["features"]), []).append(run)
    return [Comparison(number, group) for number, group in enumerate(alike.values(), start=1)]


def examine(run: Run, name: str, split: str, images: epath.Path | None) -> RunReport:
    """Scores a run on a held-out split, and looks for that split's photos."""
    _LOG.info("Scoring %s on the %s split", name, split)
    spec, held_out, predictor = run.spec, run.held_out(split), run.predictor(run.best_seed_index)
    image_folder = find_image_folder(spec, held_out.files, images)
    if image_folder is None:
        where = f" in {images}." if images else ". Name their folder with --images."
        _LOG.warning("The photos of %s were not found%s", name, where)

    kinds = kinds_of(held_out.labels, spec.pairs["train"])
    answers = predictor.answers(held_out.features)
    outcomes = Outcomes(spec.vocabulary.columns, held_out.files, held_out.labels, kinds, answers)
    curves, queries = {}, []
    if spec.vocabulary.is_pairs:
        summaries = run.summaries(split)
        for world in ("closed_world", "open_world"):
            curves[world] = [exact_curve(find_bias_thresholds(seed, world)) for seed in summaries]
        queries = _retrieve(predictor, held_out.features, outcomes)
    return RunReport(
        name=name,
        settings=spec.settings,
        is_pairs=spec.vocabulary.is_pairs,
        select_by=run.select_by,
        fingerprints=spec.fingerprints,
        results=evaluate(run, split),
        log=read_records(run.folder, run.epochs),
        image_folder=image_folder,
        seed_index=run.best_seed_index,
        outcomes=outcomes,
        curves=curves,
        queries=queries,
    )


def _retrieve(
    predictor: Predictor, features: Float[np.ndarray, "images size"], outcomes: Outcomes
) -> list[Query]:
    """Ranks the images for the commonest unseen pairs, which are the same for every run."""
    pairs, images = np.unique(outcomes.labels[outcomes.kinds["unseen"]], axis=0, return_counts=True)
    if not len(pairs):
        return []
    chosen = np.argsort(-images, kind="stable")[:MOST_QUERIES]
    chosen = chosen[np.lexsort(pairs[chosen].T)]  # One object's pairs stand together.
    scores = retrieval_scores(predictor, features, pairs[chosen])
    best_rows = np.argsort(-scores, axis=0, kind="stable")[:MOST_RETRIEVED].T.tolist()
    return list(map(Query, map(outcomes.text, pairs[chosen]), images[chosen].tolist(), best_rows))


def find_image_folder(
    spec: ModelSpec, files: Sequence[str], given: epath.Path | None
) -> epath.Path | None:
    """Returns the first likely folder that holds any of a sample of the files."""
    folders = [given, given / "images"] if given else []
    if spec.images:
        folders.append(as_path(spec.images))
    if spec.settings.data.demo:
        folders.append(cache_folder() / "demo-1")
    elif spec.settings.data.root:
        root = as_path(spec.settings.data.root)
        folders += [root / "images", root, root.parent]
    sample = files[:: max(1, len(files) // 20)]
    for folder in folders:
        with contextlib.suppress(OSError, ValueError):
            if any((folder / file).exists() for file in sample):
                return folder
    return None
