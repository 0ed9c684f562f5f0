"""With default flags, a model names the combination that its table lacks, wherever it answers."""

import csv
import json
import pathlib
import shutil
import types

import jax
import numpy as np
import pandas
import pytest
from PIL import Image

from feature_extraction.common.folders import as_path
from feature_extraction.images import decode
from hidc_tce_jax import (
    InputError,
    Model,
    evaluate_run,
    export_model,
    load_config,
    train_and_evaluate,
)
from hidc_tce_jax.runs.folder import read_calibrations
from hidc_tce_jax.runs.run import Run
from hidc_tce_jax.training import workflow

from ..deployment.test_export import one_block
from ..feature_extraction.backbones.backbone_cases import RECORDED, write_model
from ..support import ATTRIBUTES, OBJECTS, contents, run

COLOURS = {"red": (220, 30, 30), "blue": (30, 30, 220), "green": (30, 200, 30), "grey": (90,) * 3}
SHAPES = {"disc": (230, 230, 40), "bar": (40, 220, 230), "ring": (230, 40, 230)}
TITLES = ["image", "colour", "shape", "size"]


def write(path, rows, titles=TITLES):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([titles, *rows])
    return path


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """A tiny random network sees little but shades, so each label shades a part of a picture."""
    folder, random, rows = tmp_path_factory.mktemp("new"), np.random.RandomState(0), []
    for number in range(360):
        colour, shape = list(COLOURS)[number % 4], list(SHAPES)[number // 4 % 3]
        size, pixels = ("small", "large")[number // 12 % 2], np.full((32, 32, 3), 128.0)
        pixels[:, :16], pixels[:16, 16:] = COLOURS[colour], SHAPES[shape]
        pixels[16:, 16:] = 255 * (size == "large")
        pixels += 10 * random.randn(4, 4, 3).repeat(8, axis=0).repeat(8, axis=1)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{number}.png")
        rows.append([f"{number}.png", colour, shape, size])
    red_discs = [row for row in rows if row[1:3] == ["red", "disc"]]
    others = [row for row in rows if row not in red_discs]
    weights = write_model(folder / "vit", one_block(json.loads(RECORDED.read_text())["vit"]))
    run(
        "feature_extraction",
        f"--images={folder}",
        f"--output={folder}/store",
        f"--weights={weights}",
    )
    write(folder / "train.csv", others[:-66])
    return types.SimpleNamespace(folder=folder, red_discs=red_discs, others=others[-66:])


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(("recommended", 2), id="pairs"),
        pytest.param(("recommended", 3), id="columns", marks=pytest.mark.slow),
        pytest.param(("linear", 2), id="linear pairs", marks=pytest.mark.slow),
        pytest.param(("linear", 3), id="linear columns", marks=pytest.mark.slow),
    ],
)
def made(request, shop, tmp_path_factory):
    (config, count), workdir = request.param, tmp_path_factory.mktemp("made") / "run"
    flags = [f"--columns={','.join(TITLES[1 : 1 + count])}", f"--features={shop.folder}/store"]
    flags += ["--config.model.hidden_size=64"] * (config == "recommended")
    # The other tests do without the default's five folds, for speed.
    flags += [f"--config={config}", "--config.train.calibration_folds=3", f"--workdir={workdir}"]
    train = ["hidc_tce_jax.main", shop.folder / "train.csv", *flags]
    run(*train)
    images = [shop.folder / row[0] for row in shop.red_discs]
    return types.SimpleNamespace(
        run=workdir, model=Model.load(workdir), count=count, images=images, train=train
    )


def is_red_disc(answer):
    return list(answer["combination"]["values"].values())[:2] == ["red", "disc"]


def test_predict_and_search_find_the_red_discs(made, shop):
    answers = made.model.predict(made.images)
    assert np.mean(list(map(is_red_disc, answers))) > 0.8
    assert not any(answer["combination"]["seen"] for answer in filter(is_red_disc, answers))
    for column, value in (("colour", "red"), ("shape", "disc")):
        table = made.model.predict_proba(made.images, column=column)
        assert table[:, made.model.columns[column].index(value)].mean() > 0.7
    hits = made.model.search(shop.folder, "colour=red,shape=disc", top_k=30)
    if made.count == 2:
        column = made.model.classes_.index(("red", "disc"))
        expected = made.model.predict_proba([hit["image"] for hit in hits])[:, column]
        assert [hit["score"] for hit in hits] == pytest.approx(np.log(expected), abs=1e-3)
    assert len({hit["image"] for hit in hits} & set(map(str, made.images))) > 24
    earlier = made.model.predict(made.images, candidates="listed")
    assert sum(map(is_red_disc, earlier)) <= (
        0 if made.count == 2 else sum(map(is_red_disc, answers))
    )


