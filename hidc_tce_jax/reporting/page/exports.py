"""A report's predictions and metrics, as rows for `tables.write_table`."""

from collections.abc import Iterator, Mapping, Sequence

from hidc_tce_jax.data.labels import BLANK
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
    titles = _PAIR_TITLES if runs[0].is_pairs else _COLUMN_TITLES
    yield *PREDICTIONS_MARK, *titles, "correct", "probability"
    for run in runs:
        start = run.name, run.seed["seed"], run.results["split"], run.seed["deployed_bias"]
        outcomes, answers = run.outcomes, run.outcomes.answers
        for row, file in enumerate(outcomes.files):
            truth = outcomes.text(outcomes.labels[row])
            if run.is_pairs:
                seen, predicted = (
                    int(outcomes.kinds["seen"][row]),
                    outcomes.text(answers.cells[row]),
                )
                score = float(answers.scores[row])
                yield *start, file, *truth, seen, *predicted, score, *_verdict(outcomes, row, 0)
                continue
            for index, column in enumerate(outcomes.columns):
                label = int(outcomes.kinds["unseen"][row]), column.name, truth[index]
                value = column.values[answers.values[row, index]]
                yield *start, file, *label, value, *_verdict(outcomes, row, 1 + index)


def _verdict(outcomes: Outcomes, row: int, target: int) -> tuple[int | None, float]:
    """Returns whether an answer is right, which a blank label leaves open, and its probability."""
    is_blank = target > 0 and outcomes.labels[row, target - 1] == BLANK
    correct = None if is_blank else int(outcomes.is_right[row, target])
    return correct, float(outcomes.answers.probabilities[row, target])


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
                yield from (
                    (*start, title, *cells(by_key)) for title, by_key in run.column_scores()
                )
        if is_pairs:
            chance = {
                key: Score(mean, None) for key in group.table() if (mean := group.chance[key])
            }
            yield "chance", split, data, None, *cells(chance)


def _printed(score: Score) -> str:
    mean = format(score.mean, ".2g" if 0 < score.mean < 0.01 else ".2f")
    return mean if score.std is None else f"{mean} ± {score.std:.2f}"
