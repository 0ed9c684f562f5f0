"""The report's plots, as SVG. They hold no user's text, because the page has the legends."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hidc_tce_jax.arrays import evenly
from hidc_tce_jax.evaluation.deployed import precision_curve, reliability
from hidc_tce_jax.reporting.page.outcomes import Judged
from hidc_tce_jax.reporting.page.run_report import RunReport
from hidc_tce_jax.reporting.plots import as_svg, line_style, new_plot

_MOST_POINTS = 400
_MOST_FAINT_LINES = 12


class Series(NamedTuple):
    """Lines of one colour. A run has one for each seed, and a dot on the shown seed's."""

    number: int
    lines: Sequence[tuple[np.ndarray, np.ndarray]]  # Each is an x and a y.
    shown_line: int = 0
    dot: tuple[float | None, float | None] = (None, None)


class Chart(NamedTuple):
    title: str
    note: str
    x_label: str
    y_label: str
    series: list[Series]
    has_diagonal: bool = False


def probability_charts(judged: Sequence[Judged], first: int = 0) -> list[Chart]:
    """Returns a reliability diagram and a precision-coverage curve, with a line for each item."""
    reliabilities, precisions = [], []
    for number, (probabilities, is_right) in enumerate(judged, first):
        if len(is_right):
            bins = reliability(probabilities, is_right)
            curve = precision_curve(probabilities, is_right, np.ones(len(is_right)))
            reliabilities.append(Series(number, [(100 * bins.probability, 100 * bins.accuracy)]))
            precisions.append(Series(number, [(100 * curve.coverage, 100 * curve.precision)]))
    about_bins, about_order = "15 bins; calibrated on the diagonal", "the likeliest answers first"
    return [
        Chart("Reliability", about_bins, "probability (%)", "right (%)", reliabilities, True),
        Chart("Precision and coverage", about_order, "accepted (%)", "right (%)", precisions),
    ]


def curve_chart(runs: Sequence[RunReport], world: str) -> Chart:
    """Returns the seen-unseen curves. There are none if the split lacks either kind of image."""
    series = []
    for run in runs:
        metrics = run.seed if world == "closed_world" else run.seed[world]
        if metrics["exact"]["auc"] is not None:
            lines = [(100 * curve.unseen, 100 * curve.seen) for curve in run.curves[world]]
            dot = metrics["validation_bias"]["unseen"], metrics["validation_bias"]["seen"]
            series.append(Series(run.number, lines, run.seed_index, dot))
    title = world.replace("_", " ").capitalize()
    note = f"{runs[0].results['candidate_sets'][world]:,} candidates"
    return Chart(title, note, "unseen accuracy (%)", "seen accuracy (%)", series)


def training_charts(runs: Sequence[RunReport]) -> list[Chart]:
    """Returns the loss, and each validation metric that chose a run's epochs."""
    losses = _by_epoch(runs, "train", "loss")
    charts = [Chart("Training loss", "each method has its own", "epoch", "loss", losses)]
    for key in dict.fromkeys(run.select_by for run in runs if run.select_by):
        scores = _by_epoch(runs, "val", key)
        charts.append(Chart("Validation score", key, "epoch", "score (%)", scores))
    return charts


def _by_epoch(runs: Sequence[RunReport], split: str, key: str) -> list[Series]:
    """Returns a logged value for each run, with a dot at the epoch whose weights were kept."""
    series = []
    for run in runs:
        by_seed: dict[int, dict[int, float]] = {seed: {} for seed in run.settings.seeds}
        for record in run.log:
            if record[split].get(key) is not None:
                by_seed[record["seed"]][record["epoch"]] = record[split][key]
        if shown := by_seed[run.seed["seed"]]:
            lines = [(np.array([*log]), np.array([*log.values()])) for log in by_seed.values()]
            kept = run.seed["epoch"]
            series.append(Series(run.number, lines, run.seed_index, (kept, shown.get(kept))))
    return series


def draw(chart: Chart) -> bytes:
    shows_all_seeds = sum(len(series.lines) - 1 for series in chart.series) <= _MOST_FAINT_LINES
    with new_plot(chart.x_label, chart.y_label, inches=(4.6, 3.1)) as axes:
        if chart.has_diagonal:
            axes.plot([0, 100], [0, 100], color="grey", linewidth=0.8)
        for series in chart.series:
            style = line_style(series.number) | {"marker": "." if chart.has_diagonal else ""}
            for line_index, (x, y) in enumerate(series.lines):
                kept = evenly(len(x), _MOST_POINTS)
                if line_index == series.shown_line:
                    axes.plot(x[kept], y[kept], zorder=3, **style)
                elif shows_all_seeds:
                    axes.plot(x[kept], y[kept], linewidth=0.9, alpha=0.3, **style)
            if None not in series.dot:
                ring = {"markeredgecolor": "white", "markeredgewidth": 1.5, "markersize": 9}
                axes.plot(*series.dot, "o", color=style["color"], zorder=4, clip_on=False, **ring)
        axes.set_xlim(left=0)
        lowest, highest = axes.dataLim.intervaly
        if chart.y_label == "loss" and 0 < 100 * lowest < highest:
            axes.set_yscale("log")  # Methods' losses differ by orders of magnitude.
        elif lowest >= 0:
            axes.set_ylim(bottom=0)
        if chart.x_label == "epoch":
            axes.locator_params(axis="x", integer=True)
        return as_svg(axes)
