"""The benchmark of a card: its cells' isolation, its arithmetic, and its PyTorch networks."""

import json
import os
import pathlib
import shlex
import subprocess
import sys
import time

import numpy as np
import pytest
from filelock import FileLock

pytest.importorskip("benchmarks", reason="needs the checkout")

from benchmarks.accelerator import __main__ as accelerator
from benchmarks.accelerator.inputs import FULL, QUICK, Inputs, write_inputs
from benchmarks.accelerator.isolation import Outcome, call_isolated
from benchmarks.accelerator.rows import OURS, all_rows
from benchmarks.accelerator.table import make_records
from benchmarks.timing import Speed, Timing
from feature_extraction import extract_features, load_features

H100 = {"platform": "gpu", "card": "H100", "driver": "1", "description": [], "why_no_bfloat16": ""}


def speed(items, seconds, flops=0):
    return Outcome("ok", Speed(items, Timing(seconds + 7, [seconds]), flops))


@pytest.mark.parametrize(
    ("function", "arguments", "outcome"),
    [
        ("os:getenv", ["GIVEN"], ("ok", "yes", "")),
        ("operator:getitem", [{}, "key"], ("failed", None, "KeyError: 'key'")),
        ("sys:exit", ["A log\nThe cause\n"], ("failed", None, "SystemExit: The cause")),
        ("signal:raise_signal", [9], ("failed", None, "its process ended with status -9")),
    ],
)
def test_a_cell_gives_its_value_or_why_it_has_none(function, arguments, outcome):
    assert call_isolated(function, arguments, {"GIVEN": "yes"}, 60) == outcome


def test_a_cell_that_overruns_is_stopped_with_the_processes_that_it_started(tmp_path):
    lock, began = tmp_path / "lock", time.monotonic()
    command = f"flock {shlex.quote(str(lock))} sleep 60"
    assert call_isolated("os:system", [command], {}, 2) == ("stopped", None, "it took over 2 s")
    assert lock.exists()
    with FileLock(lock, timeout=20):
        assert time.monotonic() - began < 40
    assert call_isolated("os:system", [command], {}, -1).note == "no time was left"


def test_a_row_is_compared_with_pytorch_and_with_the_higher_peak_of_its_dtype():
    rows = {row.name: row for row in all_rows()}
    names = "Matrix product, float32", "Matrix product, bfloat16", "HiDC, 16 runs"
    figures = [
        [speed(40, 1, 1e9), speed(50, 1, 1e9)],
        [speed(800, 1, 1e9), speed(700, 1, 1e9)],
        [speed(1600, 2), speed(100, 5, 1e7), Outcome("failed")],
    ]
    outcomes = {
        cell: outcome
        for name, by_column in zip(names, figures, strict=True)
        for cell, outcome in zip(rows[name].cells.values(), by_column, strict=True)
    }
    *_, record = make_records([rows[name] for name in names], outcomes)
    assert (record["ours"]["value"], record["ours"]["start_up_seconds"]) == (800, 7)
    assert (record["times_eager"], record["times_best"]) == (40, None)
    assert record["share_of_peak"] == pytest.approx(0.16)


def run_on_a_stand_in(monkeypatch, tmp_path, machine, *flags):
    """Returns the exit status and the cells' calls. Each takes all its time; the first fails."""
    calls, now = [], [0.0]

    def call(function, arguments, variables, seconds):
        if function.endswith((":machine", ":write_inputs", ":platform")):
            return Outcome("ok", machine if "machine" in function else "cpu")
        calls.append((function, seconds, variables["XLA_FLAGS"]))
        now[0] += max(seconds, 0)
        return speed(1, 1) if seconds > 0 and len(calls) > 1 else Outcome("failed", note="a fault")

    monkeypatch.setattr(accelerator, "call_isolated", call)
    monkeypatch.setattr(accelerator, "_prepare_processes", lambda *_: None)
    monkeypatch.setattr(accelerator, "monotonic", lambda: now[0])
    monkeypatch.setattr(sys, "argv", ["", f"--output={tmp_path}/card.json", *flags])
    with pytest.raises(SystemExit) as ending:
        accelerator.main()
    return ending.value.code, calls


def test_a_failure_stops_no_other_cell_and_all_end_within_8_minutes(monkeypatch, tmp_path, capsys):
    status, calls = run_on_a_stand_in(monkeypatch, tmp_path, H100)
    assert status == 1
    assert 400 < sum(max(seconds, 0) for _, seconds, _ in calls) < 480
    assert sum("WHILE" in flags for *_, flags in calls) == 2
    assert all(function.startswith(OURS) for function, *_ in calls)  # PyTorch lacks the card.
    rows = json.loads((tmp_path / "card.json").read_text())["rows"]
    assert [row["ours"]["status"] for row in rows[:3]] == ["failed", "ok", "ok"]
    assert "| failed [1] | skipped [2] |" in capsys.readouterr().out


def test_a_card_without_bfloat16_skips_those_rows(monkeypatch, tmp_path):
    machine = H100 | {"why_no_bfloat16": "too old"}
    run_on_a_stand_in(monkeypatch, tmp_path, machine, "--rows", "resnet")
    rows = json.loads((tmp_path / "card.json").read_text())["rows"]
    assert [row["name"] for row in rows if row["ours"]["note"] == "too old"] == [
        "Matrix product, bfloat16",
        "Extraction, ResNet-18, bfloat16",
    ]
    assert len(rows) == 4


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--rows=resnet", "JAX found no GPU or TPU"),
        ("--rows=vgg", "No row has 'vgg'"),
        ("--seconds=nan", "--seconds must be above"),
        ("--output=.", "cannot be written"),
    ],
)
def test_a_mistake_times_nothing(monkeypatch, tmp_path, capsys, flag, message):
    status, calls = run_on_a_stand_in(monkeypatch, tmp_path, H100 | {"platform": "cpu"}, flag)
    assert message in f"{status} {capsys.readouterr().err}"
    assert not calls


@pytest.mark.slow
def test_no_device_is_opened_before_a_cell_has_its_own_process():
    # A copy of a process that has opened a GPU cannot use it. Here, opening any device fails.
    command = [sys.executable, "-c", f"import {accelerator.__name__}, {OURS}"]
    checkout = pathlib.Path(accelerator.__file__).parents[2]
    result = subprocess.run(command, cwd=checkout, env=os.environ | {"JAX_PLATFORMS": "absent"})
    assert result.returncode == 0


def test_the_operations_of_the_backbones_are_the_published_ones():
    # torchvision's tables give 1.81 and 17.56 billion multiplications and additions.
    flops = [Inputs(pathlib.Path(), FULL).flops(backbone) for backbone in ("resnet", "vit")]
    assert flops == pytest.approx([2 * 1.81e9, 2 * 17.56e9], rel=3e-3)


@pytest.mark.slow
@pytest.mark.parametrize("backbone", ["resnet", "vit"])
def test_pytorch_extracts_the_projects_features(tmp_path, backbone):
    pytest.importorskip("torch", reason="needs the benchmark extra")
    from benchmarks.accelerator import theirs

    write_inputs(inputs := Inputs(tmp_path, QUICK._replace(width=128, depth=2)))
    theirs.extraction(inputs, backbone, is_best=False)
    files, weights = [path.name for path in inputs.extracted_files], inputs.weights(backbone)
    extract_features(inputs.images, tmp_path / "store", weights=weights, files=files, resolution=32)
    ours = load_features(tmp_path / "store").features
    error = np.load(tmp_path / f"{backbone}-eager.npy") - ours
    assert np.linalg.norm(error) < 1e-5 * np.linalg.norm(ours)
