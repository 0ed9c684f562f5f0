import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hidc_tce_jax import load_config
from hidc_tce_jax.methods import check_settings
from hidc_tce_jax.methods.contract import Task
from hidc_tce_jax.scoring.scorer import Scorer

from .transcription import (
    BATCH,
    COUNTS,
    SEEN,
    TASK,
    activate,
    assert_same_terms_and_gradients,
    build,
    cross_entropy,
    d,
    dense,
    dense_on_concatenation,
    hinge,
    with_counts,
)

ONE_NEGATIVE = {"model.every_negative": False, "model.negatives": "uniform"}


class Paper:
    """TCE's Section 3, for one example."""

    def __init__(self, params, settings):
        self.p, self.s = params, settings

    def image(self, v):
        return activate(self.s.image_activation, dense(self.p["image_encoder"], v))

    def prototype(self, o):
        embedded = dense(self.p["prototype"], self.p["object_embeddings"][o])
        return activate(self.s.prototype_activation, embedded)

    def concept(self, a, o):
        e_a, prototype = self.p["attribute_embeddings"][a], self.prototype(o)
        hidden = hinge(dense_on_concatenation(self.p["translation_hidden"], e_a, prototype))
        translation = dense(self.p["translation_output"], hidden)
        return prototype + activate(self.s.translation_activation, translation)

    def terms(self, v, a, o, not_o, negative):
        p, s = self.p, self.s
        x, concept, prototype = self.image(v), self.concept(a, o), self.prototype(o)
        op = cross_entropy(dense(p["prototype_classifier"], prototype), o)
        op += hinge(d(x, prototype) - d(x, self.prototype(not_o)) + s.object_margin)
        cls = cross_entropy(dense(p["attribute_classifier"], concept), a)
        cls += cross_entropy(dense(p["object_classifier"], concept), o)
        tri = hinge(
            d(x, concept) - d(x, self.concept(*divmod(int(negative), 4))) + s.concept_margin
        )
        rec = d(x, concept) if s.reconstruction == "distance" else jnp.mean((x - concept) ** 2)
        return {"cls": cls, "tri": tri, "rec": rec, "op": op}

    def variance(self, pairs):
        concepts = {c: self.concept(*divmod(c, 4)) for c in np.unique(pairs).tolist()}
        e_a, e_o = TASK.attribute_vectors, TASK.object_vectors
        if self.s.rvc_words == "unit":
            e_a, e_o = (e / np.linalg.norm(e, axis=1, keepdims=True) for e in (e_a, e_o))
        differ = {c: e_a[c // 4] + e_o[c % 4] for c in concepts}
        if self.s.rvc_words == "trained":
            e_a, e_o = self.p["attribute_embeddings"], self.p["object_embeddings"]
        words = {c: e_a[c // 4] + e_o[c % 4] for c in concepts}
        ratios = [
            d(concepts[i], concepts[j]) / d(words[i], words[j])
            for i, j in pairs
            if (differ[i] != differ[j]).any()
        ]
        assert len(ratios) < len(pairs), "some pair should have coinciding word vectors"
        mean = sum(ratios) / len(ratios)
        variance = sum((ratio - mean) ** 2 for ratio in ratios) / len(ratios)
        return variance / mean**2 if self.s.rvc_relative else variance


# With 3 pairs, a step needs fewer concepts than the 16 there are, and composes only those.
@pytest.mark.parametrize(
    ("preset", "changes"),
    [
        ("custom", {"model.rvc_pairs": 12, "model.rvc_words": "trained"}),
        ("mit_states,paper", {"model.rvc_pairs": 3, "model.rvc_words": "unit"}),
        (
            "custom",
            {
                "model.rvc": "exact",
                "model.image_activation": "tanh",
                "model.prototype_activation": "relu",
                "model.object_margin": 0.3,
                "model.tri_weight": 2,
                "model.op_weight": 3,
            },
        ),
    ],
)
def test_each_loss_and_its_gradient_follow_the_equations(preset, changes):
    open_hinge = {"model.rvc_margin": 1e-4, "model.rvc_weight": 5, **ONE_NEGATIVE}
    model, weights, draws = build(f"tce.py:{preset}", {**changes, **open_hinge})
    settings = model.bind(weights).settings
    # Concepts 1 and 5 differ only in two attributes that share a vector.
    draws = draws._replace(rvc_concepts=draws.rvc_concepts.at[:, 0].set(jnp.array([1, 5])))
    pairs = draws.rvc_concepts.T.tolist()
    if settings.rvc == "exact":
        pairs = list(itertools.combinations(range(16), 2))
    examples = list(zip(*BATCH[:3], *draws[:2], strict=True))

    def slow_terms(params):
        paper = Paper(params, settings)
        terms = jax.tree.map(lambda *v: sum(v) / len(v), *(paper.terms(*e) for e in examples))
        terms["rvc"] = hinge(paper.variance(pairs) - settings.rvc_margin)
        return {name: getattr(settings, f"{name}_weight") * term for name, term in terms.items()}

    values = assert_same_terms_and_gradients(model, weights, draws, slow_terms)
    assert min(values.values()) > 0


@pytest.mark.parametrize(("negatives", "power"), [("uniform", 0), ("root_frequency", 0.25)])
def test_every_negative_gives_the_mean_loss_over_those_that_could_be_drawn(negatives, power):
    changes = {"model.negatives": negatives, "model.object_margin": 0.3, "model.concept_margin": 1}
    model, weights, draws = build("tce.py:ut_zappos", changes)
    method = model.bind(with_counts(model, weights))
    paper, terms = Paper(weights.params, method.settings), method.loss(BATCH, draws).terms
    for position in (1, 3):
        v, a, o, row = (part[position] for part in BATCH[:4])
        others = np.delete(np.arange(len(SEEN)), row)
        tri = [paper.terms(v, a, o, o, SEEN[other] @ [4, 1])["tri"] for other in others]
        op = [paper.terms(v, a, o, not_o, 0)["op"] for not_o in range(4) if not_o != o]
        expected = np.average(tri, weights=COUNTS[others] ** power)
        assert terms["tri"][position] == pytest.approx(expected, rel=1e-4)
        assert terms["op"][position] == pytest.approx(0.1 * np.mean(op), rel=1e-4)


def test_a_drawn_negative_follows_the_root_of_the_frequency():
    model, weights, _ = build(
        "tce.py:ut_zappos", {"model.every_negative": False, "model.frequency_root": 2}
    )
    sample = model.bind(with_counts(model, weights)).sampler(TASK)
    draws = jax.vmap(lambda key: sample(key, BATCH))(jax.random.split(jax.random.key(0), 4000))
    shares = np.bincount(draws.negative_concepts[:, 0], minlength=16)[SEEN @ [4, 1]] / 4000
    np.testing.assert_allclose(shares, np.array([0, 2, 3, 1, 5, 2, 4, 10]) / 27, atol=0.02)


@pytest.mark.parametrize(("margin", "active"), [(0.0, True), (1000.0, False)])
def test_the_variance_and_its_hinge_are_logged(margin, active):
    model, weights, draws = build("tce.py:ut_zappos", {"model.rvc_margin": margin})
    loss = model.bind(weights).loss(BATCH, draws)
    variance = Paper(weights.params, model.bind(weights).settings).variance(
        draws.rvc_concepts.T.tolist()
    )
    assert loss.statistics["rvc_variance"] == pytest.approx(float(variance), rel=1e-2)
    assert loss.statistics["rvc_active"] == active == (loss.terms["rvc"] > 0)


@pytest.mark.parametrize(
    ("row", "terms"),
    [
        (1, "tri"),
        (2, "tri cls"),
        (3, "tri cls rec"),
        (4, "tri cls rec op"),
        (5, "tri rec op rvc"),
        (6, "tri cls rec op rvc"),
    ],
)
def test_the_rows_of_table_3(row, terms):
    model, weights, draws = build(f"tce.py:ut_zappos,table3_row{row}", {"model.rvc_margin": 0})
    loss = model.bind(weights).loss(BATCH, draws)
    assert {name for name, term in loss.terms.items() if term.any()} == set(terms.split())


@pytest.mark.parametrize(("rvc", "composes_all"), [("sampled", False), ("exact", True)])
def test_a_large_vocabulary_is_composed_whole_only_for_the_exact_form(rvc, composes_all):
    vectors = np.ones((115, 5), np.float32), np.ones((245, 5), np.float32)
    task = Task(115, 245, 7, SEEN, *vectors, SEEN, ())
    config = load_config("configs/tce.py:mit_states", {"model.rvc": rvc})
    model = Scorer.create(check_settings(config.to_dict()), task)

    def loss(key):
        draws = model.network.abstract.sampler(task)(key, BATCH)
        return model.bind(model.initial_weights(key)).loss(BATCH, draws)

    assert ("f32[28175,256]" in str(jax.make_jaxpr(loss)(jax.random.key(0)))) == composes_all


def test_the_score_is_minus_the_distance_to_the_concept():
    model, weights, _ = build("tce.py:ut_zappos")
    paper = Paper(weights.params, model.bind(weights).settings)
    (scores,) = model.score_chunks(weights, BATCH.features, SEEN)
    with jax.default_matmul_precision("highest"):
        expected = [[-d(paper.image(v), paper.concept(*c)) for c in SEEN] for v in BATCH.features]
    np.testing.assert_allclose(scores, expected, rtol=1e-4)


def test_the_negative_concept_is_another_seen_one():
    model, _, _ = build("tce.py:custom", ONE_NEGATIVE)
    keys = jax.random.split(jax.random.key(0), 200)
    draws = jax.vmap(lambda key: model.network.abstract.sampler(TASK)(key, BATCH))(keys)
    assert set(draws.negative_concepts[:, 0].tolist()) == {4 * a + o for a, o in SEEN[1:]}
    assert set(draws.negative_objects[:, 0].tolist()) == {1, 2, 3}
    assert draws.rvc_concepts.shape == (200, 2, 100)
    assert set(draws.rvc_concepts.ravel().tolist()) == set(range(16))


@pytest.mark.parametrize("preset", ["demo", "custom", "ut_zappos", "mit_states_old"])
def test_the_presets_variance_acts_however_small_the_concepts_are(preset):
    model, weights, draws = build(f"tce.py:{preset}")
    small = weights._replace(params=jax.tree.map(lambda x: x / 100, weights.params))
    assert model.bind(small).loss(BATCH, draws).terms["rvc"] > 0
