"""A report's numbers as rows for `tables.write_table`."""

from collections.abc import Iterator, Sequence

from hidc_tce_jax.reporting.page.run_report import Comparison, RunReport, Score, compare
from hidc_tce_jax.reporting.tables import Cell

# Columns by which an earlier export is told from a file of the user's own.
PREDICTIONS_MARK = ("run", "seed", "split", "bias", "image")
METRICS_MARK = ("run", "split", "fingerprints", "seeds")
_PRINTED = {
    "standard.auc": "AUC",
    "standard.best_hm": "Best HM",
    "standard.best_seen": "Best seen",
    "standard.best_unseen": "Best unseen",
    "hidc.closed": "Closed",
    "hidc.open": "Open",
    "hidc.h_mean": "H-mean",
}


def prediction_rows(runs: Sequence[RunReport]) -> Iterator[Sequence[Cell]]:
    yield (
        *PREDICTIONS_MARK,
        *("attribute", "object", "seen", "predicted_attribute", "predicted_object"),
        *("score", "correct", "probability"),
    )
    for run in runs:
        outcomes = run.outcomes
        about = run.name, run.seed["seed"], run.results["split"], run.seed["deployed_bias"]
        columns = (
            outcomes.labels,
            outcomes.is_seen,
            outcomes.predicted,
            outcomes.answers.scores,
            outcomes.is_right,
            outcomes.answers.probabilities[:, 0],
        )
        for file, pair, is_seen, predicted, score, is_right, probability in zip(
            outcomes.files, *(column.tolist() for column in columns), strict=True
        ):
            truth = *outcomes.named(pair), int(is_seen)
            answer = *outcomes.named(predicted), score, int(is_right), probability
            yield *about, file, *truth, *answer


def metric_rows(runs: Sequence[RunReport], *, for_print: bool) -> Iterator[Sequence[Cell]]:
    """For print, the main figures as "mean ± spread"; otherwise all figures, unrounded."""
    groups = compare(runs)
    keys = list(dict.fromkeys(key for group in groups for key in group.table()))
    if for_print:
        keys = [key for key in _PRINTED if key in keys]
        header = [_PRINTED[key] for key in keys]
    else:
        header = [name for key in keys for name in (key, f"{key}.std")]

    def cells(score: Score | None) -> list[Cell]:
        if not for_print:
            return list(score or (None, None))
        if score is None:
            return [None]
        mean = format(score.mean, ".2g" if 0 < score.mean < 0.01 else ".2f")
        return [mean if score.std is None else f"{mean} ± {score.std:.2f}"]

    yield *METRICS_MARK, *header
    for group in groups:
        about = group.runs[0].results["split"], _fingerprints(group)
        for run in group.runs:
            name, scores = run.name + ("" if run.is_finished else " (unfinished)"), run.scores()
            figures = (cell for key in keys for cell in cells(scores.get(key)))
            yield name, *about, run.settings.num_seeds, *figures
        known = group.table()
        chance = {k: Score(v, None) for k, v in group.chance.items() if k in known and v}
        yield "chance", *about, None, *(cell for key in keys for cell in cells(chance.get(key)))


def _fingerprints(group: Comparison) -> str:
    return "/".join(group.runs[0].fingerprints[part][:8] for part in ("labels", "features"))
