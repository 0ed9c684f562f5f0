"""`Model` as a script uses it: fitted on data in any form, saved, loaded and asked."""

import contextlib
import io
import json
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pandas
import polars
import pytest
from PIL import Image
from safetensors.numpy import load_file
from sklearn.base import clone
from sklearn.metrics import accuracy_score
from sklearn.model_selection import GridSearchCV, cross_validate

from hidc_tce_jax import InputError, Model, evaluate_run, load_config

from ..released import PAIRS, draw_shop, earlier_flags, without_verdicts
from ..support import SAMPLES, contents
from ..test_release import assert_near

QUICK = {"data.resolution": 32, "model.hidden_size": 16, "train.epochs": 10, "train.batch_size": 8}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    return draw_shop(tmp_path_factory.mktemp("fit") / "shop")


@pytest.fixture(scope="module")
def new(random_weights):
    return lambda **changes: Model(
        "recommended", QUICK | {"data.weights": random_weights} | changes
    )


@pytest.fixture(scope="module")
def model(shop, new):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(shop.parent / "cache"))
        return new().fit(shop / "labels.csv")


def ranked(answers):
    return [answer["predictions"] for answer in answers]


def test_it_learns_and_leaves_no_run_folder(model, shop):
    assert (model.attributes, model.objects) == (("blue", "green", "red"), ("bag", "cup", "hat"))
    best = {a["image"]: a["predictions"][0] for a in model.predict(shop, top_k=1)}
    right = [f"{p['attribute']}_{p['object']}_" in name for name, p in best.items()]
    assert np.mean(right) > 0.7
    assert model.validation["split"] == "val"
    assert not list(shop.parent.rglob("run.json"))


@pytest.mark.slow
@pytest.mark.parametrize("library", [pandas, polars])
def test_a_dataframe_gives_the_model_that_its_table_gives(model, shop, new, library, monkeypatch):
    monkeypatch.chdir(shop)
    frame = library.read_csv("labels.csv")
    frame.columns = ["Photo", "Colour", "object"]
    if library is pandas:
        again = new().fit(frame["Photo"], frame[["Colour", "object"]])
    else:
        again = new(**{"data.attribute_column": "colour"}).fit(frame)
    assert again.validation == model.validation
    (found,), (expected,) = (one.predict("red_hat_0.png") for one in (again, model))
    assert_near(found["predictions"], expected["predictions"])
    assert_near(found["columns"]["Colour"], expected["columns"]["attribute"])


@pytest.mark.slow
def test_images_of_every_kind_with_labels_and_a_workdir(shop, new, tmp_path):
    paths = sorted(shop.glob("*.png"))
    forms = [str, lambda p: p.read_bytes(), lambda p: io.BytesIO(p.read_bytes()), loaded]
    forms.append(lambda path: np.asarray(loaded(path)))
    images = [forms[n % len(forms)](path) for n, path in enumerate(paths)]
    labels = [tuple(path.name.split("_")[:2]) for path in paths]
    fitted = new().fit(images, labels, workdir=tmp_path / "run")
    assert evaluate_run(tmp_path / "run", split="val") == fitted.validation
    best = [(p["attribute"], p["object"]) for (p,) in ranked(fitted.predict(images, top_k=1))]
    assert np.mean([own == label for own, label in zip(best, labels, strict=True)]) > 0.7
    assert Model.load(tmp_path / "run").predict(paths[0]) == fitted.predict(paths[0])


def loaded(path):
    with Image.open(path) as image:
        return image.copy()


