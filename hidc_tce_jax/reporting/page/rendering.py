"""The report as one HTML page that loads nothing and runs nothing. Its limits bound its size."""

import base64
import functools
import hashlib
import importlib.resources
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from etils import epath

from feature_extraction.common.errors import InputError, name_some
from feature_extraction.common.folders import as_path
from hidc_tce_jax.evaluation.answers import is_labelled
from hidc_tce_jax.reporting.page import charts
from hidc_tce_jax.reporting.page.column_report import FIGURES, ColumnReport
from hidc_tce_jax.reporting.page.run_report import (
    HEADLINES,
    Comparison,
    RunBasics,
    RunReport,
    compare,
)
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
    "lines": 9,  # Columns in a plot.
    "doubts": 24,
    "suspects": 200,
    "copies": 40,
    "hits": 1000,
}


class Chart(NamedTuple):
    title: str
    note: str
    svg: bytes


def check_page(path: epath.Path) -> None:
    """An earlier report is replaced, and any other file is refused."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{path} must end in .html or .htm.")
    if path.exists():
        with path.open("rb") as file:
            if PAGE_MARK.encode() not in file.read(1024):
                raise InputError(
                    f"{path} exists and is not a report. Name another file, or remove it."
                )


def render_page(runs: Sequence[RunReport]) -> bytes:
    detailed, images = runs[: LIMITS["runs"]], []
    for run in detailed:
        examples = [rows for *_, rows in run.outcomes.examples(LIMITS["examples"])]
        for rows in [*examples, *(query.rows for query in run.queries)]:
            images += [(run.image_folder, run.outcomes.files[row]) for row in rows]
    return _render(
        "page.html",
        _title(runs),
        images,
        runs=runs,
        groups=compare(runs),
        detailed={run.name for run in detailed},
        headlines=HEADLINES,
        probability_charts=lambda group: _probability_charts(
            [
                (run.outcomes.answers.probabilities[:, 0], run.outcomes.is_right)
                for run in group.runs
            ]
        ),
        curve_charts=_curve_charts,
        training_charts=lambda group: _training_charts(group.runs),
    )


def render_columns(runs: Sequence[ColumnReport]) -> bytes:
    detailed = list(runs[: LIMITS["runs"]])
    images = [(r.image_folder, one.image) for r in detailed for one in r.doubts(LIMITS["doubts"])]
    values = {"runs": runs, "detailed": detailed, "keys": FIGURES, "column_charts": _column_charts}
    return _render("columns.html", _title(runs), images, **values)


def render_suspects(
    folder: epath.Path, count: int, suspects: list[dict[str, Any]], copies: list[dict[str, Any]]
) -> bytes:
    files = [one["image"] for one in suspects[: LIMITS["suspects"]]]
    files += [file for one in copies[: LIMITS["copies"]] for file in one["images"]]
    values = {"folder": folder, "images": count, "suspects": suspects, "copies": copies}
    return _render("suspects.html", "Suspect labels", [(folder, f) for f in files], **values)


def render_hits(query: str, hits: list[dict[str, Any]]) -> bytes:
    """The hits' paths start from the working folder."""
    folder, hits = as_path("."), hits[: LIMITS["hits"]]
    return _render(
        "hits.html", query, [(folder, hit["image"]) for hit in hits], folder=folder, hits=hits
    )


def _title(runs: Sequence[RunBasics]) -> str:
    return runs[0].name + (f" and {len(runs) - 1} more" if len(runs) > 1 else "") + ": report"


def _render(
    template: str, title: str, shown: Sequence[tuple[epath.Path | None, str]], **values: Any
) -> bytes:
    style, thumbnails = _read("page.css"), Thumbnails()
    for image in shown:  # Before the page is drawn, because its top says what is missing.
        thumbnails.get(*image)
    if thumbnails.unreadable:
        _LOG.warning("Missing or damaged photos: %s.", name_some(thumbnails.unreadable, 3))
    values |= {"style": style, "style_digest": hashlib.sha256(style.encode()).digest()}
    values |= {"mark": PAGE_MARK, "title": title, "thumbnails": thumbnails}
    # A file name that is not valid UTF-8 reaches Python with surrogates.
    return _environment().get_template(template).render(values).encode(errors="backslashreplace")


@functools.cache
def _environment() -> Any:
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
    return environment


def _read(name: str) -> str:
    return (importlib.resources.files(__package__) / "templates" / name).read_text("utf-8")


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _column_charts(run: ColumnReport) -> list[Chart]:
    right = run.answers.right(run.columns, run.labels)
    targets = zip(run.answers.probabilities.T, right.T, is_labelled(run.labels).T, strict=True)
    judged = [(probabilities[rows], right[rows]) for probabilities, right, rows in targets]
    return _probability_charts(judged[: 1 + LIMITS["lines"]]) + _training_charts([run])


def _probability_charts(judged: Sequence[charts.Judged]) -> list[Chart]:
    bins, curves = charts.reliabilities(judged), charts.precisions(judged)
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


def _training_charts(runs: Sequence[RunBasics]) -> list[Chart]:
    chosen_by = dict.fromkeys(run.select_by for run in runs if run.select_by)
    wanted = [
        ("Training loss", "each method has its own", "train", "loss", "loss"),
        *(("Validation score", key, "val", key, "score (%)") for key in chosen_by),
    ]
    return [
        Chart(title, note, charts.draw(series, "epoch", label))
        for title, note, section, key, label in wanted
        if (series := charts.by_epoch(runs, section, key))
    ]
