"""Probabilities, the bias, accepting, adapting and refitting, from a table to its answers."""

import csv
import json
import shutil
import types

import numpy as np
import pytest
from PIL import Image
from scipy.special import logit, softmax

from hidc_tce_jax import InputError, Model, evaluate_run
from hidc_tce_jax.runs.run import Run

from ..feature_extraction.backbones.backbone_cases import RECORDED, write_model
from ..released import PAIRS, draw_shop
from ..support import SAMPLES, contents, run
from .test_fit import QUICK

pytestmark = pytest.mark.slow  # These train whole models.


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deploying")
    shop, workdir = draw_shop(folder / "shop"), folder / "run"
    weights = write_model(folder / "vit", json.loads(RECORDED.read_text())["vit"])
    changes = {"data.weights": weights, "train.calibration_folds": 2}
    flags = [f"--config.{k}={v}" for k, v in (QUICK | changes).items()]
    train = ["hidc_tce_jax.main", shop / "labels.csv", *flags]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        printed, _ = run(*train, f"--workdir={workdir}")
    test = Run.open(workdir).held_out("test")
    return types.SimpleNamespace(
        **{"shop": shop, "run": workdir, "train": train, "printed": printed},
        measured=Model.load(workdir, refit=False),
        refit=Model.load(workdir),
        images=[shop / name for name in test.files],
        labels=[tuple(name.split("_")[:2]) for name in test.files],
    )


def pair_of(prediction):
    return prediction["attribute"], prediction["object"]


@pytest.mark.parametrize("options", [{}, {"bias": -2}, {"unseen_share": 0.9}, {"adapt": True}])
def test_probabilities_are_a_softmax_of_the_scores_and_columns_their_sums(made, options):
    model, temperature = made.measured, evaluate_run(made.run)["seeds"][0]["temperature"]
    matrix = model.predict_proba(made.images, **options)
    for answer, row in zip(model.predict(made.images, top_k=9, **options), matrix, strict=True):
        ranked = answer["predictions"]
        found = [prediction["probability"] for prediction in ranked]
        assert found == sorted(found, reverse=True)
        assert found == pytest.approx(softmax([p["score"] / temperature for p in ranked]))
        assert found == [row[model.classes_.index(pair_of(p))] for p in ranked]
    for side, column in enumerate(["attribute", "Object"]):
        values = model.classes(column=column)
        sums = matrix @ [[pair[side] == value for value in values] for pair in model.classes_]
        assert model.predict_proba(made.images, column=column, **options) == pytest.approx(sums)


def test_a_stated_share_moves_the_odds_of_unseen_pairs_as_bayes_rule_does(made):
    def log_odds(share):
        (answer,) = made.measured.predict(made.images[0], top_k=9, unseen_share=share)
        masses = [
            [p["probability"] * (p["seen"] == s) for p in answer["predictions"]] for s in (0, 1)
        ]
        return np.log(sum(masses[0]) / sum(masses[1]))

    assert log_odds(0.2) - log_odds(0.5) == pytest.approx(logit(0.2))


@pytest.mark.parametrize(("section", "adapt"), [("deployed", False), ("transductive", True)])
def test_evaluate_gives_what_predict_answers(made, section, adapt):
    best = [a["predictions"][0] for a in made.measured.predict(made.images, adapt=adapt)]
    parts = np.array(list(map(pair_of, best))) == np.array(made.labels)
    everything = made.measured.predict(made.images[0], top_k=9)[0]["predictions"]
    is_seen = np.array(
        [label in [pair_of(p) for p in everything if p["seen"]] for label in made.labels]
    )
    right = parts.all(axis=1)
    hits = {"accuracy": right, "seen": right[is_seen], "unseen": right[~is_seen]}
    hits |= {"attr_acc": parts[:, 0], "obj_acc": parts[:, 1]}
    results = evaluate_run(made.run, adapt=adapt)
    assert ("transductive" in results) == adapt
    for name, own in hits.items():
        assert results[section][name] == pytest.approx(100 * own.mean())
    assert results["best_bias"]["hm"] >= results["deployed"]["hm"]


