"""Opens runs, and writes their report and its tables."""

import contextlib
import logging
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from etils import epath

from feature_extraction.common.cache_folder import cache_folder
from feature_extraction.common.errors import InputError
from feature_extraction.common.folders import PathLike, as_path, write_whole
from hidc_tce_jax.data.labels import kinds_of
from hidc_tce_jax.evaluation.curves import exact_curve, find_bias_thresholds
from hidc_tce_jax.formats import RUN_FORMAT
from hidc_tce_jax.reporting import tables
from hidc_tce_jax.reporting.page import column_report, exports
from hidc_tce_jax.reporting.page.column_report import ColumnReport
from hidc_tce_jax.reporting.page.outcomes import Outcomes
from hidc_tce_jax.reporting.page.rendering import LIMITS, check_page, render_columns, render_page
from hidc_tce_jax.reporting.page.run_report import Query, RunBasics, RunReport
from hidc_tce_jax.runs.evaluate import Run
from hidc_tce_jax.runs.logs import read_records
from hidc_tce_jax.scoring.retrieval import retrieval_scores
from hidc_tce_jax.scoring.spec import ModelSpec

_LOG = logging.getLogger(__name__)


def write_report(
    workdirs: PathLike | Iterable[PathLike],
    output: PathLike = "report.html",
    *,
    split: str = "test",
    images: PathLike | None = None,
    predictions: PathLike | None = None,
    table: PathLike | None = None,
) -> list[str]:
    """Writes one self-contained HTML page about some runs, and gives the written files' paths.

    Args:
        workdirs: A run folder, or several. They are only read, and may still be training.
        output: The page. An earlier report is replaced, and any other file is refused.
        split: "test" or "val".
        images: The folder of photos, if it has moved since training.
        predictions: A `.csv` or `.xlsx` file for each image's prediction.
        table: A `.tex`, `.md`, `.csv` or `.xlsx` file for the metrics.
    """
    given = [workdirs] if isinstance(workdirs, str | os.PathLike) else workdirs
    folders = list(dict.fromkeys(map(as_path, given)))
    if not folders:
        raise InputError("Name at least one run folder.")
    for folder in folders:
        RUN_FORMAT.read(folder)
    page = as_path(output)
    image_folder, by_image, by_run = (
        as_path(p) if p else None for p in (images, predictions, table)
    )
    if image_folder and not image_folder.is_dir():
        raise InputError(f"{image_folder} is not a folder of images.")
    _check_outputs(page, by_image, by_run)

    opened = dict(zip(_short_names(folders), map(Run.open, folders), strict=True))
    has_columns = {not trained.spec.vocabulary.is_pairs for trained in opened.values()}
    if len(has_columns) > 1:
        raise InputError(
            "Some of these runs have pairs, and some other columns. Report them apart."
        )
    look, render, rows = _KINDS[has_columns.pop()]
    runs = [look(trained, name, split, image_folder) for name, trained in opened.items()]
    page.parent.mkdir(parents=True, exist_ok=True)
    write_whole(page, render(runs))
    if by_image:
        tables.write_table(by_image, rows.prediction_rows(runs))
    if by_run:
        for_print = by_run.suffix.lower() in (".tex", ".md")
        tables.write_table(by_run, rows.metric_rows(runs, for_print=for_print))
    return [str(path) for path in (page, by_image, by_run) if path]


def _check_outputs(
    page: epath.Path, predictions: epath.Path | None, table: epath.Path | None
) -> None:
    check_page(page)
    if predictions and predictions.suffix.lower() not in (".csv", ".xlsx"):
        raise InputError(f"{predictions} must end in .csv or .xlsx.")
    if table and table == predictions:
        raise InputError(f"{table} cannot hold both the predictions and the table.")
    if predictions:
        tables.check_replaceable(predictions, exports.PREDICTIONS_MARK)
    if table:
        tables.check_replaceable(table, exports.METRICS_MARK)


def _short_names(folders: Sequence[epath.Path]) -> list[str]:
    """The ends of the paths, as much as tells them apart. A page may be shared; a path not."""
    depth = 1
    while len({folder.parts[-depth:] for folder in folders}) < len(folders):
        depth += 1
    return ["/".join(folder.parts[-depth:]) for folder in folders]


def examine(trained: Run, name: str, split: str, image_folder: epath.Path | None) -> RunReport:
    basics = _basics(trained, name, split, image_folder)
    run, seed_index, held = trained.spec, trained.best_seed_index, trained.held_out(split)
    summaries = trained.summaries(split)
    predictor = trained.predictor(seed_index)
    answers = predictor.answers(held.features)
    outcomes = Outcomes(
        run.vocabulary, held.files, held.labels, ~run.is_unseen(held.labels), answers
    )

    queries = []
    if len(pairs := outcomes.commonest_unseen(LIMITS["queries"])):
        scores = retrieval_scores(predictor, held.features, pairs)
        for pair, column in zip(pairs.tolist(), scores.T, strict=True):
            best = np.argsort(-column, kind="stable")[: LIMITS["retrieved"]].tolist()
            queries.append(Query(tuple(pair), int((held.labels == pair).all(axis=1).sum()), best))
    curves = {
        world: [exact_curve(find_bias_thresholds(summary, world)) for summary in summaries]
        for world in ("closed_world", "open_world")
    }
    return RunReport(**vars(basics), curves=curves, outcomes=outcomes, queries=queries)


def examine_columns(
    trained: Run, name: str, split: str, image_folder: epath.Path | None
) -> ColumnReport:
    basics, held = _basics(trained, name, split, image_folder), trained.held_out(split)
    predictor = trained.predictor(basics.seed_index)
    return ColumnReport(
        **vars(basics),
        columns=predictor.columns,
        files=held.files,
        labels=held.labels,
        answers=predictor.answers(held.features),
        is_unseen=kinds_of(held.labels, trained.spec.pairs["train"])["unseen"],
    )


# By whether the runs have columns in place of pairs.
_KINDS: dict[bool, tuple[Any, Any, Any]] = {
    False: (examine, render_page, exports),
    True: (examine_columns, render_columns, column_report),
}


def _basics(trained: Run, name: str, split: str, image_folder: epath.Path | None) -> RunBasics:
    _LOG.info("Scoring %s on the %s split", name, split)
    run = trained.spec
    found = find_image_folder(run, trained.held_out(split).files, image_folder)
    if found is None:
        where = f" in {image_folder}." if image_folder else ". Name their folder with --images."
        _LOG.warning("The photos of %s were not found%s", name, where)
    results, log = trained.evaluate(split), read_records(trained.folder, trained.epochs)
    about = run.settings, trained.select_by, run.fingerprints
    return RunBasics(name, *about, results, log, trained.best_seed_index, found)


def find_image_folder(
    run: ModelSpec, files: Sequence[str], given: epath.Path | None
) -> epath.Path | None:
    """The first likely folder that holds any of a sample of the files."""
    folders = [given, given / "images"] if given else []
    if run.images:
        folders.append(as_path(run.images))
    if run.settings.data.demo:
        folders.append(cache_folder() / "demo-1")
    elif run.settings.data.root:
        root = as_path(run.settings.data.root)
        folders += [root / "images", root, root.parent]
    sample = files[:: max(1, len(files) // 20)]
    for folder in folders:
        with contextlib.suppress(OSError, ValueError):
            if any((folder / file).exists() for file in sample):
                return folder
    return None
