"""A report's predictions and metrics, as rows for `tables.write_table`."""

from collections.abc import Iterator, Mapping, Sequence

from hidc_tce_jax.reporting.page.outcomes import Outcomes
from hidc_tce_jax.reporting.page.run_report import COLUMN_METRICS, RunReport, Score, compare
from hidc_tce_jax.reporting.tables import Cell

# These first columns tell an earlier export from a file of the user's own.
PREDICTIONS_MARK = ("run", "seed", "split", "bias", "image")
METRICS_MARK = ("run", "split", "fingerprints", "seeds")
_PAIR_TITLES = ("attribute", "object", "seen", "predicted_attribute", "predicted_object", "score")
_COLUMN_TITLES = ("unseen", "column", "label", "predicted")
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
    """Yields a row for each image; with other labels than pairs, for each image and column."""
    titles, describe = (_PAIR_TITLES, _pairs) if runs[0].is_pairs else (_COLUMN_TITLES, _cells)
    yield *PREDICTIONS_MARK, *titles, "correct", "probability"
    for run in runs:
        start = run.name, run.seed["seed"], run.results["split"], run.seed["deployed_bias"]
        yield from ((*start, *row) for row in describe(run.outcomes))


def _pairs(outcomes: Outcomes) -> Iterator[Sequence[Cell]]:
    answers = outcomes.answers
    for row, file in enumerate(outcomes.files):
        truth, predicted = outcomes.text(outcomes.labels[row]), outcomes.text(answers.cells[row])
        seen, correct = int(outcomes.kinds["seen"][row]), int(outcomes.is_right[row, 0])
        score, probability = float(answers.scores[row]), float(answers.probabilities[row, 0])
        yield file, *truth, seen, *predicted, score, correct, probability


def _cells(outcomes: Outcomes) -> Iterator[Sequence[Cell]]:
    answers = outcomes.answers
    for row, file in enumerate(outcomes.files):
        unseen, labels = int(outcomes.kinds["unseen"][row]), outcomes.text(outcomes.labels[row])
        for index, column in enumerate(outcomes.columns):
            value = column.values[answers.values[row, index]]
            correct = int(outcomes.is_right[row, 1 + index]) if labels[index] else None
            probability = float(answers.probabilities[row, 1 + index])
            yield file, unseen, column.name, labels[index], value, correct, probability


def metric_rows(runs: Sequence[RunReport], *, for_print: bool) -> Iterator[Sequence[Cell]]:
    """Yields the main metrics as "mean ± spread" for print, and otherwise all of them unrounded."""
    groups, is_pairs = compare(runs), runs[0].is_pairs
    keys = [*COLUMN_METRICS]
    if is_pairs:
        keys = list(dict.fromkeys(key for group in groups for key in group.table()))
    if is_pairs and for_print:
        keys = [key for key in _PRINTED if key in keys]

    def cells(scores: Mapping[str, Score]) -> list[Cell]:
        if for_print:
            return [_printed(scores[key]) if key in scores else None for key in keys]
        return [cell for key in keys for cell in scores.get(key, (None, None))]

    if for_print:
        titles = [_PRINTED.get(key, key) for key in keys]
    else:
        titles = [title for key in keys for title in (key, f"{key}.std")]
    yield [*METRICS_MARK, *titles] if is_pairs else [*METRICS_MARK, "column", *titles]
    for group in groups:
        split, fingerprints = group.runs[0].results["split"], group.runs[0].fingerprints
        data = f"{fingerprints['labels'][:8]}/{fingerprints['features'][:8]}"
        for run in group.runs:
            name = run.name if run.is_finished else f"{run.name} (unfinished)"
            start = name, split, data, run.settings.num_seeds
            if is_pairs:
                yield *start, *cells(run.scores())
            else:
                for title, scores in run.column_scores():
                    yield *start, title, *cells(scores)
        if is_pairs:
            means = group.chance
            chance = {key: Score(mean, None) for key in group.table() if (mean := means[key])}
            yield "chance", split, data, None, *cells(chance)


def _printed(score: Score) -> str:
    mean = format(score.mean, ".2g" if 0 < score.mean < 0.01 else ".2f")
    return mean if score.std is None else f"{mean} ± {score.std:.2f}"