def test_accepted_answers_in_json_and_in_a_table(made, tmp_path):
    noise = np.random.RandomState(0).randint(0, 2, (32, 32, 3), np.uint8) * 255
    Image.fromarray(noise).save(tmp_path / "noise.png")
    flags = f"--workdir={made.run}", "--norefit", "--precision=0.15", "--top_k=2", "--json"
    images = *made.images, tmp_path / "noise.png"
    out, log = run("hidc_tce_jax.predict", *flags, f"--output={tmp_path}/tags.csv", *images)
    *answers, stranger = json.loads(out)
    assert "The pair is accepted from a probability of" in log
    assert (stranger["accepted"], stranger["familiar"]) == (False, False)
    marks = [answer["accepted"] for answer in answers]
    measured = evaluate_run(made.run, precision=0.15)["accepted"]
    assert 0 < measured["coverage"] == pytest.approx(100 * np.mean(marks))
    objects = made.measured.predict_proba(made.images, column="object")
    for answer, row in zip(answers, objects, strict=True):
        (best,) = (one for one in answer["columns"]["object"] if "accepted" in one)
        assert best["value"] == answer["predictions"][0]["object"]
        expected = row[made.measured.objects.index(best["value"])]
        assert best["probability"] == pytest.approx(expected, abs=1e-6)
    with open(tmp_path / "tags.csv", encoding="utf-8-sig") as file:
        cells = [row["accepted"] for row in csv.DictReader(file)]
    assert cells == [cell for mark in [*marks, False] for cell in ("yes" if mark else "no", "")]


def test_a_precision_that_the_data_cannot_support_accepts_nothing_and_says_so(made, caplog):
    assert not any(
        answer["accepted"] for answer in made.measured.predict(made.images, precision=0.99)
    )
    assert "No pair is accepted: the held-out images support a precision of 0." in caplog.text
    assert "Train again with photos of more combinations" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": 95}, "precision must be above 0 and below 1"),
        ({"unseen_share": float("nan")}, "unseen_share must be above 0"),
        ({"unseen_share": 0.5, "bias": 1}, "only one of the two"),
        ({"precision": 0.9, "adapt": True}, "cannot be promised"),
        ({"precision": 0.9, "candidates": PAIRS[:2]}, "cannot be promised"),
    ],
)
def test_a_wrong_option_is_refused_before_any_image_is_read(made, options, message):
    with pytest.raises(InputError, match=message):
        made.measured.predict("missing.png", **options)


def test_a_saved_model_answers_as_its_run_with_every_option(made, tmp_path):
    for model in (made.refit, made.measured):
        model.save(tmp_path / "model")
        saved = Model.load(tmp_path / "model")
        for options in ({"precision": 0.5}, {"adapt": True, "unseen_share": 0.3}):
            assert saved.predict(made.images, **options) == model.predict(made.images, **options)


def test_earlier_models_answer_among_all_pairs_and_say_what_they_lack(made, random_weights, caplog):
    old = Model.load(SAMPLES / "run-3-images", weights=random_weights)
    results = evaluate_run(SAMPLES / "run-3-images")
    assert (results["unseen_share"], results["candidates"]["deployed"]["hm"]) == (0.2, "open_world")
    assert "accepted" in old.predict(made.images[0], precision=0.5)[0]
    with pytest.raises(InputError, match="sample of the training images"):
        old.predict(made.images[0], adapt=True)
    saved = Model.load(SAMPLES / "model-1", weights=random_weights)
    assert saved.predict_proba(made.images[0]).sum() == pytest.approx(1)
    assert "not calibrated" in caplog.text
    with pytest.raises(InputError, match="precision needs held-out images"):
        saved.predict(made.images[0], precision=0.9)


def test_the_refit_knows_every_pair_and_the_figures_are_the_other_models(made):
    def seen(model):
        return [p["seen"] for p in model.predict(made.images[0], top_k=9)[0]["predictions"]]

    assert all(seen(made.refit))
    assert not all(seen(made.measured))
    assert "All figures are those of the model that was trained on the split" in made.printed
    trained = Run.open(made.run)
    assert trained.refit.epochs == trained.best_epochs[0]
    np.testing.assert_array_equal(trained.refit.spec.pairs["train"], trained.spec.task.listed_pairs)


def test_a_refit_follows_its_run_and_a_split_of_ones_own_gets_none(made, tmp_path, caplog):
    workdir = tmp_path / "run"
    train = *made.train, f"--workdir={workdir}", "--config.num_seeds=2"
    train += ("--config.train.calibration_folds=0",)
    run(*train, "--config.train.epochs=1")
    run(*train, "--norefit")
    trained = Run.open(workdir)
    assert trained.refit is None
    assert max(trained.best_epochs) > 1
    Model.load(workdir)
    assert "refit is unfinished or out of date" in caplog.text
    run(*train)
    before = contents(workdir)
    run(*train)
    assert contents(workdir) == before
    assert Run.open(workdir).refit.best_epochs == trained.best_epochs

    # In one go, it is the same model.
    resumed = Model.load(workdir).predict(made.images)
    shutil.rmtree(workdir / "refit")
    run(*train)
    assert Model.load(workdir).predict(made.images) == resumed

    run("hidc_tce_jax.dataset", made.train[1], f"--output={tmp_path}/split.csv")
    own = (
        made.train[0],
        tmp_path / "split.csv",
        *made.train[2:],
        f"--workdir={tmp_path}/own",
        train[-1],
    )
    run(*own)
    assert not (tmp_path / "own/refit").exists()
    run(*own, "--refit")
    assert Run.open(tmp_path / "own").refit
