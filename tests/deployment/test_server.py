"""The server of docs/exporting.md, and StableHLO, against `predict` on awkward photos."""

import json
import pathlib
import shutil
import types

import jax
import numpy as np
import onnxruntime
import pytest
from PIL import Image, ImageCms

from feature_extraction.images import decode
from hidc_tce_jax import InputError, Model, export_model
from hidc_tce_jax.methods.recommended import Recommended

from ..feature_extraction.backbones.backbone_cases import RECORDED, write_model
from ..feature_extraction.test_colour import ADOBE, profile
from ..model.test_columns import draw_catalogue
from ..support import SAMPLES, run
from .server import assert_same, serve
from .test_export import one_block

pytestmark = pytest.mark.slow

# The samples are weak. At these precisions they accept some answers of every kind, and not all.
PRECISIONS = {"model-4": 0.001, "model-4-columns": 0.01}
# The margins of 60 x 45 pixels are then 5.5 and 0.5, which the two ways of rounding tell apart.
CROP = {"whole": False, "resize": 33, "interpolation": "bicubic", "srgb": True}


def draw_awkward(folder, photo):
    """The photo as a cut-out, turned in each way, with profiles, and in other modes."""
    photo, random = photo.resize((60, 45)), np.random.RandomState(0)
    for orientation in range(2, 9):
        (exif := Image.Exif())[0x0112] = orientation
        photo.save(folder / f"turned-{orientation}.jpg", exif=exif)
    photo.save(folder / "turned.tiff", exif=exif)
    cut_out = photo.copy()
    cut_out.putalpha(Image.linear_gradient("L").resize(photo.size))
    cut_out.save(folder / "cut-out.png")
    cut_out.save(folder / "all-three.webp", exif=exif, icc_profile=ADOBE)
    cut_out.convert("LA").save(folder / "grey-cut-out.png")
    photo.quantize(4).save(folder / "palette.gif", transparency=0)
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    grey = profile(b"GRAY", {"kTRC": 1.0})
    for name, content in {"adobe": ADOBE, "srgb": srgb, "broken": b"junk", "unfit": grey}.items():
        photo.save(folder / f"{name}.jpg", icc_profile=content)
    photo.convert("L").save(folder / "grey.png", icc_profile=grey)
    photo.convert("CMYK").save(folder / "inks.jpg", icc_profile=ADOBE)
    Image.fromarray(257 * np.asarray(photo.convert("L"), np.uint16)).save(folder / "deep.png")
    Image.fromarray(random.randint(0, 256, (300, 400, 3), np.uint8)).save(folder / "large.jpg")


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    draw_catalogue(folder / "photos", 36)
    (folder / "photos/table.csv").unlink()
    with Image.open(folder / "photos/2.png") as photo:
        draw_awkward(folder / "photos", photo)
    return types.SimpleNamespace(
        photos=sorted((folder / "photos").iterdir()),
        weights=write_model(folder / "vit", one_block(json.loads(RECORDED.read_text())["vit"])),
    )


def assert_mixed(answers):
    decisions = [
        [a["familiar"], a["combination"]["seen"], a["accepted"]]
        + [column["accepted"] for column in a["columns"].values()]
        for a in answers
    ]
    assert np.ptp(np.int32(decisions), axis=0).all()
    assert any(is_familiar and not all(accepted) for is_familiar, _, *accepted in decisions)


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        ("model-4", {"draft": True}),
        ("model-4", CROP),
        ("model-4-columns", {"srgb": True}),
        ("model-4-columns", CROP | {"crop_rounds_down": True}),
    ],
)
def test_the_server_gives_predicts_answers(shop, name, steps, tmp_path):
    folder = shutil.copytree(SAMPLES / name, tmp_path / name)
    manifest = json.loads((folder / "model.json").read_text())
    manifest["parts"][0]["recipe"]["preprocessing"] |= steps
    (folder / "model.json").write_text(json.dumps(manifest))
    flags = f"--workdir={folder}", f"--weights={shop.weights}", f"--precision={PRECISIONS[name]}"
    _, log = run("hidc_tce_jax.export", *flags, f"--output={tmp_path}/model.onnx")
    assert "The Colour is accepted from a probability of" in log
    about, answers, _ = serve(tmp_path / "model.onnx", shop.photos)
    assert about["precision"] == PRECISIONS[name]
    predicted = json.loads(run("hidc_tce_jax.predict", *flags, "--json", *shop.photos)[0])
    assert_same(answers, predicted, 1e-5)
    assert_mixed(answers)


def pixels_of(model, photos):
    steps = model._loaded.backbones[0].encoder.preprocessing
    return np.stack([decode(photo.read_bytes(), steps, "") for photo in photos])