@pytest.mark.slow
def test_a_dataframes_gaps_lists_and_numbers_go_through_the_audit(shop, new):
    frame = pandas.read_csv(shop / "labels.csv")
    frame["image"] = [str(shop / name) for name in frame["image"]]
    frame["object"] = frame["object"].map({"hat": 1, "bag": 2, "cup": 3}).astype(float)
    frame["attribute"] = frame["attribute"].astype(object)
    frame.loc[0, "object"], frame.at[1, "attribute"] = np.nan, ["red", "blue"]
    frame.loc[2, "attribute"] = pandas.NA
    message = r"(?s)3 faults.*row 1: .* no object.*row 2: .* several values.*row 3: .* no attribute"
    with pytest.raises(InputError, match=message):
        new().fit(frame)
    assert new(**{"data.skip_bad_rows": True}).fit(frame).objects == ("1", "2", "3")


@pytest.mark.parametrize(
    ("data", "labels", "message"),
    [
        (["a.png"], None, "this is a list, and there are no labels"),
        ("photos", [("a", "b")], "must be a list of images"),
        (["a.png"], [("a", "b")] * 2, "1 images and 2 labels"),
        (["a.png"] * 2, [("a", "b"), "c d"], r"must be \(attribute, object\), not 'c d'"),
        ([b"text"] * 2 + [b"more"], PAIRS[:3], "row 3: .* is not an image"),
        (pandas.DataFrame({"image": ["a"]}), None, "no column attribute or object; it has: image"),
    ],
)
def test_a_mistake_in_the_data_is_named_and_the_model_stays_unfitted(new, data, labels, message):
    model = new()
    with pytest.raises(InputError, match=message):
        model.fit(data, labels)
    with pytest.raises(InputError, match="not fitted"):
        model.predict("a.png")


def test_a_config_is_a_name_a_file_or_an_object_and_is_not_changed(shop, model, random_weights):
    assert load_config("tce:ut_zappos,paper") == load_config("configs/tce.py:ut_zappos,paper")
    with pytest.raises(InputError, match=r"Did you mean recommended\?"):
        Model("recomended").fit(shop)
    config = load_config("recommended:custom", QUICK | {"data.weights": random_weights})
    before = config.to_dict()
    assert Model(config).fit(shop / "labels.csv").validation == model.validation
    assert config.to_dict() == before


def test_a_pickle_is_the_whole_model_and_a_clone_has_only_its_parameters(model, shop):
    photo, copy = shop / "red_hat_0.png", pickle.loads(pickle.dumps(model))
    assert (copy.predict(photo), copy.validation) == (model.predict(photo), model.validation)
    assert copy._loaded.backbones[0].name != model._loaded.backbones[0].name
    fresh = pickle.loads(pickle.dumps(clone(model))).set_params(train__epochs=1, seed=3)
    assert fresh.overrides == model.overrides | {"train.epochs": 1, "seed": 3} != model.overrides
    assert not hasattr(fresh, "classes_")
    with pytest.raises(InputError, match="Did you mean output"):
        fresh.set_params(outputs="labels")


def test_answers_as_a_dataframe_or_labels_are_the_best_pairs_and_give_the_score(model, shop):
    frame = pandas.read_csv(shop / "labels.csv")[::-12]
    photos, truth = frame["image"].map(shop.joinpath), frame[["object", "attribute"]]
    best = [pairs[0] for pairs in ranked(model.predict(photos))]
    answers = model.predict(photos, output="pandas")
    for key in ("attribute", "object", "probability", "seen"):
        assert list(answers[key]) == [pair[key] for pair in best]
    assert (answers["object_probability"] >= answers["probability"] - 1e-6).all()
    assert model.predict(photos, output="polars")["object"].to_list() == list(answers["object"])
    labels = model.predict(frame, image_folder=shop, output="labels")
    assert labels.tolist() == answers[["attribute", "object"]].values.tolist()
    right = (answers[truth.columns] == truth).all(axis=1)  # Their indexes must be equal for this.
    assert model.score(photos, truth) == pytest.approx(right.mean())


def test_a_products_probabilities_are_the_mean_of_its_photos(model, shop):
    photos = sorted(shop.glob("*.png"))[::12]
    alone, pooled = model.predict_proba(photos), model.predict_proba([photos[:1], photos[1:]])
    assert pooled == pytest.approx(np.array([alone[0], alone[1:].mean(axis=0)]), abs=1e-5)


