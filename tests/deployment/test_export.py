"""Exported models against `predict_proba`. The recommended one joins every backbone family."""

import json
import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

from hidc_tce_jax import InputError, Model, export_model
from hidc_tce_jax.deployment import onnx, stablehlo
from hidc_tce_jax.methods.recommended import Recommended

from ..feature_extraction.backbones.backbone_cases import RECORDED, split_into_shards, write_model
from ..released import PAIRS, draw_shop
from ..support import SAMPLES, contents, run, small_sizes
from .server import assert_same, serve

COLUMNS = (None, "attribute", "object")


def one_block(case):
    """The same backbone with only its first block."""
    kept = [entry for entry in case["tensors"].split() if not re.search(r"layers?\.[1-9]", entry)]
    return case | {"tensors": " ".join(kept)}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    return draw_shop(tmp_path_factory.mktemp("export") / "shop")


@pytest.fixture(scope="module")
def train(shop, random_weights):
    cases, folder = json.loads(RECORDED.read_text()), shop.parent
    weights = [
        write_model(folder / name, one_block(cases[name]))
        for name in ("vit", "dinov2", "clip", "siglip")
    ]
    words = {word for pair in PAIRS for word in pair}
    rows = (f"{word} {n} {n % 2} {n % 3}\n" for n, word in enumerate(sorted(words)))
    (folder / "words.txt").write_text("".join(rows))

    # Each backbone has its own usual view. Every further pass is compiled twice, so they are few.
    by_method = {
        "recommended": {"data.weights": ",".join(map(str, [random_weights, *weights]))},
        "hidc": {"data.weights": weights[0], "data.view": "whole,crop", "data.flip": True},
        "tce": {"data.weights": weights[0], "data.poolings": "std,grid,covariance"},
    }
    # Otherwise TCE's probabilities hardly depend on the image.
    by_method["tce"] |= {"train.epochs": 12, "train.keep": "last", "data.standardize": True}

    def trained(method):
        changes = small_sizes(f"{method}.py:custom", 16) | {"train.epochs": 3} | by_method[method]
        changes |= {"data.resolution": 32, "data.arrays": "all"}
        changes |= {"data.word_vectors": folder / "words.txt"}
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
            model = Model(method, changes)
            return model.fit(shop / "labels.csv", workdir=folder / method, refit=False)

    return lambda method: (trained(method), folder / method)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["recommended", "hidc", "tce"])
def test_onnx_runtime_gives_the_probabilities_without_jax(method, train, shop, tmp_path):
    (model, workdir), images = train(method), sorted(shop.glob("*.png"))[::8]
    flags = f"--workdir={workdir}", f"--output={tmp_path}/model.onnx", "--unseen_share=0.4"
    (path,) = run("hidc_tce_jax.export", *flags)[0].splitlines()
    about, answers, outputs = serve(path, images)
    assert list(map(tuple, about["pairs"])) == model.classes_
    assert (len(about["preprocessing"]) > 1) == (method != "tce")
    assert_same(answers, model.predict(images, unseen_share=0.4))
    for found, column in zip(outputs[:3], COLUMNS, strict=True):
        expected = model.predict_proba(images, column=column, unseen_share=0.4)
        assert expected.std(axis=0).max() > 1e-2
        np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.fixture(scope="module")
def small(shop):
    """On one tiny backbone."""
    weights = write_model(shop.parent / "one", one_block(json.loads(RECORDED.read_text())["vit"]))
    model = Model.load(SAMPLES / "model-4", weights=weights)
    model.save(shop.parent / "small")
    return model, shop.parent / "small"


@pytest.mark.slow
def test_stablehlo_takes_any_batch_and_some_candidates(small, shop, tmp_path):
    (model, folder), images = small, sorted(shop.glob("*.png"))[::20]
    some = {"candidates": model.classes_[1:5], "bias": 0.5}
    path, beside = export_model(folder, tmp_path / "model.stablehlo", **some)
    with open(path, "rb") as file, open(beside) as about:
        function, steps = jax.export.deserialize(bytearray(file.read())), json.load(about)
    assert steps["preprocessing"] == {
        "pixels": {"view": "whole", "size": 32, "interpolation": "bilinear"}
    }
    pixels = np.stack([Image.open(one).resize((32, 32), Image.BILINEAR) for one in images])
    for found, column in zip(function.call(pixels)[:3], COLUMNS, strict=True):
        expected = model.predict_proba(images, column=column, **some)
        np.testing.assert_allclose(found, expected, atol=1e-5)
    before = contents(tmp_path)
    with pytest.raises(InputError, match=r"exists\. Remove it"):
        export_model(folder, path)
    with pytest.raises(InputError, match=r"no format \.tflite"):
        export_model(folder, tmp_path / "model.tflite")
    assert contents(tmp_path) == before


