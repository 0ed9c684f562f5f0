"""The methods that learn prompts, on random towers that agree with Transformers."""

import contextlib
import dataclasses
import functools
import json
import re
import shutil
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from etils import epath
from safetensors.numpy import load_file
from scipy.special import log_softmax, softmax

from feature_extraction import soft_prompts
from feature_extraction.backbones.transformer_weights import TOKEN_TABLE
from feature_extraction.common.cache_folder import cache_folder
from feature_extraction.encoder import normalised
from feature_extraction.images import decode
from feature_extraction.recipes import load_tower, recorded_weights
from feature_extraction.tuning import with_arrays
from hidc_tce_jax import (
    InputError,
    Model,
    evaluate_run,
    export_model,
    load_config,
    train_and_evaluate,
)
from hidc_tce_jax.data.labels import Vocabulary
from hidc_tce_jax.methods import check_settings
from hidc_tce_jax.methods.contract import Batch
from hidc_tce_jax.runs import checkpoints
from hidc_tce_jax.runs.run import Run
from hidc_tce_jax.scoring.scorer import Scorer, by_name
from hidc_tce_jax.scoring.spec import ModelSpec
from hidc_tce_jax.training.finetune_plan import with_tokens
from hidc_tce_jax.training.input_cache import InputCache
from hidc_tce_jax.training.loop import train_run
from hidc_tce_jax.training.member import Member
from hidc_tce_jax.training.runner import Runner

from ..feature_extraction.backbones.backbone_cases import WORDS, write_model
from ..image_text import CASES, Made
from ..support import read_log
from ..training.support import trainer_and_runs
from .transcription import cross_entropy, dense


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return functools.cache(lambda case: Made(tmp_path_factory.mktemp(case), case))


QUADRANTS = {"data.poolings": "grid", "data.arrays": "features,stage4_grid", "finetune.rates": ""}


def config(made, method, **changes):
    data = {"data.root": made.shop / "labels.csv", "data.features": made.store}
    return load_config(f"{method}:custom", data | changes)


@pytest.mark.parametrize(
    ("method", "case", "learnt"),
    [
        ("csp", "siglip", ["names"]),
        ("coop", "clip-texts", ["context"]),
        ("prompts_adapters", "clip-texts", ["context", "names"]),
    ],
)
def test_the_loss_and_its_gradient_follow_the_paper(made, method, case, learnt, monkeypatch):
    made, inputs = made(case), InputCache()
    settings = check_settings(config(made, method, **{"data.names": [("hat", "mid calf")]}))
    spec = ModelSpec.plan(settings, dataset := inputs.dataset(settings))
    scorer, examples = Scorer.create(settings, spec.task).for_training(), spec.examples(dataset)
    trainer, runs = trainer_and_runs(settings, spec.task)
    state = trainer.start(runs, inputs.fitted(spec))
    weights = jax.tree.map(lambda x: x[0], state.weights)
    batch = Batch(*(jnp.asarray(x[::7]) for x in examples[:4]), jnp.ones(1, bool))
    table = load_file(made.weights / "model.safetensors")[TOKEN_TABLE]
    token = dict(zip(WORDS, table, strict=True))
    token["hat"] = (token["mid"] + token["calf"]) / 2
    first = {
        "context": np.stack([token[x] for x in ("a", "photo", "of")]),
        "names": np.stack([token[x] for x in spec.vocabulary.attributes + spec.vocabulary.objects]),
    }
    assert sorted(weights.params) == learnt
    for name in learnt:
        np.testing.assert_allclose(weights.params[name], first[name], atol=1e-7)
    tower, key = made.encode.tower, jax.random.key(0)
    (ids,), ends = made.encode.tokenize(["a photo of a a"])

    def slow(params):
        own, kept = first | params, 1 - settings.model.get("dropout", 0.0)
        names = own["names"] * jax.random.bernoulli(key, kept, own["names"].shape) / kept

        def prompt(pair):
            words = jnp.concatenate([own["context"], names[pair[:1]], names[3 + pair[1:]]])
            tokens = jnp.asarray(table[ids]).at[ends[0] - 5 : ends[0]].set(words)
            vector = tower(tokens[None], jnp.asarray(ends))
            return vector[0] / jnp.linalg.norm(vector)

        prompts = jax.lax.map(prompt, spec.task.seen_pairs)
        losses = [
            cross_entropy(made.encode.scale * prompts @ x / jnp.linalg.norm(x), row)
            for x, row in zip(batch.features, batch.seen_rows, strict=True)
        ]
        return sum(losses) / len(losses)

    def fast(params, reader):
        return (
            dataclasses.replace(scorer, texts=reader)
            .bind(weights._replace(params=params))
            .loss(batch, key)
            .terms["pairs"]
            .mean()
        )

    monkeypatch.setattr(soft_prompts, "_MOST_TOKENS", 30 if method == "csp" else 8192)
    found = jax.jit(jax.value_and_grad(fast))(weights.params, made.encode.reader())
    wanted = jax.jit(jax.value_and_grad(slow))(weights.params)
    assert all(np.abs(wanted[1][name]).max() > 1e-3 for name in learnt)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), found, wanted)


