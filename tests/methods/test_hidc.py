import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from .test_every_method import PRESETS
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


class Paper:
    """HiDC's Algorithm 1, for one example."""

    def __init__(self, params, settings):
        self.p, self.s = params, settings

    def project(self, layer, x):
        return activate(self.s.subspace_activation, dense(self.p[layer], x))

    def word(self, kind, index):
        return self.project(f"{kind}_word_projection", self.p[f"{kind}_embeddings"][index])

    def g(self, attribute, object_):
        composed = dense_on_concatenation(self.p["composer"], attribute, object_)
        return activate(self.s.composition_activation, composed)

    def anchor(self, v):
        return activate(self.s.anchor_activation, dense(self.p["anchor"], v))

    def decompose(self, kind, v):
        part = hinge(dense(self.p[f"{kind}_decomposer"], v))
        return part, dense(self.p[f"{kind}_classifier"], part)

    def terms(self, v, a, o, not_a, not_o):
        s, g, m = self.s, self.g, self.s.margin
        (v_a, logits_a), (v_o, logits_o) = (
            self.decompose("attribute", v),
            self.decompose("object", v),
        )
        x_a = self.project("attribute_visual_projection", v_a)
        x_o = self.project("object_visual_projection", v_o)
        w_a, w_not_a = self.word("attribute", a), self.word("attribute", not_a)
        w_o, w_not_o = self.word("object", o), self.word("object", not_o)
        z = self.anchor(v)

        cls = cross_entropy(logits_a, a) + cross_entropy(logits_o, o)
        conc = hinge(d(x_a, w_a) - d(x_a, w_not_a) + m) + hinge(d(x_o, w_o) - d(x_o, w_not_o) + m)
        target = jax.lax.stop_gradient(z) if s.detach_anchor else z
        rec = d(g(x_a, x_o), target)
        if s.reconstruction == "mean_square":
            rec = jnp.mean((g(x_a, x_o) - target) ** 2)

        alpha = beta = 0.5
        if s.adaptive_margins:
            alpha = d(g(w_a, x_o), g(w_a, w_o)) - d(g(w_not_a, x_o), g(w_not_a, w_o))
            beta = d(g(x_a, w_o), g(w_a, w_o)) - d(g(x_a, w_not_o), g(w_a, w_not_o))
            alpha, beta = (1 / (1 + jnp.exp(-s.margin_lambda * x)) for x in (alpha, beta))
            if s.detach_margins:
                alpha, beta = jax.lax.stop_gradient((alpha, beta))
        right, wrong = d(z, g(w_a, w_o)), d(z, g(w_not_a, w_not_o))
        wrong_a, wrong_o = d(z, g(w_not_a, w_o)), d(z, g(w_a, w_not_o))
        if s.composition_loss.endswith("quintuplet"):
            q = s.quintuplet_margin
            comp = hinge(right - wrong + q)
            for pair, half_right in [((not_a, o), wrong_a), ((a, not_o), wrong_o)]:
                is_seen = ((SEEN[:, 0] == pair[0]) & (SEEN[:, 1] == pair[1])).any()
                counts = is_seen | (s.composition_loss == "quintuplet")
                comp += 0.5 * counts * hinge(right - half_right + q)
                comp += s.quintuplet_pull * hinge(half_right - wrong + q)
        else:
            second = wrong_o if s.composition_loss == "as_printed" else wrong
            comp = hinge(right - wrong + m) + hinge(wrong_a - second + alpha * m)
            comp += hinge(wrong_o - wrong + beta * m)
        terms = {"cls": cls, "conc": conc, "rec": rec, "comp": comp}
        return {name: getattr(s, f"{name}_weight") * term for name, term in terms.items()}


