"""A report's predictions and metrics, as rows for `tables.write_table`."""

from collections.abc import Iterator, Sequence
from itertools import chain

from hidc_tce_jax.reporting.page.comparison import Comparison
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


def metric_rows(groups: Sequence[Comparison]) -> Iterator[Sequence[Cell]]:
    """Yields every metric unrounded: a row for each run, or for each of a run's label columns."""
    is_pairs = groups[0].runs[0].is_pairs
    keys = list(dict.fromkeys(key for group in groups for key in group.keys))
    gained = list(dict.fromkeys(key for group in groups for key in group.gains))
    titles = [
        title for key in (keys if is_pairs else COLUMN_METRICS) for title in (key, f"{key}.std")
    ]
    gain_titles = [f"{key}.{part}" for key in gained for part in ("gain", "gain_low", "gain_high")]
    last_titles = "features", "splits", "baseline", *gain_titles
    yield *METRICS_MARK, *([] if is_pairs else ["column"]), *titles, *last_titles
    for group in groups:
        split = group.runs[0].results["split"]
        for n, (contender, features) in enumerate(
            zip(group.contenders, name_features(group), strict=True)
        ):
            data = " ".join(
                f"{run.fingerprints['labels'][:8]}/{run.fingerprints['features'][:8]}"
                for run in contender.runs
            )
            start = contender.title, split, data, contender.runs[0].settings.num_seeds
            gains = [group.gains[key][n] if key in group.gains else None for key in gained]
            end = features, len(group.splits), group.baseline.name if group.gains else None
            for column, wanted in ({None: keys} if is_pairs else contender.column_keys()).items():
                scores = (contender.scores.get(key, (None, None)) for key in wanted)
                is_whole = is_pairs or wanted[0].startswith("deployed.")
                bounds = (gain if gain and is_whole else [None] * 3 for gain in gains)
                yield *start, *filter(None, [column]), *chain(*scores), *end, *chain(*bounds)
        if is_pairs:
            data = " ".join(run.fingerprints["labels"][:8] for run in group.splits)
            chance = chain(*((group.chance.get(key), None) for key in keys))
            yield "chance", split, data, None, *chance, *[None] * len(last_titles)