@pytest.mark.parametrize("count", [4, 16], ids=["quadrants", "patches"])
def test_troika_follows_its_equations(made, count):
    made, inputs = made("clip-texts"), InputCache()
    changes = {"data.features": "", "data.weights": made.weights}
    changes |= {"model.dropout": 0.0, "model.view_dropout": 0.0}
    settings = check_settings(config(made, "troika", **changes | (QUADRANTS if count == 4 else {})))
    spec = with_tokens(ModelSpec.plan(settings, dataset := inputs.dataset(settings)), inputs)
    assert spec.task.feature_size == 6 + 12 * count
    scorer, examples = Scorer.create(settings, spec.task).for_training(), spec.examples(dataset)
    batch = Batch(*(jnp.asarray(x[::7]) for x in examples[:4]), jnp.ones(1, bool))
    random, reader = np.random.RandomState(0), made.encode.reader()
    if count > 4:
        tokens = np.float32(np.random.RandomState(1).randn(len(batch.features), 12 * count))
        batch = batch._replace(features=jnp.hstack([batch.features, tokens]))
    weights = jax.jit(scorer.initial_weights)(jax.random.key(0))
    p = jax.tree.map(lambda x: np.float32(x + random.randn(*x.shape) / 3), weights.params)

    def norm(layer, x, mean, variance):
        return (x - mean) / np.sqrt(variance + 1e-5) * layer["scale"] + layer["bias"]

    def layer_norm(layer, x):
        return norm(layer, x, x.mean(-1, keepdims=True), x.var(-1, keepdims=True))

    def logit(view, regions, text):
        x = text = text / np.linalg.norm(text)
        for own in p["traction"].values():
            shares = softmax(dense(own["key"], regions) @ dense(own["query"], x) / np.sqrt(6))
            x = x + dense(own["out"], shares @ dense(own["value"], regions))
            hidden = np.asarray(jax.nn.gelu(dense(own["fc1"], layer_norm(own["norm"], x))))
            x = x + dense(own["fc2"], hidden)
        moved = text + p["pull"] * x
        return made.encode.scale * view @ moved / np.linalg.norm(view) / np.linalg.norm(moved)

    prompts = [
        [np.vstack([p["context"], p["names"][[a, 3 + o]]]) for a, o in spec.task.seen_pairs],
        *([np.vstack([p["part_contexts"][n], x]) for x in p["names"][3 * n :][:3]] for n in (0, 1)),
    ]
    texts = [np.asarray(jax.jit(lambda r, x: r(x))(reader, np.stack(own))) for own in prompts]
    output, tokens = np.split(np.asarray(batch.features), [6], axis=1)
    regions = layer_norm(p["region_norm"], dense(p["regions"], tokens.reshape(-1, count, 12)))

    def slow(is_training):
        views = [output]
        for n in (0, 1):
            x = dense(p["views"][n], output)
            moments = (x.mean(0), x.var(0)) if is_training else (0, 1)
            views.append(np.maximum(norm(p["view_norms"][n], x, *moments), 0) + 1e-20)
        return [
            np.array([[logit(x, r, t) for t in own] for x, r in zip(view, regions, strict=True)])
            for view, own in zip(views, texts, strict=True)
        ]

    @jax.jit
    def fast(params):
        first, second = (
            dataclasses.replace(scorer, texts=reader).bind(weights._replace(params=params))
            for _ in range(2)
        )
        second.before_scoring()
        second.eval()
        pairs = second.embed_pairs(jnp.asarray(spec.task.seen_pairs))
        scores = second.score(second.embed_images(batch.features), pairs)
        return first.loss(batch, jax.random.key(0)).terms, scores

    terms, scores = fast(p)
    truths = {"pairs": batch.seen_rows, "attributes": batch.attributes, "objects": batch.objects}
    for logits, (name, truth) in zip(slow(True), truths.items(), strict=True):
        wanted = -log_softmax(logits, axis=1)[np.arange(len(logits)), truth]
        np.testing.assert_allclose(terms[name], wanted, atol=1e-4)
    (pairs, attributes, objects), (a, o) = slow(False), spec.task.seen_pairs.T
    wanted = pairs + softmax(attributes, axis=1)[:, a] * softmax(objects, axis=1)[:, o]
    np.testing.assert_allclose(scores, wanted, atol=1e-4)


