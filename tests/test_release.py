"""A program written against a release keeps working. `released.py` made the record."""

import json
import re
import shutil

import numpy as np
import pytest

from hidc_tce_jax import (
    evaluate_run,
    evaluate_scores,
    run_sweep,
    train_and_evaluate,
)
from hidc_tce_jax.settings import flatten

from . import released
from .support import SAMPLES, contents, run, toy_config

RECORD = json.loads((SAMPLES / "release-1.json").read_text())
RUN = SAMPLES / "run-3-images"


@pytest.fixture
def shop(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return released.draw_shop(tmp_path / "shop")


def assert_near(found, expected):
    if isinstance(expected, dict):
        found, expected = [found[key] for key in expected], list(expected.values())
    if isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_near(*pair)
    else:
        assert found == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("command", RECORD["flags"])
def test_every_command_has_its_flags(command):
    out, _ = run(command, "--help")
    assert set(RECORD["flags"][command].split()) <= set(
        re.findall(r"^  --(?:\[no])?(\w+)", out, re.M)
    )


def test_every_config_has_its_keys():
    for method, then in RECORD["config_keys"].items():
        assert set(then.split()) <= set(released.config_keys(method))


def test_a_released_run_with_a_backbone_gives_the_same_answers(shop, random_weights):
    before = contents(RUN)
    assert_near(released.program(RUN, random_weights), RECORD["program"])
    assert contents(RUN) == before


@pytest.mark.slow
def test_it_goes_on_with_the_same_data_and_all_json_has_its_keys(shop, toy, random_weights):
    config = released.shop_config(str(random_weights))
    config.train.epochs += 1
    train_and_evaluate(config, shutil.copytree(RUN, "run"))
    manifest = json.loads((shop.parent / "run/run.json").read_text())
    assert manifest["fingerprints"] == RECORD["fingerprints"]
    scores = {
        "scores": np.eye(2),
        "labels": [0, 1],
        "pairs": [[0, 0], [0, 1]],
        "seen": [True, False],
    }
    small = toy_config(toy, "visprod_mlp.py:custom", {"train.epochs": 1})
    found = {
        "evaluate": evaluate_run("run"),
        "scores": evaluate_scores(scores, val_scores=scores),
        "sweep": run_sweep(small, {"seed": [0]}, "sweep"),
        "dataset": json.loads(run("hidc_tce_jax.dataset", "--data=shop/labels.csv", "--json")[0]),
        "run.json": manifest,
    }
    for name, then in RECORD["json_keys"].items():
        assert set(then.split()) <= set(released.keys(found[name])), name
    assert flatten(found["evaluate"])["epochs"] == 13