@pytest.mark.parametrize(
    ("preset", "changes"),
    [
        ("mit_states", {}),
        ("ut_zappos,paper", {"model.composition_loss": "as_printed"}),
        ("mit_states,tce_rebuild", {}),
        ("mit_states_old,table3_quintuplet", {}),
        ("custom,table3_quintuplet", {"model.reconstruction": "mean_square"}),
        (
            "ut_zappos_old",
            {
                "model.detach_margins": False,
                "model.margin_lambda": 0.7,
                "model.composition_activation": "tanh",
                "model.anchor_activation": "leaky_relu",
                "model.conc_weight": 2,
                "model.comp_weight": 3,
                "model.rec_weight": 4,
            },
        ),
    ],
)
def test_each_loss_and_its_gradient_follow_the_equations(preset, changes):
    model, weights, draws = build(f"hidc.py:{preset}", {"model.every_negative": False, **changes})
    examples = list(zip(*BATCH[:3], *draws, strict=True))

    def slow_terms(params):
        each = [Paper(params, model.bind(weights).settings).terms(*example) for example in examples]
        return jax.tree.map(lambda *values: sum(values) / len(values), *each)

    values = assert_same_terms_and_gradients(model, weights, draws, slow_terms)
    assert min(values.values()) > 0


@pytest.mark.parametrize(
    ("preset", "changes"),
    [
        ("ut_zappos_old", {"model.detach_margins": False, "model.negatives": "seen"}),
        ("ut_zappos_old,table3_quintuplet", {"model.negatives": "any"}),
        ("ut_zappos_old", {"model.frequency_root": 3, "model.unseen_odds": 0.4}),
    ],
)
def test_every_negative_gives_the_mean_loss_over_those_that_could_be_drawn(preset, changes):
    model, weights, _ = build(f"hidc.py:{preset}", {"model.every_negative": True, **changes})
    weights = with_counts(model, weights)
    method, pool = model.bind(weights), np.array(list(np.ndindex(4, 4)))
    settings, draws = method.settings, method.sampler(TASK)(jax.random.key(0), BATCH)
    on_seen, on_unseen, differs = {
        "any": (1, 1, jnp.all),
        "seen": (1, 0, jnp.all),
        "root_frequency": (np.cbrt(COUNTS), 0.4, jnp.any),
    }[settings.negatives]
    odds = np.full(16, on_unseen, float)
    odds[SEEN @ [4, 1]] = on_seen

    @jax.jit
    def slow_terms(params):
        def mean_terms(v, a, o):
            each = jax.vmap(lambda pair: Paper(params, settings).terms(v, a, o, *pair))(pool)
            chances = odds * differs(pool != jnp.array([[a, o]]), axis=1)
            return {name: jnp.average(x, weights=chances) for name, x in each.items()}

        return jax.tree.map(jnp.mean, jax.vmap(mean_terms)(*BATCH[:3]))

    values = assert_same_terms_and_gradients(model, weights, draws, slow_terms)
    assert min(values.values()) > 0


def test_a_pair_that_shares_a_part_with_all_others_has_them_all_as_negatives():
    task = dataclasses.replace(TASK, seen_pairs=np.array([[0, 0], [0, 1], [1, 0]]))
    model, _, _ = build("hidc.py", {"model.every_negative": True})
    chances = model.network.abstract.sampler(task)(jax.random.key(0), BATCH)[0]
    assert {tuple(pair): chances[*pair] for pair in np.argwhere(chances)} == {
        (0, 1): 0.5,
        (1, 0): 0.5,
    }


def margins(preset, changes=None):
    one_negative = {"model.every_negative": False, **(changes or {})}
    model, weights, draws = build(f"hidc.py:{preset}", one_negative)
    statistics = model.bind(weights).loss(BATCH, draws).statistics
    return np.array([statistics["alpha"], statistics["beta"]])


@pytest.mark.parametrize("preset", PRESETS)
def test_the_adaptive_margins_vary(preset):
    assert margins(preset).std(axis=1).min() > 0.02


def test_lambda_scales_the_margins_logits():
    weak, strong = (margins("custom", {"model.margin_lambda": scale}) for scale in (0.1, 0.3))
    np.testing.assert_allclose(np.log(1 / strong - 1), 3 * np.log(1 / weak - 1), atol=1e-4)


