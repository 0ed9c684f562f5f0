"""A program written against a release keeps working. `released.py` made the record."""

import json
import re
import shutil

import numpy as np
import pytest

from hidc_tce_jax import (
    evaluate_run,
    evaluate_scores,
    load_config,
    load_model,
    run_sweep,
    train_and_evaluate,
)
from hidc_tce_jax.methods import check_settings
from hidc_tce_jax.runs.resuming import default_workdir
from hidc_tce_jax.settings import flatten

from . import released
from .support import SAMPLES, contents, run, toy_config

RECORD = json.loads((SAMPLES / "release-1.json").read_text())
RUN = SAMPLES / "run-3-images"


@pytest.fixture
def shop(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return released.draw_shop(tmp_path / "shop")


def assert_takes_the_same_calls(now, then):
    by_position = [name for name in then if not name.startswith("*")]
    assert [name.rstrip("=") for name in now[: len(by_position)]] == [
        n.rstrip("=") for n in by_position
    ]
    optional = {name.strip("*="): name.endswith("=") for name in now}
    needed = {name.strip("*") for name in then if not name.endswith("=")}
    assert {name.strip("*=") for name in then} <= optional.keys()
    assert {name for name, is_optional in optional.items() if not is_optional} <= needed


def assert_near(found, expected):
    if isinstance(expected, dict):
        found, expected = [found[key] for key in expected], list(expected.values())
    if isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_near(*pair)
    else:
        assert found == pytest.approx(expected, abs=1e-3)


def test_every_name_takes_the_calls_that_it_took():
    for name, then in RECORD["signatures"].items():
        now = released.signature(name)
        if then:
            assert_takes_the_same_calls(now, then.split())
    model = load_model(RUN)
    for name, then in RECORD["model"].items():
        assert_takes_the_same_calls(released.parameters(getattr(model, name)), then.split())


@pytest.mark.parametrize("command", RECORD["flags"])
def test_every_command_has_its_flags(command):
    out, _ = run(command, "--help")
    assert set(RECORD["flags"][command].split()) <= set(
        re.findall(r"^  --(?:\[no])?(\w+)", out, re.M)
    )


# Their settings have changed since, so they must not take the released runs' folders for their own.
RETUNED = {
    *(f"hidc.py:{preset}" for preset in ("custom", "ut_zappos", "ut_zappos_old,paper")),
    *(config for config in RECORD["run_names"] if config.startswith("tce.py")),
    *(f"analogous_attr.py:{preset}" for preset in ("", "custom", "ut_zappos")),
    *(config for config in RECORD["run_names"] if config.startswith("recommended.py")),
    "labelembed_plus.py:ut_zappos",
    "taskmod.py:ut_zappos",
}


def test_every_config_has_its_keys_and_names_its_runs_as_before():
    for method, then in RECORD["config_keys"].items():
        assert set(then.split()) <= set(released.config_keys(method))
    for config, name in RECORD["run_names"].items():
        now = default_workdir(check_settings(load_config(f"configs/{config}")))
        assert (now != name) == (config in RETUNED), config


def test_a_released_run_with_a_backbone_gives_the_same_answers(shop, random_weights):
    before = contents(RUN)
    assert_near(released.program(RUN, random_weights), RECORD["program"])
    assert contents(RUN) == before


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