@pytest.mark.slow
def test_a_model_remembers_that_its_groups_were_products(shop, new, tmp_path):
    frame = pandas.read_csv(shop / "labels.csv")
    frame["sku"] = frame["attribute"] + frame["object"] + (frame.index // 2).astype(str)
    frame.loc[frame["sku"].duplicated(), ["attribute", "object"]] = None
    changes = {"data.group_column": "sku", "data.images": shop, "train.epochs": 1}
    new(**changes).fit(frame, refit=False).save(tmp_path / "model")
    model, photos = Model.load(tmp_path / "model"), frame[["image", "sku"]][:4]
    answers = model.predict(photos, image_folder=shop)
    assert [answer["images"] for answer in answers] == np.reshape(
        list(photos["image"]), (2, 2)
    ).tolist()
    assert len(model.predict(photos[["image"]], image_folder=shop)) == 4


@pytest.mark.slow
def test_scikit_learn_searches_and_scores_it_with_one_label_for_each_image(shop, new):
    frame = pandas.read_csv(shop / "labels.csv")
    photos = [str(shop / name) for name in frame["image"]]
    y = frame["attribute"].map({"red": 10, "green": 2, "blue": 1}).to_numpy()
    halves = [(np.arange(0, len(y), 2), np.arange(1, len(y), 2))]
    search = GridSearchCV(new(), {"optimizer__learning_rate": [0.0, 0.01]}, cv=halves, refit=False)
    assert search.fit(photos, y).best_params_ == {"optimizer__learning_rate": 0.01}
    options = {"scoring": ["accuracy", "roc_auc_ovr"], "cv": halves, "return_estimator": True}
    scores = cross_validate(new().set_params(output="labels"), photos, y, **options)
    assert min(scores["test_accuracy"][0], scores["test_roc_auc_ovr"][0]) > 0.9
    (fitted,) = scores["estimator"]
    likeliest = fitted.classes_[fitted.predict_proba(photos).argmax(axis=1)]
    assert list(fitted.classes_) == [1, 2, 10]
    assert fitted.score(photos, y) == pytest.approx(accuracy_score(y, likeliest))


def test_an_image_in_any_form_gives_the_same_answer(model, shop):
    path = shop / "red_hat_0.png"
    pixels = np.asarray(loaded(path))
    opaque = np.dstack([pixels, np.full((8, 8), 255, np.uint8)])
    with open(path, "rb") as file:
        forms = [path.read_bytes(), file, pixels, pixels / 255, pixels.astype(np.float32), opaque]
        expected = ranked(model.predict(path))
        for form in forms:
            assert ranked(model.predict(form)) == expected
        assert model.predict(file)[0]["image"] == str(path)
    assert ranked(model.predict(np.stack([pixels] * 2))) == expected * 2
    assert ranked(model.predict(pandas.Series([path]))) == expected
    for wrong, message in [
        (pixels.transpose(2, 0, 1), "channels last"),
        (pixels / 128 - 1, "before any normalisation"),
        (file, "must be open"),
        (7, "not int"),
    ]:
        with pytest.raises(InputError, match=message):
            model.predict(wrong)


def test_a_query_in_any_form(model, shop):
    hits = model.search(shop, "Red  hat", top_k=6)
    assert all("red_hat" in hit["image"] for hit in hits[:4])
    for query in [("red", "hat"), {"object": "hat", "attribute": "red"}]:
        assert model.search(shop, query, top_k=6) == hits
    for query, message in [("red hats", "Nearest: hat"), ("hat", "not one attribute and then")]:
        with pytest.raises(InputError, match=message):
            model.search(shop, query)


def test_a_saved_model_travels_without_its_data_or_training(model, shop, random_weights, tmp_path):
    for _ in range(2):
        model.save(tmp_path / "first")
    folder = (tmp_path / "first").rename(tmp_path / "moved")
    assert sorted(path.suffix for path in folder.iterdir()) == [".json", *[".safetensors"] * 2]
    text = (folder / "model.json").read_text()
    assert str(shop.parent) not in text
    assert str(random_weights.parent) not in text
    kinds = {name.partition(".")[0] for name in load_file(folder / "weights.safetensors")}
    assert kinds == {"params", "buffers", "inputs", "calibration"}
    script = """if True:
        import json, sys
        import hidc_tce_jax
        assert "jax" not in sys.modules
        model = hidc_tce_jax.Model.load(sys.argv[1])
        print(json.dumps([model.predict(sys.argv[2], candidates=c) for c in ("listed", "all")]))
        assert not any(name.startswith(("orbax", "hidc_tce_jax.training")) for name in sys.modules)
    """
    image = str(shop / "blue_cup_1.png")
    printed = subprocess.check_output([sys.executable, "-c", script, folder, image])
    assert json.loads(printed) == [
        model.predict(image, candidates=own) for own in ("listed", "all")
    ]


def test_saving_spares_other_files_and_loading_names_damage(model, shop, tmp_path):
    before = contents(shop)
    with pytest.raises(InputError, match="holds other files and is not a saved model"):
        model.save(shop)
    assert contents(shop) == before
    model.save(tmp_path / "model")
    with pytest.raises(InputError, match="has no seed 3"):
        Model.load(tmp_path / "model", seed=3)
    (tmp_path / "model/weights.safetensors").write_bytes(b"cut")
    with pytest.raises(InputError, match="missing, damaged or another model's"):
        Model.load(tmp_path / "model")
    with pytest.raises(InputError, match="neither a saved model nor a run folder"):
        Model.load(shop)


def test_the_first_format_of_a_saved_model_opens(shop, random_weights, monkeypatch):
    monkeypatch.chdir(shop.parent)
    released = json.loads((SAMPLES / "release-1.json").read_text())["program"]["predict"]
    model = Model.load(SAMPLES / "model-1", weights=random_weights)
    found = model.predict([answer["image"] for answer in released], top_k=3, candidates="listed")
    assert_near(found, released)


def test_the_second_format_opens_with_its_calibration(shop, random_weights, monkeypatch):
    monkeypatch.chdir(shop.parent)
    model = Model.load(SAMPLES / "model-2", weights=random_weights)
    earlier = earlier_flags(SAMPLES / "model-2")
    for options, released in json.loads((SAMPLES / "model-2.json").read_text()):
        found = model.predict([answer["image"] for answer in released], **earlier | options)
        for ranked in (ranked for answer in found for ranked in answer["columns"].values()):
            ranked[:] = [one for one in ranked if "accepted" in one]
        assert_near(found, without_verdicts(released))


@contextlib.contextmanager
def compilations():
    seen = []

    def listen(event, *_, **__):
        seen.extend([event] * event.endswith("jaxpr_to_mlir_module_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.slow
def test_threads_and_other_numbers_of_images_get_the_same_answers_without_compiling(
    model, shop, tmp_path
):
    paths = sorted(shop.glob("*.png"))
    model.save(tmp_path / "model")
    fresh, counts = Model.load(tmp_path / "model"), [2, 54, 3, 33, 1, 7]
    with compilations() as seen:
        fresh.predict(paths[0], top_k=7)
        fresh.search(paths[:1], "red hat")
        jax.jit(lambda x: x + 1)(0)  # Earlier tests may have compiled all the rest.
        assert seen
        seen.clear()
        with ThreadPoolExecutor(4) as pool:
            answers = list(pool.map(lambda count: fresh.predict(paths[:count], top_k=7), counts))
            copy = shutil.copytree(shop, tmp_path / "copy")
            hits = list(pool.map(lambda _: fresh.search(copy, "red hat"), range(3)))
        assert not seen
    for count, answer in zip(counts, answers, strict=True):
        assert answer == answers[1][:count]
    assert hits == [hits[0]] * 3
