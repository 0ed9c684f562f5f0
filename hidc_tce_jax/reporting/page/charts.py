"""The report's plots, as SVG. They hold no user's text: the page has the legends."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hidc_tce_jax.arrays import evenly
from hidc_tce_jax.evaluation.deployed import precision_curve, reliability
from hidc_tce_jax.reporting.page.run_report import RunBasics, RunReport
from hidc_tce_jax.reporting.plots import line_style, new_plot, render

Judged = tuple[np.ndarray, np.ndarray]  # Answers' probabilities, and which are right.

_MOST_POINTS = 400
_MOST_FAINT_LINES = 12


class Line(NamedTuple):
    x: Sequence[float] | np.ndarray
    y: Sequence[float] | np.ndarray


class Series(NamedTuple):
    """A run's lines, one for each seed, and a point on the chosen seed's."""

    number: int
    lines: list[Line]
    seed_index: int
    dot: tuple[float | None, float | None] = (None, None)


def seen_unseen(runs: Sequence[RunReport], world: str) -> list[Series]:
    """None of them, if the split lacks seen or unseen images."""
    series = []
    for number, run in enumerate(runs):
        figures = run.seed if world == "closed_world" else run.seed[world]
        if figures["exact"]["auc"] is not None:
            lines = [Line(100 * curve.unseen, 100 * curve.seen) for curve in run.curves[world]]
            point = figures["validation_bias"]
            series.append(Series(number, lines, run.seed_index, (point["unseen"], point["seen"])))
    return series


def reliabilities(judged: Iterable[Judged]) -> list[Series]:
    bins = (reliability(*one) for one in judged)
    return [Series(n, [Line(100 * b.probability, 100 * b.accuracy)], 0) for n, b in enumerate(bins)]


def precisions(judged: Iterable[Judged]) -> list[Series]:
    # Without answers there is no curve, and the others must keep their colours.
    curves = {
        n: precision_curve(*one, np.ones(len(one[1])))
        for n, one in enumerate(judged)
        if len(one[1])
    }
    return [Series(n, [Line(100 * c.coverage, 100 * c.precision)], 0) for n, c in curves.items()]


def by_epoch(runs: Sequence[RunBasics], section: str, key: str) -> list[Series]:
    """A logged value, with a dot at the epoch whose weights were kept."""
    series = []
    for number, run in enumerate(runs):
        values: dict[int, dict[int, float]] = {seed: {} for seed in run.settings.seeds}
        for record in run.log:
            if record[section].get(key) is not None:
                values[record["seed"]][record["epoch"]] = record[section][key]
        if points := values[run.seed["seed"]]:
            lines = [Line(list(one), list(one.values())) for one in values.values()]
            kept = run.seed["epoch"]
            series.append(Series(number, lines, run.seed_index, (kept, points.get(kept))))
    return series


def draw(series: Sequence[Series], x_label: str, y_label: str, diagonal: bool = False) -> bytes:
    shows_all_seeds = sum(len(one.lines) - 1 for one in series) <= _MOST_FAINT_LINES
    with new_plot(x_label, y_label, inches=(4.6, 3.1)) as axes:
        if diagonal:
            axes.plot([0, 100], [0, 100], color="grey", linewidth=0.8)
        for one in series:
            style = line_style(one.number) | ({"marker": "."} if diagonal else {})
            for seed_index, line in enumerate(one.lines):
                if seed_index == one.seed_index:
                    _draw_line(axes, line, zorder=3, **style)
                elif shows_all_seeds:
                    _draw_line(axes, line, linewidth=0.9, alpha=0.3, **style)
            if None not in one.dot:
                ring = {"markeredgecolor": "white", "markeredgewidth": 1.5, "markersize": 9}
                axes.plot(*one.dot, "o", color=style["color"], zorder=4, clip_on=False, **ring)
        axes.set_xlim(left=0)
        lowest, highest = axes.dataLim.intervaly
        if y_label == "loss" and 0 < 100 * lowest < highest:
            axes.set_yscale("log")  # Methods' losses differ by orders of magnitude.
        elif lowest >= 0:
            axes.set_ylim(bottom=0)
        if x_label == "epoch":
            axes.locator_params(axis="x", integer=True)
        return render(axes, "svg")


def _draw_line(axes: Any, line: Line, **style: Any) -> None:
    kept = evenly(len(line.x), _MOST_POINTS)
    axes.plot(np.asarray(line.x)[kept], np.asarray(line.y)[kept], **style)
