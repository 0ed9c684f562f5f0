"""Text towers, against Transformers' recorded answers; and what they give without training."""

import json
import os
import pickle

import numpy as np
import pytest

from feature_extraction.texts import TextEncoder
from feature_extraction.weights import find_weights
from hidc_tce_jax import InputError, Model, evaluate_run
from hidc_tce_jax.data.prompts import plain_names
from hidc_tce_jax.data.word_vectors import load_word_vectors
from hidc_tce_jax.model import index

from ..feature_extraction.backbones.backbone_cases import TEXTS, write_model
from ..image_text import CASES, COLOURS, TYPES, Made
from ..reporting.page.pages import parse, text
from ..support import run, write_images


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return Made(tmp_path_factory.mktemp("texts"))


@pytest.mark.parametrize("name", ["siglip", "clip-texts"])
def test_a_random_text_tower_gives_what_transformers_gave(name, tmp_path):
    encode = TextEncoder(find_weights(str(write_model(tmp_path, CASES[name]))))
    assert encode.tokenize(TEXTS)[0].tolist() == CASES[name]["texts"]["ids"]
    np.testing.assert_allclose(encode(TEXTS), CASES[name]["texts"]["vectors"], atol=2e-5)


def test_labels_become_plain_words():
    labels = ["Boots.Mid-Calf", "faux_fur", "1.5-2in", "-", "T1"]
    found = plain_names(labels, [("t1", "a t-shirt")])
    assert list(found.values()) == ["Boots Mid Calf", "faux fur", "1.5-2in", "-", "a t-shirt"]


def test_pairs_are_named_without_training_and_the_model_can_be_saved(made, tmp_path):
    templates = ["a photo of {}", "{type} of {attribute}"]
    vocabulary = {"colour": COLOURS, "type": {"hat": "hat", "B_2": "bag"}}
    model = made.model(vocabulary, **{"model.templates": templates[1:]})
    pairs = [(a, o) for a in COLOURS for o in ("hat", "bag")]
    expected = made.probabilities([f"{o} of {a}" for a, o in pairs])
    assert model.predict_proba(made.files) == pytest.approx(expected, abs=1e-5)
    assert model.classes_[1] == ("red", "B_2")
    model.save(tmp_path / "model")
    for copy in (Model.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert copy.predict(made.files[0]) == model.predict(made.files[0])


def test_any_number_of_columns_from_the_command(made):
    flags = ["--zero_shot", f"--weights={made.weights}", "--json", "--name=X=mid calf"]
    flags += ["--values=colour=red,blue", "--values=type=hat,cup,X", "--values=size=a,of"]
    flags += ["--template=a {}", "--template=photo of {}", "--template={colour} bag"]
    answers = json.loads(run("hidc_tce_jax.predict", *flags, *made.files)[0])
    types = ["hat", "cup", "mid calf"]
    for column, expected in {
        "colour": made.probabilities(["red bag", "blue bag"]),
        "type": made.probabilities([f"a {x}" for x in types], [f"photo of {x}" for x in types]),
    }.items():
        found = [[one["probability"] for one in answer["columns"][column]] for answer in answers]
        assert found == pytest.approx(-np.sort(-expected), abs=1e-5)


def test_as_a_config_it_is_evaluated_like_any_method(made, tmp_path):
    model = made.model(**{"data.features": made.store})
    model.fit(made.shop / "labels.csv", workdir=tmp_path, refit=False)
    pairs = [(a, o) for a in sorted(COLOURS) for o in sorted(TYPES)]
    best = made.probabilities([f"a photo of {a} {o}" for a, o in pairs]).argmax(axis=1)
    said = {os.path.basename(file): pairs[n] for file, n in zip(made.files, best, strict=True)}
    files = np.load(tmp_path / "data/test.npz")["files"]
    right = [said[file][1] == file.split("_")[1] for file in files]
    assert evaluate_run(tmp_path)["tce"]["obj_acc"] == pytest.approx(100 * np.mean(right))
    # A text that is no pair of its labels is a sentence.
    assert model.search(made.shop, "a mid calf")[0] == pytest.approx(
        made.model().search(made.shop, "a mid calf")[0],
        abs=1e-6,  # A cosine in single precision.
    )


def test_search_by_sentence_and_by_example(made, tmp_path):
    cosines = made.units @ made.encode(["<b> red hat"])[0]
    flags = f"--weights={made.weights}", "--query=<b> Red hat", "--top_k=3", "--json"
    out, _ = run("hidc_tce_jax.retrieve", *flags, f"--output={tmp_path}/hits.html", made.shop)
    expected = [
        {"image": made.files[n], "score": pytest.approx(cosines[n], abs=1e-5)}
        for n in np.argsort(-cosines)[:3]
    ]
    assert json.loads(out) == expected
    page = parse((tmp_path / "hits.html").read_bytes())
    assert text(page.find(".//h1")).startswith("<b> Red hat")
    assert [image.get("alt") for image in page.iterfind(".//img")] == [
        one["image"] for one in expected
    ]
    hits = made.model().search(made.shop, like=made.files[7], top_k=4)
    likeness = made.units @ made.units[7]
    assert [hit["score"] for hit in hits] == pytest.approx(np.sort(likeness)[:-5:-1], abs=1e-5)


def test_a_large_folder_is_indexed_until_a_file_changes(made, tmp_path, monkeypatch):
    monkeypatch.setattr(index, "_FEWEST_IMAGES", 2)
    folder, model = write_images(tmp_path / "photos", ["a.png", "sub/b.png"]), made.model()
    first = model.search(folder, "red")
    with monkeypatch.context() as patch:
        patch.setattr(index, "features_of", None)
        assert model.search(folder, "red") == first
    for names in (["sub/b.png"], ["sub/deep/c.png"]):
        write_images(folder, names, seed=1)
        files = sorted(map(str, folder.rglob("*.png")))
        found, expected = (model.search(images, "red") for images in (folder, files))
        assert [one["score"] for one in found] == pytest.approx([one["score"] for one in expected])
        assert found != first


def test_the_text_tower_gives_word_vectors(made):
    found = load_word_vectors(str(made.weights), ["Mid-Calf", "H"], {}, [("H", "hat")])
    np.testing.assert_array_equal(found, made.encode(["mid calf", "hat"]))


@pytest.mark.parametrize(
    ("vocabulary", "overrides", "message"),
    [
        (None, {}, "Give it a vocabulary"),
        (["red"], {}, "must have 1 to 64 columns"),
        ({"colour": []}, {}, "no value, or an empty one, for colour"),
        ({"a": range(600), "b": range(600)}, {}, "360,000 prompts; the limit is 300,000"),
        ({"colour": COLOURS}, {"model.templates": ["a {color}"]}, "The columns are: colour"),
        ({"a": "x,y", "b": "z"}, {"model.templates": ["{a}"]}, "No template has {a} and {b}"),
        ({"colour": COLOURS}, {"data.names": [("rde", "x")]}, "what is no label: rde"),
        ({"colour": COLOURS}, {"data.standardize": True}, "one backbone's own output"),
    ],
)
def test_a_mistake_is_named(made, vocabulary, overrides, message):
    with pytest.raises(InputError, match=message):
        made.model(vocabulary, **overrides).predict(made.files[0])


def test_a_backbone_without_a_text_tower_is_named(made, tmp_path):
    tower = write_model(tmp_path, CASES["clip-tower"])
    with pytest.raises(InputError, match=r"has no text tower. Use an image-text backbone"):
        made.model(**{"data.weights": tower}).search(made.shop, "red")
