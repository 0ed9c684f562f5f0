"""What differs on a GPU or TPU, with stand-ins for them."""

import importlib
import json
import os

import jax
import numpy as np
import pytest

from feature_extraction import InputError
from feature_extraction.encoder import Encoder, choose_batch_size
from feature_extraction.recipes import Options, follow_recipe, make_recipe
from feature_extraction.weights import find_weights

from ...support import SAMPLES, run
from ...training.test_devices import ABOVE_TESTS

FULL = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9GiB")


@pytest.mark.parametrize(
    ("wanted", "images", "side", "size"),
    [
        (None, 1, 224, 4),
        (None, 20, 224, 64),
        (None, 10**6, 224, 512),
        (None, 10**6, 448, 128),
        (None, 10**6, 2048, 4),
        (10, 10**6, 224, 12),
    ],
)
def test_the_batch_fits_the_work_on_four_gpus(monkeypatch, wanted, images, side, size):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "local_device_count", lambda: 4)
    assert choose_batch_size(wanted, images, side) == size


def test_a_batch_that_does_not_fit_is_halved(random_weights, monkeypatch):
    weights = find_weights(str(random_weights))
    encoder = follow_recipe(make_recipe(weights, Options(resolution=32)), weights)
    pixels = np.random.RandomState(0).randint(0, 256, (8, 32, 32, 3), np.uint8)
    expected, real, room, tried = encoder(pixels)["features"], Encoder._run, 3, []

    def limited(self, part, is_many):
        tried.append(len(part))
        if len(part) > room:
            raise FULL
        return real(self, part, is_many)

    monkeypatch.setattr(Encoder, "_run", limited)
    for _ in range(2):
        np.testing.assert_allclose(encoder(pixels)["features"], expected, rtol=1e-4, atol=1e-5)
    assert tried == [8, 4, *[2] * 8]
    room = 0
    with pytest.raises(InputError, match="no room for one image of 32 pixels"):
        encoder(pixels)


def test_few_and_many_images_share_the_weights_that_are_equal(random_weights):
    weights = find_weights(str(random_weights))
    encoder = follow_recipe(make_recipe(weights, Options(resolution=32)), weights)
    for_few, for_many = encoder._placed.conv1.kernel, encoder._placed_for_many.conv1.kernel
    assert for_few.get_value() is for_many.get_value()


def test_a_command_beside_training_leaves_the_gpu_and_does_without_a_busy_tpu():
    arguments = [f"--workdir={SAMPLES / 'run-1-hidc'}", "--json"]
    out, log = run(__name__, *arguments, cwd=ABOVE_TESTS, JAX_PLATFORMS="busy,cpu")
    assert "preallocate=false" in log
    assert "so this uses the CPU" in log
    expected = json.loads((SAMPLES / "run-1-hidc.json").read_text())["standard.auc"]
    assert json.loads(out)["standard"]["auc"] == pytest.approx(expected, abs=0.01)


if __name__ == "__main__":
    import runpy

    def busy():
        preallocate = os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE")
        raise RuntimeError(f"It is already in use (preallocate={preallocate})")

    importlib.import_module("jax.extend.backend").register_backend_factory("busy", busy)
    runpy.run_module("hidc_tce_jax.evaluate", run_name="__main__")