@pytest.mark.slow
def test_a_method_that_cannot_be_converted_is_refused_by_name(small, tmp_path, monkeypatch):
    def on_the_host(self, images, pairs):
        scores = images.attributes[:, pairs.attributes]
        return jax.pure_callback(
            np.asarray, jnp.zeros_like(scores), scores, vmap_method="expand_dims"
        )

    monkeypatch.setattr(Recommended, "score", on_the_host)
    for name in ("model.onnx", "model.stablehlo"):
        with pytest.raises(InputError, match="The method recommended cannot be exported"):
            export_model(small[1], tmp_path / name, candidates="listed")
    assert not list(tmp_path.glob("model*"))


@pytest.mark.slow
def test_weights_past_one_files_limit_go_beside_it(small, shop, tmp_path, monkeypatch):
    (model, folder), images = small, sorted(shop.glob("*.png"))[::20]
    monkeypatch.setattr(onnx, "MOST_BYTES_IN_A_FILE", 9_000)  # The patches' kernel has 9,216.
    paths = export_model(folder, tmp_path / "first/model.onnx")
    assert paths == [f"{tmp_path}/first/model.onnx", f"{tmp_path}/first/model.onnx.data"]
    moved = (tmp_path / "first").rename(tmp_path / "moved") / "model.onnx"
    assert moved.with_suffix(".onnx.data").stat().st_size > 9_000
    np.testing.assert_allclose(serve(moved, images)[2][0], model.predict_proba(images), atol=1e-4)
    moved.unlink()
    with pytest.raises(InputError, match=r"model\.onnx\.data exists"):
        export_model(folder, moved)


@pytest.fixture
def of_columns(tmp_path):
    """A model whose column has several values in a cell, and its backbone."""
    weights = write_model(tmp_path / "vit", one_block(json.loads(RECORDED.read_text())["vit"]))
    return {"workdir": SAMPLES / "model-4-columns", "weights": weights}


def test_stablehlo_states_its_limit_before_it_converts(of_columns, tmp_path, monkeypatch):
    monkeypatch.setattr(stablehlo, "MOST_BYTES_IN_A_FILE", 9_000)
    monkeypatch.delattr(jax.export, "export")
    with pytest.raises(InputError, match=r"StableHLO file holds at most .* Export it to ONNX"):
        export_model(output=tmp_path / "model.stablehlo", **of_columns)
    assert not list(tmp_path.glob("model*"))


def test_every_product_is_exported_at_the_highest_precision(of_columns, tmp_path):
    export_model(output=(path := tmp_path / "model.stablehlo"), **of_columns)
    lines = jax.export.deserialize(bytearray(path.read_bytes())).mlir_module().splitlines()
    products = [line for line in lines if re.search(r"stablehlo\.(dot|convolution)", line)]
    assert len(products) > 8
    assert all("HIGHEST" in line or "lhs_precision_type = f32" in line for line in products)


@pytest.mark.slow
@pytest.mark.parametrize("has_shards", [False, True])
def test_an_exported_folder_needs_no_hub(shop, hub, tmp_path, has_shards):
    backbone = write_model(tmp_path / "vit", one_block(json.loads(RECORDED.read_text())["vit"]))
    if has_shards:
        split_into_shards(backbone)
    hub.commit({path.name: path.read_bytes() for path in backbone.iterdir()})
    changes = {"data.weights": "owner/vit", "data.resolution": 32, "train.epochs": 3}
    model = Model("recommended", changes).fit(shop / "labels.csv", refit=False)
    expected = model.predict(shop / "red_hat_0.png")
    model.save(tmp_path / "named")
    with pytest.raises(InputError, match="when it predicts"):
        export_model(tmp_path / "named", tmp_path / "whole", bias=1)
    export_model(tmp_path / "named", tmp_path / "whole")
    hub.commit({})
    shutil.rmtree(tmp_path / "hub")
    Model.load(tmp_path / "whole").save(tmp_path / "copy")
    for name in ("whole", "copy"):
        assert Model.load(tmp_path / name).predict(shop / "red_hat_0.png") == expected
        shutil.rmtree(tmp_path / name)
    assert not (tmp_path / "hub").exists()