def test_a_disc_is_filled_in_as_red(made, shop, tmp_path):
    table = write(tmp_path / "t.csv", [[row[0], "", *row[2:]] for row in shop.red_discs])
    run("hidc_tce_jax.predict", f"--workdir={made.run}", f"--images={shop.folder}", "--fill", table)
    assert (pandas.read_csv(tmp_path / "t.filled.csv")["colour"] == "red").mean() > 0.8


@pytest.mark.slow
def test_an_export_gives_the_default_probabilities(made, tmp_path):
    path, beside = export_model(made.run, tmp_path / "model.stablehlo")
    steps = made.model._loaded.backbones[0].encoder.preprocessing
    pixels = np.stack([decode(image.read_bytes(), steps, "") for image in made.images])
    outputs = jax.export.deserialize(bytearray(pathlib.Path(path).read_bytes())).call(pixels)
    end = json.loads(pathlib.Path(beside).read_text())["outputs"].index("combination")
    for name, table in zip(made.model.columns, outputs[end - made.count : end], strict=True):
        np.testing.assert_allclose(
            table, made.model.predict_proba(made.images, column=name), atol=1e-3
        )


def test_evaluate_scores_what_predict_answers_on_a_new_table(made, shop, tmp_path):
    rows = [list(row) for row in shop.others + shop.red_discs]
    for row in rows[::9]:
        row[2] = "bar"  # Some wrong labels, so that not every figure is 100.
    rows[1][1], rows[2][1], rows[3][1], rows[4][1:] = "mauve", "", rows[3][1].upper(), [""] * 3
    table = write(tmp_path / "new.csv", rows)
    made.model.save(tmp_path / "saved")
    flags = f"--workdir={tmp_path}/saved", f"--images={shop.folder}", "--precision=0.3", table
    out, log = run("hidc_tce_jax.evaluate", *flags, "--json")
    results, labels = (
        json.loads(out),
        [[x.lower() for x in row[1 : 1 + made.count]] for row in rows],
    )
    assert "1 rows have no label" in log
    assert results["unknown_values"] == {"colour": {"mauve": 1}}

    answers = made.model.predict([shop.folder / row[0] for row in rows], precision=0.3)
    right, is_accepted = {"seen": [], "unseen": [], "partial": [], "unknown": []}, []
    for answer, label in zip(answers, labels, strict=True):
        said = answer["combination"]["values"].values()
        is_right = all(truth in ("", value) for value, truth in zip(said, label, strict=True))
        kind = "unseen" if label[:2] == ["red", "disc"] else "seen"
        if any(label):
            right["unknown" if "mauve" in label else kind if all(label) else "partial"].append(
                is_right
            )
        is_accepted += [is_right] * (all(label) and answer["accepted"])
    for kind, hits in right.items():
        assert results["images"][kind] == len(hits)
        assert results["deployed"][kind] == pytest.approx(100 * np.mean(hits))
    assert 50 < results["deployed"]["seen"] < 100
    assert results["accepted"]["precision"] == pytest.approx(100 * np.mean(is_accepted))
    assert results["accepted"]["coverage"] == pytest.approx(
        100 * len(is_accepted) / (len(rows) - 2)
    )

    frame = pandas.read_csv(table).assign(image=lambda f: f"{shop.folder}/" + f["image"])
    in_python = made.model.evaluate(frame, precision=0.3)
    assert in_python["deployed"] == pytest.approx(results["deployed"], abs=1e-3)
    printed, _ = run("hidc_tce_jax.evaluate", *flags)
    assert f"{results['deployed']['unseen']:.2f}" in printed.partition("all together")[2]
    assert "The model knows no colour mauve (1)." in printed


def test_a_table_that_cannot_be_scored_is_explained(made, shop, tmp_path, caplog):
    for data, options, message in [
        (write(tmp_path / "a.csv", [["0.png", "red"]], TITLES[:2]), {}, "no column 'shape'"),
        (write(tmp_path / "b.csv", [["0.png", "", "", ""]]), {}, "nothing to score"),
        (write(tmp_path / "c.csv", shop.others), {}, "66 images"),
        (tmp_path / "c.csv", {"image": "x"}, "Did you mean images"),
        (["0.png"], {}, "must be a table's path"),
    ]:
        with pytest.raises(InputError, match=message):
            made.model.evaluate(data, **options)
    _, log = run("hidc_tce_jax.evaluate", f"--workdir={made.run}", "--top_k=2", "t.csv", status=1)
    assert "A table does not take --top_k" in log
    with pytest.raises(InputError, match="score it on a table"):
        evaluate_run(made.run / "model")
    made.model.evaluate(shop.folder / "train.csv")
    assert "these figures flatter it" in caplog.text


