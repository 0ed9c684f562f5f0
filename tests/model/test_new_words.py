"""A trained model with words that had no photo, against the equations of docs/text.md."""

import json
import shutil

import jax.export
import numpy as np
import pytest
from PIL import Image
from scipy.special import softmax

from feature_extraction.common.folders import as_path
from hidc_tce_jax import InputError, Model, evaluate_run, export_model
from hidc_tce_jax.runs.saved_model import read_model, write_model
from hidc_tce_jax.scoring.text_calibrator import fit_text_mix
from hidc_tce_jax.scoring.text_mix import TextMix

from ..image_text import Made
from ..support import run

pytestmark = pytest.mark.slow  # These train whole models.

SMALL = {"model.hidden_size": 8, "train.epochs": 10, "train.batch_size": 8}
WORDS = {"attribute": ["blue"], "object": {"T1": "calf"}}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    made = Made(folder := tmp_path_factory.mktemp("words"))
    made.run, changes = folder / "run", {"data.features": made.store, "data.holdout_words": "BLUE"}
    made.trained = Model("recommended", SMALL | changes)
    made.trained.fit(made.shop / "labels.csv", workdir=made.run, refit=False)
    return made


def test_the_probabilities_follow_the_equations(made, tmp_path):
    mix = TextMix(text_temperature=0.2, text_share=0.4, temperature=1.5)
    made.trained.save(tmp_path)
    saved = read_model(as_path(tmp_path))
    assert saved.calibration.text_mix
    write_model(
        as_path(tmp_path), saved._replace(calibration=saved.calibration._replace(text_mix=mix))
    )
    model = Model.load(tmp_path).with_words(WORDS)
    pairs, known = model.classes_, made.trained.classes_
    assert set(pairs) - set(known) == {
        *(("blue", o) for o in ("bag", "cup", "hat", "T1")),
        *((a, "T1") for a in ("green", "red")),
    }
    prompts = made.encode([f"a photo of {a} {o.replace('T1', 'calf')}" for a, o in pairs])
    files, found = made.files[::9], model.predict_proba(made.files[::9])
    for x, head, own in zip(made.units[::9], made.trained.predict_proba(files), found, strict=True):
        by_pair = softmax(made.encode.scale * prompts @ x / mix.text_temperature)
        text = {w: sum(by_pair[[w in pair for pair in pairs]]) for pair in pairs for w in pair}
        mixed = np.array(
            [p**0.6 * (text[a] * text[o]) ** 0.4 for p, (a, o) in zip(head, known, strict=True)]
        ) ** (1 / mix.temperature)
        mixed /= mixed.sum()
        wanted = [
            (text[a] if a == "blue" else 1 - text["blue"])
            * (text[o] if o == "T1" else 1 - text["T1"])
            * sum(mixed[[a in ("blue", a2) and o in ("T1", o2) for a2, o2 in known]])
            for a, o in pairs
        ]
        assert own == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize(("noisy", "shares"), [("head", (1.5, 2.5)), ("text", (0, 0.05))])
def test_the_mix_leans_to_the_source_that_is_right(noisy, shares):
    random, pairs = np.random.RandomState(0), np.indices((3, 3)).reshape(2, -1).T
    truth = random.randint(9, size=600)
    logits = {
        n: random.randn(600, 9) + 2 * np.eye(9)[truth] * (n != noisy) for n in ("head", "text")
    }
    mix = fit_text_mix(pairs, *logits.values(), truth, np.ones(600) / 600)
    assert shares[0] <= mix.text_share / mix.text_temperature <= shares[1]


def test_held_out_words_are_in_no_split_and_are_reported_apart(made):
    assert made.trained.attributes == ("green", "red")
    splits = [np.load(made.run / f"data/{name}.npz")["files"] for name in ("train", "val", "test")]
    assert not [name for files in splits for name in files if "blue" in name]
    model, figures = made.trained.with_words({"attribute": "blue"}), evaluate_run(made.run)
    prompts = made.encode([f"a photo of {a} {o}" for a, o in model.classes_])
    for key, files in ("new", ["blue"]), ("known", splits[2]):
        rows = [n for n, file in enumerate(made.files) if any(f"/{x}" in file for x in files)]
        truth = [tuple(made.files[n].rpartition("/")[2].split("_")[:2]) for n in rows]
        for name, scores in {
            key: model.predict_proba([made.files[n] for n in rows]),
            f"{key}_zero_shot": made.units[rows] @ prompts.T,
        }.items():
            right = [model.classes_[n] == x for n, x in zip(scores.argmax(1), truth, strict=True)]
            assert figures["new_words"][name] == pytest.approx(100 * np.mean(right))
    assert (
        "With the held-out words added" in run("hidc_tce_jax.evaluate", f"--workdir={made.run}")[0]
    )


