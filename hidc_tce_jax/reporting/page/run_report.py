"""All that a report shows of a run."""

import contextlib
import dataclasses
import logging
import posixpath
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath
from jaxtyping import Bool, Float

from feature_extraction.common.cache_folder import cache_folder
from feature_extraction.common.folders import as_path
from hidc_tce_jax.data.image_features import name_weights
from hidc_tce_jax.evaluation.curves import Curve, exact_curve, find_bias_thresholds
from hidc_tce_jax.evaluation.intervals import Measure
from hidc_tce_jax.evaluation.measures import deployed_measures, protocol_measures
from hidc_tce_jax.reporting.page.outcomes import Combination, Outcomes
from hidc_tce_jax.runs.evaluate import evaluate
from hidc_tce_jax.runs.logs import read_records
from hidc_tce_jax.runs.run import Run
from hidc_tce_jax.scoring.metrics import kinds_of_images
from hidc_tce_jax.scoring.predictor import Predictor
from hidc_tce_jax.scoring.retrieval import retrieval_scores
from hidc_tce_jax.scoring.spec import ModelSpec
from hidc_tce_jax.settings import RunSettings

_LOG = logging.getLogger(__name__)

COLUMN_METRICS = ("accuracy", "seen", "unseen", "partial", "exact", "ece", "new_pairs")
MOST_QUERIES, MOST_RETRIEVED = 8, 6
_PRECISIONS = (0.8, 0.9, 0.95)


class Query(NamedTuple):
    pair: Combination
    images: int  # The split has this many images of the pair.
    best_rows: list[int]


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
    # Only a run on other columns has this: the answers that each precision accepts.
    accepted: Mapping[float, Bool[np.ndarray, "images targets"]]
    features: str  # They are named in a few words.
    measures: Mapping[str, Sequence[Measure]]  # By a metric's key, and then by seed.
    number: int = 0  # It gives the run its colour on a page.

    @property
    def seed(self) -> Mapping[str, Any]:
        """Returns the shown seed's number, epoch, biases and metrics."""
        return self.results["seeds"][self.seed_index]

    @property
    def is_finished(self) -> bool:
        return self.results["epochs"] >= self.settings.train.epochs


def examine(run: Run, name: str, split: str, images: epath.Path | None) -> RunReport:
    """Scores a run on a held-out split, and looks for that split's photos."""
    _LOG.info("Scoring %s on the %s split", name, split)
    spec, held_out, predictor = run.spec, run.held_out(split), run.predictor(run.best_seed_index)
    image_folder = find_image_folder(spec, held_out.files, images)
    if image_folder is None:
        where = f" in {images}." if images else ". Name their folder with --images."
        _LOG.warning("The photos of %s were not found%s", name, where)

    kinds = kinds_of_images(spec, spec.vocabulary.columns, held_out.labels)
    by_seed = []
    for index in range(len(run.seeds)):
        answers = run.predictor(index).answers(run.held_out(split, index).features)
        by_seed.append(
            Outcomes(spec.vocabulary.columns, held_out.files, held_out.labels, kinds, answers)
        )
    measures = [deployed_measures(seed.is_right[:, 0], kinds) for seed in by_seed]
    outcomes, curves, queries, accepted = by_seed[run.best_seed_index], {}, [], {}
    if spec.vocabulary.is_pairs:
        summaries = run.summaries(split)
        measures = [x | protocol_measures(y) for x, y in zip(measures, summaries, strict=True)]
        for world in ("closed_world", "open_world"):
            curves[world] = [exact_curve(find_bias_thresholds(seed, world)) for seed in summaries]
        queries = _retrieve(predictor, held_out.features, outcomes)
    elif predictor.calibration.has_held_out:
        judge = run.predictor(run.best_seed_index, will_accept=True)
        inputs = held_out.features, outcomes.answers.probabilities
        accepted = {p: judge.accepted(*inputs, judge.thresholds(p)) for p in _PRECISIONS}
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
        accepted=accepted,
        features=_name_features(spec),
        measures={key: [seed[key] for seed in measures] for key in measures[0]},
    )


def _name_features(spec: ModelSpec) -> str:
    names = map(posixpath.basename, (name_weights(spec.sources) or "stored").split(","))
    tuned = ", fine-tuned" if spec.settings.finetune.rates else ""
    return f"{' + '.join(names)}, {sum(source.size for source in spec.sources)}-d{tuned}"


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
