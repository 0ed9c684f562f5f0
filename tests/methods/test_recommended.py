import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from hidc_tce_jax import InputError
from hidc_tce_jax.data.extraction import planned_passes
from hidc_tce_jax.layers import DropoutMLP
from hidc_tce_jax.methods import check_settings
from hidc_tce_jax.methods.contract import Examples
from hidc_tce_jax.methods.recommended import Recommended, RecommendedSettings, fill_counts
from hidc_tce_jax.scoring.scorer import Scorer

from .transcription import BATCH, ROWS, SEEN, TASK, build, cross_entropy, dense, hinge, small_config

LOG_PRIOR = np.log(np.random.RandomState(1).dirichlet(np.ones(16))).reshape(4, 4).astype("float32")
ALL = np.indices((4, 4)).reshape(2, -1).T


def slow_score(params, x, a, o, *, pair_terms, prior_weight=1):
    (first, last), norm = params["network"]["layers"].values(), params["network"]["norms"][0]
    h = dense(first, x)
    f = dense(last, hinge((h - h.mean()) / np.sqrt(h.var() + 1e-5) * norm["scale"] + norm["bias"]))
    seen = SEEN.tolist()
    own = f[8 + seen.index([a, o])] if pair_terms and [a, o] in seen else 0
    return f[a] + f[4 + o] + own + prior_weight * LOG_PRIOR[a, o]


@pytest.mark.parametrize("pair_terms", [True, False])
def test_losses_and_scores_equal_the_equation(pair_terms):
    changes = {
        "model.input_dropout": 0.0,
        "model.dropout": 0.0,
        "model.pair_terms": pair_terms,
        "model.prior_weight": 0.5,
    }
    model, weights, draws = build("recommended.py:custom", changes)
    method = model.bind(
        weights._replace(buffers=weights.buffers | {"log_prior": LOG_PRIOR + jnp.zeros(())})
    )
    params, features = jax.device_get((weights.params, BATCH.features))

    def slow(pairs, **how):
        return np.array([[slow_score(params, x, a, o, **how) for a, o in pairs] for x in features])

    with jax.default_matmul_precision("highest"):
        terms = method.loss(BATCH, draws).terms
        images = method.embed_images(BATCH.features)
        scores = method.score(images, method.embed_pairs(jnp.array(ALL)))
    assert list(terms) == ["parts", "pairs"][: 1 + pair_terms]
    for name, values in terms.items():
        expected = list(map(cross_entropy, slow(SEEN, pair_terms=name == "pairs"), ROWS))
        np.testing.assert_allclose(values, expected, atol=1e-4)
    total = np.exp(slow(SEEN, pair_terms=pair_terms)).sum(axis=1, keepdims=True)
    expected = slow(ALL, pair_terms=pair_terms, prior_weight=0.5) - np.log(total)
    np.testing.assert_allclose(scores, expected, atol=1e-4)


def test_an_ensemble_has_a_loss_for_each_store_and_averages_their_scores():
    config = small_config(
        "recommended.py:custom,accurate", {"model.input_dropout": 0.0, "model.dropout": 0.0}
    )
    model = Scorer.create(check_settings(config), dataclasses.replace(TASK, part_sizes=(3, 4)))
    weights = model.initial_weights(jax.random.key(0))
    method = model.bind(
        weights._replace(buffers=weights.buffers | {"log_prior": jnp.array(LOG_PRIOR)})
    )
    params, features = jax.device_get((weights.params, BATCH.features))
    members = [(params, features[:, :3]), ({"network": params["others"][0]}, features[:, 3:])]
    slow = np.array(
        [
            [[slow_score(own, x, a, o, pair_terms=True) for a, o in ALL] for x in rows]
            for own, rows in members
        ]
    )
    losses = [list(map(cross_entropy, own[:, SEEN @ [4, 1]], ROWS)) for own in slow]
    found = method.loss(BATCH, jax.random.key(0)).terms["pairs"]
    np.testing.assert_allclose(found, np.sum(losses, axis=0), atol=1e-4)
    scores = method.score(method.embed_images(BATCH.features), method.embed_pairs(jnp.array(ALL)))
    np.testing.assert_allclose(np.diff(scores), np.diff(slow.mean(axis=0)), atol=1e-4)


def test_input_dropout_drops_its_share_and_keeps_the_mean():
    network = DropoutMLP([2000, 2000], nnx.Rngs(0))
    network.layers[0].kernel[...], network.layers[0].bias[...] = jnp.eye(2000), jnp.zeros(2000)
    ones = jnp.ones((20, 2000))
    dropped = network(ones, 0.0, jax.random.key(0), 0.375)
    assert np.unique(dropped) == pytest.approx([0, 1.6])
    assert dropped.mean() == pytest.approx(1, abs=0.02)
    np.testing.assert_array_equal(network(ones, 0.0, None, 0.375), ones)


def test_each_backbone_may_have_its_own_resolution():
    def passes(**changes):
        data = check_settings(small_config("recommended.py:custom,accurate", changes)).data
        return [options.resolution for _, options in planned_passes(data)]

    assert passes(**{"data.resolutions": "(64, 70, 0)"}) == [64, 70, 0]
    assert passes(**{"data.resolution": 112}) == [112] * 3
    assert passes(**{"data.weights": "one/model", "data.resolutions": "(64, 96)"}) == [64, 96]
    with pytest.raises(InputError, match="has 3 numbers, for 1 weights"):
        passes(**{"data.weights": "one/model"})


def test_the_prior_of_a_seen_pair_is_its_share_of_the_training_images():
    rows = np.repeat(np.arange(8), np.arange(1, 9))
    fitted = Recommended.fit(
        RecommendedSettings(), TASK, Examples(np.zeros((36, 7)), *SEEN[rows].T, rows)
    )
    np.testing.assert_allclose(np.exp(fitted["log_prior"][*SEEN.T]), np.arange(1, 9) / 36, 1e-5)


def test_hidden_counts_of_a_long_tailed_product_are_found_again():
    counts = np.outer(1000 / np.arange(1, 31), 50 / np.arange(1, 41))
    is_seen = np.random.RandomState(0).rand(30, 40) < 0.3
    is_seen[0, 0] = True
    np.testing.assert_allclose(fill_counts(counts * is_seen), counts, rtol=1e-3)


@pytest.mark.parametrize(
    "counts",
    [
        [[1000, 0], [1, 1000]],  # A chain, which would put a million in the corner.
        [[5, 0, 0], [0, 900, 3], [0, 2, 0]],  # Two islands.
        [[5, 7, 0], [3, 0, 0], [0, 0, 0]],  # Labels that a published split never trains.
    ],
)
def test_filled_counts_stay_positive_and_within_the_seen_ones(counts):
    filled = fill_counts(np.array(counts, float))
    assert filled.min() > 0
    assert filled.max() == np.max(counts)