def with_blocks(count, folder):
    """SigLIP's weights with only the first blocks of each tower, which compile sooner."""
    tensors = CASES["siglip"]["tensors"].split()
    kept = [entry for entry in tensors if not re.search(rf"layers\.[{count}-9]", entry)]
    return write_model(folder, CASES["siglip"] | {"tensors": " ".join(kept)})


@pytest.mark.slow
@pytest.mark.parametrize(("method", "blocks"), [("troika", 1), ("prompts_adapters", 2)])
def test_the_adapters_learn_beside_the_prompts(made, method, blocks, tmp_path, monkeypatch):
    made, folder = made("siglip"), tmp_path / "run"
    changes = {"data.weights": with_blocks(blocks, tmp_path / "weights"), "data.features": ""}
    changes |= {"train.epochs": 2, "optimizer.learning_rate": 1e-2}
    if method == "troika":
        changes |= {"model.traction_layers": 1, "finetune.patch_dropout": 0.25}
        for module in ("scoring.scorer", "scoring.retrieval"):
            monkeypatch.setattr(f"hidc_tce_jax.{module}.TOKEN_ROWS", 8)
        monkeypatch.setattr("hidc_tce_jax.model.features._TOKEN_IMAGES", 5)
        # The run below resumes this one, and must end as an unbroken one does.
        train_and_evaluate(config(made, method, **changes | {"train.epochs": 1}), folder)
        train_and_evaluate(config(made, method, **changes), tmp_path / "unbroken")
    train_and_evaluate(config(made, method, **changes), folder)
    first, last = (record["train"]["loss"] for record in read_log(folder))
    assert last < first
    run = Run.open(folder)
    tuned = run.seeds[0].tuned
    assert {path.split(".")[2] for path in tuned} == {"adapters"}
    assert all(np.any(tuned[f"blocks.{n}.adapters.1.up.kernel"]) for n in range(blocks))
    held_out = run.held_out("test")
    files = [made.shop / name for name in held_out.files]
    wanted = next(run.predictor(0).posteriors(held_out.features)).probabilities
    Model.load(folder).save(tmp_path / "saved")
    np.testing.assert_allclose(
        Model.load(tmp_path / "saved").predict_proba(files), wanted, atol=2e-3
    )
    if method == "troika":
        assert last == read_log(tmp_path / "unbroken")[-1]["train"]["loss"]
        unbroken = Run.open(tmp_path / "unbroken").held_out("test")
        np.testing.assert_array_equal(held_out.features, unbroken.features)
        check_tokens(run, files, wanted, tmp_path / "saved")