def test_a_finished_run_holds_its_model_and_can_do_without_it(made, tmp_path):
    before = contents(made.run)
    assert not (made.run / "folds").exists()
    run(*made.train)
    assert contents(made.run) == before
    expected = made.model.predict(made.images, precision=0.3)
    assert Model.load(made.run / "model").predict(made.images, precision=0.3) == expected
    copy = shutil.copytree(made.run, tmp_path / "run")
    (copy / "model/weights.safetensors").write_bytes(b"cut")
    assert Model.load(copy).predict(made.images, precision=0.3) == expected


def table_of_features(folder, change_test_labels=False):
    """Made-up features of 30 pairs, with a split and with two photos of each product."""
    random, rows, features = np.random.RandomState(0), [], []
    looks = {word: random.randn(16) for word in ATTRIBUTES + OBJECTS}
    for number in range(600):
        a, o = ATTRIBUTES[number // 2 % 5], OBJECTS[number // 10 % 6]
        features.append(looks[a] + looks[o] + random.randn(16))
        split = "train" if number < 480 else "test"
        a = ATTRIBUTES[(number // 2 + 1) % 5] if split == "test" and change_test_labels else a
        rows.append([f"{number}.png", a, o, split, number // 2])
    folder.mkdir()
    np.savez(folder / "features.npz", features=np.float32(features), files=[r[0] for r in rows])
    write(folder / "t.csv", rows, ["image", "attribute", "object", "split", "group"])
    return {"data.root": folder / "t.csv", "data.features": folder / "features.npz"}


@pytest.mark.slow
def test_by_default_every_pair_is_held_out_once_and_no_test_label_is_read(
    tmp_path, monkeypatch, usual_folds
):
    monkeypatch.setattr(workflow, "_USUAL_FOLDS", usual_folds)
    for name in ("first", "second"):
        data = table_of_features(tmp_path / name, change_test_labels=name == "second")
        train_and_evaluate(load_config("linear", data), tmp_path / name / "run")
    first, second = (
        tmp_path / name / "run/calibration.safetensors" for name in ("first", "second")
    )
    assert first.read_bytes() == second.read_bytes()
    held = read_calibrations(as_path(first.parent))[0].worlds["all"].held_out
    is_new = held.new_combinations >= 0
    assert len(set(held.new_combinations[is_new])) == 30
    assert len(set(held.groups[is_new])) == len(set(held.groups)) == 240
    assert is_new.sum() == 480 < 1.5 * (~is_new).sum()
    assert evaluate_run(first.parent, precision=0.7)["accepted"]["precision"] > 70


@pytest.mark.slow
def test_training_on_calibrates_again_and_a_stopped_calibration_resumes(tmp_path, monkeypatch):
    changes = {"train.calibration_folds": 2, "model.hidden_size": 8, "num_seeds": 2}
    changes |= table_of_features(tmp_path / "data")

    def train(name, epochs):
        train_and_evaluate(
            load_config("recommended", changes | {"train.epochs": epochs}), tmp_path / name
        )
        return [
            (tmp_path / name / f).read_bytes()
            for f in ("calibration.safetensors", "model/weights.safetensors")
        ]

    short = train("run", 1)
    with monkeypatch.context() as patch:
        patch.setattr(workflow, "calibrate", None)
        with pytest.raises(TypeError):
            train("run", 2)
    assert not (tmp_path / "run/model").exists()
    assert [Run.open(fold).epochs for fold in tmp_path.glob("run/folds/*")] == [2, 2]
    assert short != train("run", 2) == train("in one go", 2)


def test_a_tables_own_photos_come_before_the_training_folders(shop, tmp_path):
    changes = {"data.images": shop.folder, "data.features": shop.folder / "store"}
    model = Model("linear", changes).fit(shop.folder / "train.csv", columns="colour", refit=False)
    table = write(tmp_path / "t.csv", [["1.png", "blue"], ["new.png", "green"]], TITLES[:2])
    shutil.copy(shop.folder / "2.png", tmp_path / "new.png")
    assert model.evaluate(table)["deployed"]["accuracy"] == 100
    shutil.copy(shop.folder / "0.png", tmp_path / "1.png")
    with pytest.raises(InputError, match=r"which differ\. Name the folder of its images"):
        model.evaluate(table)
    assert model.evaluate(table, images=tmp_path)["deployed"]["accuracy"] == 50
