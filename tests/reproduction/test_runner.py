"""Cells trained on made-up data. They differ in traced numbers only, so one program serves all."""

import dataclasses
import re
import shutil

import pytest
from etils import epath

from hidc_tce_jax import evaluate_run
from hidc_tce_jax.methods import check_settings
from hidc_tce_jax.reproduction.cells import Cell
from hidc_tce_jax.reproduction.exhibits import METRICS, RunChoice
from hidc_tce_jax.reproduction.results import ResultsFolder
from hidc_tce_jax.reproduction.runner import Source, run_cells
from hidc_tce_jax.runs.run import Run
from hidc_tce_jax.settings import flatten
from hidc_tce_jax.training.runner import Runner

from ..support import run, toy_config


def make_cell(toy, name, changes=None, scores_test=False):
    changes = {"train.epochs": 2, "model.rvc_margin": 0.0, **(changes or {})}
    settings = check_settings(toy_config(toy, "tce.py:custom", changes))
    return Cell("ut_zappos", settings, [RunChoice("tce", "natural", name)], [], scores_test)


def settle(cells, toy, folder, **labels):
    """The failures, how often it drew, and the results by name."""
    output, draws = ResultsFolder(folder / "results"), []
    with output.locked():
        pass
    sources = {"ut_zappos": Source(str(toy), **labels)}
    runs = epath.Path(folder / "runs")
    failures = run_cells(cells, sources, output, runs, lambda: draws.append(1))
    return failures, len(draws), {r.cell.partition("-")[2]: r for r in output.read_all()}


@pytest.mark.slow
def test_cells_are_resumed_recorded_skipped_and_renewed(toy, tmp_path, monkeypatch):
    table = make_cell(toy, "table", scores_test=True)
    advance = Runner.advance

    def interrupted(runner):
        if runner.epoch:
            raise KeyboardInterrupt
        return advance(runner)

    with monkeypatch.context() as patch:
        patch.setattr(Runner, "advance", interrupted)
        with pytest.raises(KeyboardInterrupt):
            settle([table], toy, tmp_path)
    (folder,) = (tmp_path / "runs").iterdir()

    cells = [
        make_cell(toy, "wild", {"model.rec_weight": 3e38}),
        make_cell(toy, "wordless", {"data.word_vectors": str(tmp_path / "none.txt")}),
        table,
    ]
    failures, draws, results = settle(cells, toy, tmp_path, weights_name="mine")
    assert (list(failures), draws) == (["ut_zappos/tce-wordless"], 1)
    assert "non-finite" in results["wild"].diverged
    result, expected = results["table"], evaluate_run(folder)
    assert result.figures["test"] == {m: (round(flatten(expected)[m], 4),) for m in METRICS}
    assert (result.resumed_after_epoch, result.rvc_active, result.weights) == (1, (1.0,), "mine")
    for path in (tmp_path / "results").rglob("*.json"):
        assert str(toy.parent) not in path.read_text()

    # Without run folders nothing is trained again, and a note can still be added.
    shutil.rmtree(tmp_path / "runs")
    _, _, results = settle(cells, toy, tmp_path, split_notes={"natural": "redrawn"})
    assert results["table"] == dataclasses.replace(result, split_note="redrawn")
    changed = make_cell(toy, "table", {"model.rvc_margin": 1e6})
    with ResultsFolder(tmp_path / "results").holding(changed.name, result.fingerprints):
        assert settle([changed], toy, tmp_path)[:2] == ({}, 0)
    assert not (tmp_path / "runs").exists()

    read, held_out = set(), Run.held_out
    monkeypatch.setattr(
        Run, "held_out", lambda run, split, *a: read.add(split) or held_out(run, split, *a)
    )
    monkeypatch.delattr(Run, "summaries")  # The open world is slow, and no table needs it.
    renewed = settle([changed], toy, tmp_path)[2]["table"]
    assert (list(renewed.figures), renewed.rvc_active) == (["val"], (0.0,))
    assert read == {"val"}  # A figure's cell must leave the test set alone.
    assert renewed.state(changed) == "done"


@pytest.mark.slow
def test_cells_that_differ_in_numbers_train_together_unless_one_cannot_run(toy, tmp_path, caplog):
    cells = [make_cell(toy, f"margin{n}", {"model.concept_margin": n}) for n in (1, 2)]
    caplog.set_level("INFO", "hidc_tce_jax")
    failures, _, together = settle(cells, toy, tmp_path / "a")
    assert not failures
    assert "Training 2 runs in" in caplog.text
    wrong = make_cell(toy, "wrong", {"optimizer.group_rates.absent": 0.1})
    failures, _, apart = settle([wrong, *cells], toy, tmp_path / "b")
    assert "names no part of this model" in failures.pop("ut_zappos/tce-wrong")
    assert not failures
    assert {name: result.figures for name, result in apart.items()} == {
        name: result.figures for name, result in together.items()
    }


@pytest.mark.slow
def test_a_cell_trains_only_the_seeds_that_it_lacks(toy, tmp_path):
    one, two = (make_cell(toy, "a", {"num_seeds": count}, scores_test=True) for count in (1, 2))
    settle([one], toy, tmp_path / "grown")
    shutil.rmtree(tmp_path / "grown/runs")
    grown, whole = (settle([two], toy, tmp_path / name)[2]["a"] for name in ("grown", "whole"))
    (folder,) = (tmp_path / "grown/runs").iterdir()
    assert [seed["seed"] for seed in evaluate_run(folder)["seeds"]] == [1]
    assert dataclasses.replace(grown, seconds=whole.seconds) == whole


@pytest.mark.slow
def test_a_trial_is_marked_and_never_passes_for_a_result(toy, tmp_path):
    data = f"--ut_zappos={toy}", f"--ut_zappos_features={toy / 'features.npz'}"
    command = "hidc_tce_jax.reproduce", *data, "--only=visprod_mlp"
    _, error = run(*command, "--resolution=64", status=1, cwd=tmp_path)
    assert "needs --epochs" in error
    run(*command, "--epochs=2", cwd=tmp_path)
    trial = tmp_path / "results/trial"
    (result,) = ResultsFolder(trial).read_all()
    assert (result.seeds, result.settings["train"]["epochs"]) == ((0,), 2)
    for ending in ("md", "tex", "csv"):
        text = (trial / f"tables/literature.{ending}").read_text(encoding="utf-8")
        assert ("A BRIEF TRIAL, NOT A RESULT" in text) or ending == "csv"
        assert re.search(r"VisProd \(MLP\)\W+(standard.auc,)?trial", text)
    assert "| trial |" in (trial / "tables/gaps.md").read_text(encoding="utf-8")
    assert run(*command, "--list", cwd=tmp_path)[0].strip().endswith("to do")
    shutil.copytree(trial / "cells", tmp_path / "results/cells")
    assert "outdated" in run(*command, "--list", cwd=tmp_path)[0]