def check_tokens(run, files, probabilities, saved):
    """The tokens are the tuned tower's, every way of answering reads them, and none is kept."""
    (trained,), recipe, model = run.seeds, run.spec.sources[0].recipe, Model.load(saved)
    tower, preprocessing, _ = load_tower(recipe, recorded_weights(recipe))
    pixels = np.stack([decode(file.read_bytes(), preprocessing, "") for file in files])
    images = normalised(jnp.asarray(pixels), preprocessing)
    maps = jax.jit(lambda x: with_arrays(tower, trained.tuned)(x).stages[-1])(images)
    tokens = run.held_out("test").features[:, run.spec.text_size :]
    np.testing.assert_allclose(tokens, maps.reshape(len(files), 16 * 12), atol=2e-3)

    cached, pair = set(cache_folder().glob("*/*")), model.classes_[0]
    scores = {hit["image"]: hit["score"] for hit in model.search(files[0].parent, pair, top_k=None)}
    found = np.exp([scores[str(file)] for file in files])
    np.testing.assert_allclose(found, probabilities[:, 0], atol=2e-3)
    assert not {path.suffix for path in set(cache_folder().glob("*/*")) - cached} - {".json"}
    assert model.search(files, like=files[3])[0]["image"] == str(files[3])
    detector = model._loaded.calibration.familiarity
    assert len(detector.centre) == run.spec.text_size
    assert detector.admits(run.held_out("val").features).mean() > 0.8

    path, _ = export_model(saved, saved.parent / "model.stablehlo")
    with open(path, "rb") as file:
        exported = jax.export.deserialize(bytearray(file.read()))
    np.testing.assert_allclose(exported.call(pixels)[0], probabilities, atol=2e-3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"finetune.rates": ""}, "must train in every epoch.*data.poolings=grid"),
        ({"finetune.frozen_epochs": 1}, "must train in every epoch"),
        ({"finetune.rates": "pooling=1e-3"}, "a block must train too"),
    ],
)
def test_tokens_need_a_tuned_block(made, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        train_and_evaluate(config(made("siglip"), "troika", **changes), tmp_path)


@pytest.mark.slow
def test_it_starts_as_zero_shot_learns_and_keeps_no_tower(made, tmp_path):
    made, changes = made("siglip"), {"train.epochs": 2, "num_seeds": 2, "model.dropout": 0.0}
    still = config(made, "csp", **changes, **{"optimizer.learning_rate": 0.0})
    train_and_evaluate(still, tmp_path / "still")
    run = Run.open(tmp_path / "still")
    words = run.spec.vocabulary
    texts = [f"a photo of {a} {o}" for a in words.attributes for o in words.objects]
    prompts = run.seeds[1].weights.buffers["prompts"].reshape(len(texts), -1)
    np.testing.assert_allclose(prompts, made.encode.scale * made.encode(texts), atol=1e-5)

    for epochs in (2, 8):
        train_and_evaluate(
            config(made, "csp", **changes | {"train.epochs": epochs}), tmp_path / "a"
        )
    losses = [record["train"]["loss"] for record in read_log(tmp_path / "a") if not record["seed"]]
    assert losses == sorted(losses, reverse=True)
    trainer, runs = trainer_and_runs(run.spec.settings, run.spec.task, [0, 1])
    saved = checkpoints.restore(run.folder, trainer.abstract(runs))
    kept = {name.split(".")[1] for name in by_name(saved.best)}
    assert kept == {"names", "context", "seen_pairs"}
    model = Model.load(tmp_path / "a")
    model.save(tmp_path / "saved")
    (tmp_path / "saved/config.json").write_text("mine")
    model.save(tmp_path / "saved")
    assert (tmp_path / "saved/config.json").read_text() == "mine"
    assert Model.load(tmp_path / "saved").search(made.files[:1], "a photo of something new")
    (tmp_path / "saved/tokenizer.json").unlink()  # Answering does without the text tower.
    found = Model.load(tmp_path / "saved").predict_proba(made.files[0])
    assert found == pytest.approx(model.predict_proba(made.files[0]), abs=1e-5)


@pytest.mark.slow
def test_training_embeds_only_its_candidates_and_keeps_no_table(made, monkeypatch):
    made, inputs, read, counts = (
        made("siglip"),
        InputCache(),
        soft_prompts.PromptReader.__call__,
        [],
    )
    settings = check_settings(config(made, "csp"))
    spec = ModelSpec.plan(settings, inputs.dataset(settings))
    # These are C-GQA's 413 attributes and 674 objects, most of which no listed pair has.
    words = [[f"word {n}" for n in range(count)] for count in (413, 674)]
    vectors = [
        np.resize(x, (len(w), x.shape[1]))
        for x, w in zip(np.split(spec.word_vectors, 2), words, strict=True)
    ]
    spec = dataclasses.replace(
        spec, vocabulary=Vocabulary.of_pairs(*words), word_vectors=np.concatenate(vectors)
    )
    monkeypatch.setattr(
        soft_prompts.PromptReader,
        "__call__",
        lambda self, x: counts.append(len(x)) or read(self, x),
    )
    runner = Runner([Member(spec, inputs)])
    runner.start()
    runner.advance()
    assert max(leaf.size for leaf in jax.tree.leaves(runner.abstract())) < 413 * 674
    assert len(set(counts)) == 2  # The seen pairs, and validation's candidates.
    assert max(counts) <= len(spec.task.listed_pairs)


@pytest.mark.slow
@pytest.mark.parametrize("is_released", [False, True])
def test_a_run_needs_the_tower_only_for_seeds_without_a_table(is_released, tmp_path, monkeypatch):
    made, folder = Made(tmp_path), epath.Path(tmp_path / "run")
    changes = {"train.epochs": 2, "num_seeds": 2}
    with monkeypatch.context() as patch:
        if is_released:  # Up to version 5, checkpoints had the table.
            patch.setattr(Scorer, "for_training", lambda self: self)
        train_run(check_settings(config(made, "csp", **changes)), folder, InputCache())
    if is_released:
        manifest = json.loads((folder / "run.json").read_text())
        (folder / "run.json").write_text(json.dumps(manifest | {"format_version": 5}))
    wanted = Model.load(folder, seed=1).predict_proba(made.files)
    moved = shutil.move(made.weights, tmp_path / "moved")
    found = Model.load(folder, seed=1, weights=moved).predict_proba(made.files)
    np.testing.assert_allclose(found, wanted, atol=1e-6)
    with contextlib.nullcontext() if is_released else pytest.raises(InputError, match="weights"):
        assert len(evaluate_run(folder)["seeds"]) == 2
    shutil.move(moved, made.weights)
    train_and_evaluate(config(made, "csp", **changes | {"train.epochs": 3}), folder)
    spy = mock.create_autospec(Scorer.with_prompts, side_effect=Scorer.with_prompts)
    monkeypatch.setattr(Scorer, "with_prompts", spy)
    Run.open(folder)
    assert spy.call_count == 1  # The other seed is the run's saved model.


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.context": "a " * 8}, "A prompt has 10 words, and .* reads 9"),
        ({"model.context": " "}, "needs a word"),
        ({"data.arrays": "all"}, "one backbone's own output"),
    ],
)
def test_a_mistake_is_named(made, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        train_and_evaluate(config(made("siglip"), "coop", **changes), tmp_path)