@pytest.mark.parametrize("preset", ["ut_zappos,paper", "ut_zappos_old,table2_row4"])
def test_a_linear_composition_or_the_switch_fixes_the_margins(preset):
    np.testing.assert_allclose(margins(preset), 0.5, atol=1e-5)


@pytest.mark.parametrize(
    ("row", "terms", "adaptive", "score_with"),
    [
        (1, {"cls"}, False, "classifiers"),
        (2, {"cls", "conc"}, False, "classifiers"),
        (3, {"cls", "conc", "comp"}, False, "compositions"),
        (4, {"cls", "conc", "comp", "rec"}, False, "compositions"),
        (5, {"cls", "conc", "comp"}, True, "compositions"),
        (6, {"cls", "conc", "comp", "rec"}, True, "compositions"),
    ],
)
def test_the_rows_of_table_2_and_their_scores(row, terms, adaptive, score_with):
    model, weights, draws = build(f"hidc.py:ut_zappos_old,table2_row{row}")
    loss = model.bind(weights).loss(BATCH, draws)
    assert {name for name, term in loss.terms.items() if term.any()} == terms
    assert (loss.statistics["alpha_std"] > 0) == adaptive

    paper = Paper(weights.params, model.bind(weights).settings)

    def slow_score(v, a, o):
        if score_with == "compositions":
            return -d(paper.anchor(v), paper.g(paper.word("attribute", a), paper.word("object", o)))
        (_, logits_a), (_, logits_o) = paper.decompose("attribute", v), paper.decompose("object", v)
        return -cross_entropy(logits_a, a) - cross_entropy(logits_o, o)

    (scores,) = model.score_chunks(weights, BATCH.features, SEEN)
    with jax.default_matmul_precision("highest"):
        expected = [[slow_score(v, a, o) for a, o in SEEN] for v in BATCH.features]
    np.testing.assert_allclose(scores, expected, rtol=1e-4)


def test_the_papers_embeddings_start_as_a_layer_on_one_hot_words():
    model, _, _ = build("hidc.py:ut_zappos,paper", {"model.size": 2000})
    start = model.initial_weights(jax.random.key(0)).params["attribute_embeddings"]
    # A weight plus a bias, each uniform within 1 / sqrt(words).
    assert start.std() == pytest.approx((2 / 3 / TASK.num_attributes) ** 0.5, rel=0.05)


@pytest.mark.parametrize("negatives", ["any", "seen"])
def test_negatives_differ_in_both_parts(negatives):
    model, _, _ = build("hidc.py:mit_states", {"model.negatives": negatives})
    keys = jax.random.split(jax.random.key(0), 300)
    draws = jax.vmap(lambda key: model.network.abstract.sampler(TASK)(key, BATCH))(keys)
    pool = SEEN.tolist() if negatives == "seen" else np.ndindex(4, 4)
    a, o = BATCH.attributes[0], BATCH.objects[0]
    drawn = set(zip(draws.attributes[:, 0].tolist(), draws.objects[:, 0].tolist(), strict=True))
    assert drawn == {(b, p) for b, p in pool if b != a and p != o}


def test_a_negative_by_frequency_is_drawn_as_every_negative_weighs_it():
    def sampler(every):
        changes = {"model.every_negative": every, "model.unseen_odds": 0.5}
        model, weights, _ = build("hidc.py:ut_zappos_old", changes)
        return model.bind(with_counts(model, weights)).sampler(TASK)

    keys, draw = jax.random.split(jax.random.key(0), 4000), sampler(False)
    drawn = jax.vmap(lambda key: draw(key, BATCH))(keys)
    shares = jax.nn.one_hot(4 * drawn.attributes + drawn.objects, 16).mean(axis=0)
    np.testing.assert_allclose(shares, sampler(True)(keys[0], BATCH).reshape(-1, 16), atol=0.025)
