"""CoOp and CSP, on random towers that agree with Transformers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

from feature_extraction import soft_prompts
from feature_extraction.backbones.transformer_weights import TOKEN_TABLE
from hidc_tce_jax import InputError, Model, load_config, train_and_evaluate
from hidc_tce_jax.methods import check_settings
from hidc_tce_jax.methods.contract import Batch
from hidc_tce_jax.runs import checkpoints
from hidc_tce_jax.runs.trained import Trained
from hidc_tce_jax.scoring.scorer import Scorer, by_name
from hidc_tce_jax.scoring.spec import ModelSpec
from hidc_tce_jax.training.epoch import Trainer
from hidc_tce_jax.training.input_cache import InputCache

from ..feature_extraction.backbones.backbone_cases import WORDS
from ..image_text import Made
from ..support import read_log
from .transcription import cross_entropy


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return functools.cache(lambda case: Made(tmp_path_factory.mktemp(case), case))


def config(made, method, **changes):
    data = {"data.root": made.shop / "labels.csv", "data.features": made.store}
    return load_config(f"{method}:custom", data | changes)


@pytest.mark.parametrize(
    ("method", "case", "learnt"), [("csp", "siglip", "names"), ("coop", "clip-texts", "context")]
)
def test_the_loss_and_its_gradient_follow_the_paper(made, method, case, learnt, monkeypatch):
    made, inputs = made(case), InputCache()
    settings = check_settings(config(made, method, **{"data.names": [("hat", "mid calf")]}))
    spec = ModelSpec.plan(settings, dataset := inputs.dataset(settings))
    scorer, examples = Scorer.create(settings, spec.task), spec.examples(dataset)
    state = Trainer.create(scorer, settings).start(jnp.arange(1), inputs.fitted(spec))
    weights = jax.tree.map(lambda x: x[0], state.weights)
    batch = Batch(*(jnp.asarray(x[::7]) for x in examples[:4]), jnp.ones(1, bool))
    table = load_file(made.weights / "model.safetensors")[TOKEN_TABLE]
    token = dict(zip(WORDS, table, strict=True))
    token["hat"] = (token["mid"] + token["calf"]) / 2
    first = {
        "context": np.stack([token[x] for x in ("a", "photo", "of")]),
        "names": np.stack([token[x] for x in spec.vocabulary.attributes + spec.vocabulary.objects]),
    }
    np.testing.assert_allclose(weights.params[learnt], first[learnt], atol=1e-7)
    assert list(weights.params) == [learnt]
    tower, key = nnx.merge(*made.encode._tower[:2]), jax.random.key(0)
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
            scorer.bind(weights._replace(params=params), reader)
            .loss(batch, key)
            .terms["pairs"]
            .mean()
        )

    monkeypatch.setattr(soft_prompts, "_MOST_TOKENS", 30 if method == "csp" else 8192)
    found = jax.jit(jax.value_and_grad(fast))(weights.params, made.encode.reader())
    wanted = jax.jit(jax.value_and_grad(slow))(weights.params)
    assert np.abs(wanted[1][learnt]).max() > 1e-3
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), found, wanted)


@pytest.mark.slow
def test_it_starts_as_zero_shot_learns_and_keeps_no_tower(made, tmp_path):
    made, changes = made("siglip"), {"train.epochs": 2, "num_seeds": 2, "model.dropout": 0.0}
    still = config(made, "csp", **changes, **{"optimizer.learning_rate": 0.0})
    train_and_evaluate(still, tmp_path / "still")
    run = Trained.open(tmp_path / "still")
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
    trainer = Trainer.create(run.seeds[0].scorer, run.spec.settings)
    saved = checkpoints.restore(run.folder, trainer.abstract(jnp.arange(2)))
    kept = {name.split(".")[1] for name in by_name(saved.best)}
    assert kept == {"names", "context", "prompts", "seen_pairs"}
    model = Model.load(tmp_path / "a")
    model.save(tmp_path / "saved")
    (tmp_path / "saved/tokenizer.json").unlink()  # Answering does without the text tower.
    found = Model.load(tmp_path / "saved").predict_proba(made.files[0])
    assert found == pytest.approx(model.predict_proba(made.files[0]), abs=1e-5)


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
