"""The report as one HTML page that loads nothing and runs nothing. Its limits bound its size."""

import base64
import functools
import hashlib
import importlib.resources
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from feature_extraction.common.errors import name_some
from hidc_tce_jax.reporting.page import charts
from hidc_tce_jax.reporting.page.run_report import HEADLINES, Comparison, RunReport, compare
from hidc_tce_jax.reporting.page.thumbnails import Thumbnails
from hidc_tce_jax.reporting.plots import COLOURS, DASHES
from hidc_tce_jax.settings import flatten

_LOG = logging.getLogger(__name__)

# By this an earlier report is told from a page of the user's own.
PAGE_MARK = '<meta name="generator" content="hidc_tce_jax.report">'
LIMITS = {
    "runs": 16,  # In the parts that go run by run. The tables and plots have all.
    "grid": 24,  # Attributes, and objects, in the grid of pairs.
    "pairs": 1000,
    "extremes": 8,
    "confused": 16,
    "mistakes": 10,
    "queries": 8,
    "retrieved": 6,
    "examples": 6,
}


class Chart(NamedTuple):
    title: str
    note: str
    svg: bytes


def render_page(runs: Sequence[RunReport]) -> bytes:
    style = _read("page.css")
    groups = compare(runs)
    detailed = runs[: LIMITS["runs"]]
    thumbnails = Thumbnails()
    for run in detailed:  # Before the page is drawn, because its top says what is missing.
        examples = [rows for *_, rows in run.outcomes.examples(LIMITS["examples"])]
        for rows in [*examples, *(query.rows for query in run.queries)]:
            for row in rows:
                thumbnails.get(run.image_folder, run.outcomes.files[row])
    if thumbnails.unreadable:
        _LOG.warning("Missing or damaged photos: %s.", name_some(thumbnails.unreadable, 3))

    page = _template().render(
        mark=PAGE_MARK,
        style=style,
        style_digest=hashlib.sha256(style.encode()).digest(),
        runs=runs,
        groups=groups,
        detailed={run.name for run in detailed},
        headlines=HEADLINES,
        thumbnails=thumbnails,
        probability_charts=_probability_charts,
        curve_charts=_curve_charts,
        training_charts=_training_charts,
    )
    # A file name that is not valid UTF-8 reaches Python with surrogates.
    return page.encode(errors="backslashreplace")


@functools.cache
def _template() -> Any:
    import jinja2  # Only this command needs it.

    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_read),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"base64": _base64, "flatten": flatten}
    environment.globals |= {"limits": LIMITS, "colours": COLOURS, "dashes": DASHES}
    return environment.get_template("page.html")


def _read(name: str) -> str:
    return (importlib.resources.files(__package__) / "templates" / name).read_text("utf-8")


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _probability_charts(group: Comparison) -> list[Chart]:
    bins, curves = charts.reliabilities(group.runs), charts.precisions(group.runs)
    return [
        Chart(
            "Reliability",
            "15 bins; calibrated on the diagonal",
            charts.draw(bins, "probability (%)", "right (%)", diagonal=True),
        ),
        Chart(
            "Precision and coverage",
            "the most probable answers first",
            charts.draw(curves, "accepted (%)", "right among them (%)"),
        ),
    ]


def _curve_charts(group: Comparison) -> list[Chart]:
    sizes = group.runs[0].results["candidate_sets"]
    return [
        Chart(
            world.replace("_", " ").capitalize(),
            f"{sizes[world]:,} candidates",
            charts.draw(series, "unseen accuracy (%)", "seen accuracy (%)"),
        )
        for world in ("closed_world", "open_world")
        if (series := charts.seen_unseen(group.runs, world))
    ]


def _training_charts(group: Comparison) -> list[Chart]:
    chosen_by = dict.fromkeys(run.select_by for run in group.runs if run.select_by)
    wanted = [
        ("Training loss", "each method has its own", "train", "loss", "loss"),
        *(("Validation score", key, "val", key, "score (%)") for key in chosen_by),
    ]
    return [
        Chart(title, note, charts.draw(series, "epoch", label))
        for title, note, section, key, label in wanted
        if (series := charts.by_epoch(group.runs, section, key))
    ]
