"""A saved model is replaced wholly or not at all, and nothing else is ever replaced."""

import dataclasses
import json
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from etils import epath

from feature_extraction import InputError, extract_features
from hidc_tce_jax import Model, export_model, train_and_evaluate
from hidc_tce_jax.runs import saved_model
from hidc_tce_jax.runs.saved_model import read_model, write_model

from ..support import SAMPLES, contents, toy_config, write_images

# It saves a model with the temperature 2 over each folder, in a child of its own. Child N is killed
# just before its Nth change to a folder's entries. JAX is not used after a fork.
KILLER = """
import os, signal, sys, warnings
from etils import epath
from hidc_tce_jax.runs import saved_model

model = saved_model.read_model(epath.Path(sys.argv[1]))
model = model._replace(calibration=model.calibration._replace(temperature=2.0))
arrays = saved_model.jax.device_get(model.trained.weights)
model = model._replace(trained=saved_model.dataclasses.replace(model.trained, weights=arrays))
warnings.simplefilter("ignore")
for left, folder in enumerate(sys.argv[2:]):
    if not (child := os.fork()):
        def die(event, _):
            global left
            if event in ("os.rename", "os.remove") and (left := left - 1) < 0:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(die)
        saved_model.write_model(epath.Path(folder), model)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


@pytest.fixture(scope="module")
def model():
    return read_model(epath.Path(SAMPLES / "model-4"))


def warmed(model, temperature):
    """Its manifest tells which it is, and so do its weights."""
    best = dataclasses.replace(model.trained.best, epoch=temperature)
    fitted = dataclasses.replace(model.trained, best=best)
    return model._replace(
        trained=fitted, calibration=model.calibration._replace(temperature=temperature)
    )


def test_a_kill_at_any_step_leaves_the_old_model_or_the_new(model, tmp_path):
    folders = [epath.Path(tmp_path / str(number)) for number in range(9)]
    for folder in folders[1:]:  # The first is killed in its first save.
        write_model(folder, warmed(model, 1))
    command = [sys.executable, "-c", KILLER, SAMPLES / "model-4", *folders]
    endings = list(map(int, subprocess.check_output(command, text=True).split()))
    assert (endings[0], endings[-1]) == (-signal.SIGKILL, 0)
    found = [read_model(folder).calibration.temperature for folder in folders[1:]]
    assert found == sorted(found)
    assert set(zip(found, endings[1:], strict=True)) == {(1, -9), (2, -9), (2, 0)}
    for folder in folders:
        write_model(folder, warmed(model, 3))
        assert read_model(folder).calibration.temperature == 3
        assert {path.name for path in folder.iterdir()} == {"model.json", "weights.safetensors"}


def test_two_writers_finish_and_a_reader_always_gets_a_whole_model(model, tmp_path):
    folder, done = epath.Path(tmp_path / "model"), threading.Event()
    write_model(folder, warmed(model, 1))

    def read():
        epochs = set()
        while not done.is_set():
            epochs.add(saved_model._read_files(folder)[0]["epoch"])
        return epochs

    with ThreadPoolExecutor(3) as pool:
        reader = pool.submit(read)
        try:
            list(
                pool.map(
                    lambda number: write_model(folder, warmed(model, 1 + number % 2)), range(60)
                )
            )
        finally:
            done.set()
        assert reader.result() == {1, 2}
    last = read_model(folder)
    assert last.trained.best.epoch == last.calibration.temperature


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        ('{"format": "layers-model", "format_version": 1}', "model.json is another program's"),
        ("[]", "model.json is another program's"),
        ("<model/>", "model.json is damaged"),
        ('{"format": "saved model", "format_version": 99}', "has format version 99"),
    ],
)
def test_another_tools_model_and_a_newer_one_are_left_alone(tmp_path, manifest, message):
    (tmp_path / "model.json").write_text(manifest)
    before = contents(tmp_path)
    with pytest.raises(InputError, match=message):
        export_model(SAMPLES / "model-4", tmp_path)
    with pytest.raises(InputError, match=message):
        write_model(epath.Path(tmp_path), read_model(epath.Path(SAMPLES / "model-4")))
    assert contents(tmp_path) == before


def test_another_tools_store_and_run_are_left_alone(tmp_path, toy, random_weights):
    write_images(tmp_path / "shop", ["a.png"])
    for name in ("store.json", "run.json"):
        (tmp_path / "shop" / name).write_text('{"format_version": 1, "name": "My shop"}')
    before = contents(tmp_path / "shop")
    with pytest.raises(InputError, match=r"store\.json is another program's"):
        extract_features(tmp_path / "shop", tmp_path / "shop", weights=random_weights)
    with pytest.raises(InputError, match=r"run\.json is another program's"):
        train_and_evaluate(toy_config(toy), tmp_path / "shop")
    assert contents(tmp_path / "shop") == before


def test_training_leaves_what_the_user_keeps_in_a_run_folder(tmp_path, toy):
    config = toy_config(toy, "visprod_mlp.py:custom", {"train.epochs": 1})
    train_and_evaluate(config, tmp_path / "run")
    shutil.rmtree(tmp_path / "run/model")
    shutil.copytree(SAMPLES / "model-4", tmp_path / "run/model")
    write_images(tmp_path / "run/folds", ["mine.png"])
    before = contents(tmp_path / "run/model") | contents(tmp_path / "run/folds")
    config.train.epochs = 2
    train_and_evaluate(config, tmp_path / "run")
    assert contents(tmp_path / "run/model") | contents(tmp_path / "run/folds") == before
    assert Model.load(tmp_path / "run").config["method"] == "visprod_mlp"


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        *[
            ("temperature", x, "temperature must be a number above 0")
            for x in (-1, 0, "x", None, True)
        ],
        ("temperature", float("nan"), "not nan"),
        ("seed", "0", "seed must be a whole number"),
        ("vocabulary.objects", ["bag", "bag", "hat"], "must be different texts"),
        ("pairs.train", [[0, -1]], "labels that its vocabulary lacks"),
        ("parts.0.recipe.preprocessing.std", [0, 1, 1], "std three above 0"),
        ("parts.0.recipe.preprocessing.crop", -32, "whole numbers above 0"),
        ("parts", None, "does not fit its model.json"),
    ],
)
def test_a_manifest_with_an_impossible_value_is_refused_on_loading(tmp_path, key, value, message):
    folder = shutil.copytree(SAMPLES / "model-2", tmp_path / "model")
    section = manifest = json.loads((folder / "model.json").read_text())
    *above, last = key.split(".")
    for name in above:
        section = section[int(name) if name.isdigit() else name]
    section[last] = value
    (folder / "model.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=message):
        Model.load(folder)
