"""A report's predictions and metrics, as rows for `tables.write_table`."""

from collections.abc import Iterator, Sequence

from hidc_tce_jax.reporting.page.comparison import Comparison, Contender
from hidc_tce_jax.reporting.page.main_table import name_features
from hidc_tce_jax.reporting.page.outcomes import Outcomes
from hidc_tce_jax.reporting.page.run_report import COLUMN_METRICS, RunReport
from hidc_tce_jax.reporting.tables import Cell

# These first columns tell an earlier export from a file of the user's own.
PREDICTIONS_MARK = ("run", "seed", "split", "bias", "image")
METRICS_MARK = ("run", "split", "fingerprints", "seeds")
_PAIR_TITLES = ("attribute", "object", "seen", "predicted_attribute", "predicted_object", "score")
_COLUMN_TITLES = ("unseen", "column", "label", "predicted")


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


def metric_rows(groups: Sequence[Comparison]) -> list[Sequence[Cell]]:
    """Returns every metric unrounded: a row for each run, or for each of a run's label columns."""
    records = [record for group in groups for record in _metric_records(group)]
    titles = list(dict.fromkeys(title for record in records for title in record))
    return [titles, *(list(map(record.get, titles)) for record in records)]


def _metric_records(group: Comparison) -> Iterator[dict[str, Cell]]:
    split, features = group.runs[0].results["split"], name_features(group)
    for index, contender in enumerate(group.contenders):
        first, prints = contender.runs[0], [run.fingerprints for run in contender.runs]
        data = " ".join(f"{x['labels'][:8]}/{x['features'][:8]}" for x in prints)
        cells: Sequence[Cell] = contender.title, split, data, first.settings.num_seeds
        start = dict(zip(METRICS_MARK, cells, strict=True))
        end: dict[str, Cell] = {"features": features[index], "splits": len(contender.runs)}
        gains: dict[str, Cell] = {"baseline": group.baseline.name if group.gains else None}
        for key, of_key in group.gains.items():
            titles = f"{key}.gain", f"{key}.gain_low", f"{key}.gain_high"
            gains |= zip(titles, of_key[index] or [None] * 3, strict=True)
        if first.is_pairs:
            yield start | _scores(contender, group.keys, group.keys) | end | gains
            continue
        for column, keys in contender.column_keys().items():
            record = start | {"column": column} | _scores(contender, keys, COLUMN_METRICS) | end
            yield record | gains if keys[0].startswith("deployed.") else record
    if group.chance:
        data = " ".join(run.fingerprints["labels"][:8] for run in group.splits)
        yield {"run": "chance", "split": split, "fingerprints": data, **group.chance}


def _scores(contender: Contender, keys: Sequence[str], titles: Sequence[str]) -> dict[str, Cell]:
    cells: dict[str, Cell] = {}
    for key, title in zip(keys, titles, strict=True):
        cells[title], cells[f"{title}.std"] = contender.scores.get(key, (None, None))
    return cells