def test_the_report_has_them_and_onnx_answers_alike(made, tmp_path):
    run(
        "hidc_tce_jax.report",
        made.run,
        f"--table={tmp_path}/figures.csv",
        f"--output={tmp_path}/report.html",
    )
    assert "known_zero_shot" in (tmp_path / "figures.csv").read_text()
    import onnxruntime

    export_model(made.run, tmp_path / "model.onnx", words=WORDS)
    pixels = np.array(Image.open(made.files[0]).resize((32, 32), Image.Resampling.BICUBIC))[None]
    found = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"pixels": pixels})
    wanted = made.trained.with_words(WORDS).predict_proba(made.files[0])
    assert found[0] == pytest.approx(wanted, abs=1e-4)


def test_the_commands_take_words_and_the_model_travels(made, tmp_path):
    model, file = made.trained.with_words(WORDS), made.files[0]
    flags = f"--workdir={made.run}", "--attributes=blue", "--objects=T1", "--name=t1=calf"
    assert json.loads(run("hidc_tce_jax.predict", *flags, "--json", file)[0]) == model.predict(file)
    out, _ = run("hidc_tce_jax.retrieve", *flags, "--where=attribute=blue", "--json", made.shop)
    blue = model.predict_proba(made.files, column="attribute", candidates="all")[:, -1]
    assert [hit["score"] for hit in json.loads(out)] == pytest.approx(
        np.log(np.sort(blue)[:-11:-1]), abs=1e-4
    )
    for name in ("saved", "model.stablehlo"):
        run("hidc_tce_jax.export", *flags, f"--output={tmp_path / name}")
    wanted = model.predict_proba(file)
    # The logits are float32, whose rounding moves a probability by about a millionth.
    assert Model.load(tmp_path / "saved").predict_proba(file) == pytest.approx(wanted, rel=1e-5)
    pixels = np.array(Image.open(file).resize((32, 32), Image.Resampling.BICUBIC))[None]
    exported = jax.export.deserialize(bytearray((tmp_path / "model.stablehlo").read_bytes()))
    assert np.asarray(exported.call(pixels)[0]) == pytest.approx(wanted, abs=1e-4)


def test_mistakes_are_named(made, tmp_path, random_weights):
    def fit(**changes):
        Model("recommended", changes).fit(made.shop / "labels.csv", workdir=tmp_path)

    more = made.trained.with_words(WORDS)
    for call, message in [
        (lambda: made.trained.with_words({"attribute": "Red"}), "was trained on Red"),
        (lambda: made.trained.with_words({"size": "big"}), "There is no column 'size'"),
        (lambda: more.with_words({"object": "of"}), "only once"),
        (lambda: more.predict(made.files[0], precision=0.9), "the new words have none"),
        (lambda: fit(**{"data.features": made.store, "data.holdout_words": "bleu"}), "no label"),
        (
            lambda: fit(**{"data.weights": random_weights, "data.holdout_words": "blue"}),
            "trained on a frozen image-text backbone",
        ),
    ]:
        with pytest.raises(InputError, match=message):
            call()


def test_saving_without_a_usable_tokenizer_says_what_is_lost(made, tmp_path, caplog):
    weights = shutil.copytree(made.weights, tmp_path / "weights")
    (weights / "tokenizer.json").write_text("{")
    unfinished = shutil.copytree(made.run, tmp_path / "run", ignore=shutil.ignore_patterns("model"))
    Model.load(unfinished, weights=weights).save(tmp_path / "model")
    assert "without what new words need" in caplog.text
    assert "tokenizer cannot be read" in caplog.text