def through_stablehlo(shop, name, path, **options):
    """The model, and the outputs of its export by name."""
    model = Model.load(SAMPLES / name, weights=shop.weights)
    _, beside = export_model(SAMPLES / name, path, weights=shop.weights, **options)
    function = jax.export.deserialize(bytearray(path.read_bytes()))
    names = json.loads(pathlib.Path(beside).read_text())["outputs"]
    outputs = jax.device_get(function.call(pixels_of(model, shop.photos)))
    return model, dict(zip(names, outputs, strict=True))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("model-4", {"precision": 0.001}),
        ("model-4", {"bias": -1e9, "candidates": [("green", "tall"), ("red", "tall")]}),
        ("model-4-columns", {"precision": 0.2, "unseen_share": 0.5}),  # No whole row is accepted.
        ("model-4-columns", {"candidates": "listed"}),
    ],
)
def test_stablehlo_gives_predicts_answers(shop, name, options, tmp_path):
    model, out = through_stablehlo(shop, name, tmp_path / "model.stablehlo", **options)
    predicted = model.predict(shop.photos, top_k=1, **options)
    for row, answer in enumerate(predicted):
        best, columns = answer["combination"], model._loaded.trained.spec.vocabulary.columns
        assert out["combination_probability"][row] == pytest.approx(best["probability"], abs=1e-5)
        assert out["combination_seen"][row] == best["seen"]
        for column, cell in zip(columns, out["combination"][row].tolist(), strict=True):
            assert column.words(cell) == np.ravel(best["values"][column.name]).tolist()
    assert ("accepted" in out) == ("precision" in options)
    if "accepted" in out:
        for key in ("accepted", "familiar"):
            assert out[key].tolist() == [answer[key] for answer in predicted]
        by_column = [
            [ranked[-1]["accepted"] for ranked in a["columns"].values()] for a in predicted
        ]
        assert out["values_accepted"].tolist() == by_column


@pytest.mark.parametrize(("score", "probability"), [(0.0, 0.5), (-np.inf, 0)])
def test_a_tie_goes_to_a_seen_pair_and_nothing_is_nan(
    shop, tmp_path, monkeypatch, score, probability
):
    usual = Recommended.score
    monkeypatch.setattr(Recommended, "score", lambda *inputs: 0 * usual(*inputs) + score)
    options = {"candidates": [("green", "tall"), ("green", "wide")], "bias": 0}
    (path,) = export_model(
        SAMPLES / "model-4", tmp_path / "m.onnx", weights=shop.weights, **options
    )
    names = ["combination", "combination_probability", "combination_seen"]
    pixels = np.zeros((1, 32, 32, 3), np.uint8)
    outputs = onnxruntime.InferenceSession(path).run(names, {"pixels": pixels})
    assert [output[0].tolist() for output in outputs] == [[1, 1], probability, True]


def test_a_precision_that_cannot_be_promised_is_refused(shop, tmp_path):
    for output, options, cause in [
        ("folder", {"precision": 0.9}, "when it predicts"),
        ("model.onnx", {"precision": 95}, "precision must be above 0 and below 1"),
        ("model.onnx", {"precision": 0.9, "candidates": [("red", "tall")]}, "cannot be promised"),
    ]:
        with pytest.raises(InputError, match=cause):
            export_model(SAMPLES / "model-4", tmp_path / output, weights=shop.weights, **options)
    assert not any(path for path in tmp_path.iterdir() if path.name != "cache")


@pytest.mark.parametrize("name", ["model-2", "model-2-columns"])
def test_a_reader_of_the_first_format_finds_all_it_knew(shop, random_weights, name, tmp_path):
    """The sample has what ONNX Runtime said of these models' exports at ef5cff8."""
    released = json.loads((SAMPLES / "export-1.json").read_text())[name]
    weights = random_weights if name == "model-2" else shop.weights
    options = {"weights": weights, "candidates": "listed", "bias": 0.5}
    (path,) = export_model(SAMPLES / name, tmp_path / "m.onnx", **options)
    session = onnxruntime.InferenceSession(path)
    for key, arrays in {"inputs": session.get_inputs(), "outputs": session.get_outputs()}.items():
        assert [[x.name, x.type, x.shape] for x in arrays[:3]] == released[key]
    about = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    assert {key: about[key] for key in released["metadata"]} == released["metadata"]
    assert ("columns" in about) != ("pairs" in about)
    outputs = session.run(None, {"pixels": np.full((1, 32, 32, 3), 128, np.uint8)})
    # A model of columns has since been calibrated in another way, so only pairs have these.
    for found, wanted in zip(outputs, released.get("for_grey", []), strict=False):
        np.testing.assert_allclose(found, wanted, atol=1e-4)


def test_a_zero_shot_model_has_seen_nothing_and_has_no_verdicts(shop, tmp_path):
    case = json.loads(RECORDED.read_text())["siglip"]
    weights = write_model(tmp_path / "siglip", one_block(case))
    words = {"colour": ["red", "blue"]}
    model = Model("zero_shot", {"data.weights": weights}, vocabulary=words)
    model.save(tmp_path / "saved")
    (path,) = export_model(tmp_path / "saved", tmp_path / "model.onnx")
    about, answers, _ = serve(path, shop.photos[:3])
    assert about["outputs"][-1] == "values_probability"
    assert_same(answers, model.predict(shop.photos[:3]))
