"""Both kinds of posterior against a table of every combination's probability."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

from hidc_tce_jax.data.labels import Column
from hidc_tce_jax.data.value_pairs import find_missing_pairs
from hidc_tce_jax.mixture import Mixture
from hidc_tce_jax.scoring.held_out import judge
from hidc_tce_jax.scoring.posterior import Enumerated, Factored, SeenUnseenMixture

IMAGES = 40


def enumerated(bias):
    """Gives the posterior, every combination, and each image's probabilities of them."""
    random, pairs = np.random.RandomState(0), np.indices((3, 4)).reshape(2, -1).T[:-1]
    scores, is_unseen = 4 * random.randn(IMAGES, len(pairs)), pairs.sum(axis=1) % 3 == 0
    scores[::7, is_unseen] = -np.inf
    columns = Column("a", tuple("abc")), Column("o", tuple("wxyz"))
    table = softmax((scores + bias * is_unseen) / 1.7, axis=1)
    return Enumerated(columns, scores, pairs, is_unseen, 1.7, bias), pairs, table


def factored(bias):
    random, temperatures = np.random.RandomState(0), np.float32([1.5, 0.7, 1])
    columns = Column("a", tuple("abc")), Column("b", ("x", "y"), ((0, 1),)), Column("c", ("u", "v"))
    every = np.array(list(itertools.product(range(3), range(3), range(2))))
    seen = every[
        ~((every[:, 0] == 0) & (every[:, 1] > 0)) & ~((every[:, 0] == 1) & (every[:, 2] == 0))
    ]
    evidence, components = (
        [np.float32(3 * random.randn(rows, len(c.cells))) for c in columns] for rows in (IMAGES, 4)
    )
    weights = find_missing_pairs(columns, seen).weights

    def product(tables):
        return np.prod([t[:, cells] for t, cells in zip(tables, every.T, strict=True)], axis=0)

    apart = product([softmax(x / t, axis=1) for x, t in zip(evidence, temperatures, strict=True)])
    learnt = apart * product(
        [np.exp(x / t) for x, t in zip(components, temperatures, strict=True)]
    ).sum(0)
    table = learnt / learnt.sum(axis=1, keepdims=True) + np.exp(bias) * apart * product(
        weights
    ).sum(0)
    mixture = Mixture(*(list(map(jnp.asarray, part)) for part in (evidence, components)))
    terms = [np.log(np.maximum(x, np.exp(-30), dtype=np.float32)) for x in weights]
    sides = SeenUnseenMixture.create(mixture, temperatures, terms)
    return Factored(columns, sides, IMAGES, bias), every, table / table.sum(axis=1, keepdims=True)


each_kind = pytest.mark.parametrize("make", [enumerated, factored])


@each_kind
@pytest.mark.parametrize("bias", [-3.0, 2.5])
def test_the_best_combinations_and_the_marginals(make, bias):
    posterior, every, table = make(bias)
    best, order = posterior.top_k(2), np.argsort(-table, axis=1)[:, :2]
    np.testing.assert_array_equal(best.cells, every[order])
    np.testing.assert_allclose(best.probabilities, np.take_along_axis(table, order, 1), atol=1e-5)
    random = np.random.RandomState(1)
    given = np.where(random.rand(IMAGES, every.shape[1]) < 0.3, -1, every[order[:, 1]])
    for index, found in enumerate(posterior.marginals(given)):
        fits = (every == given[:, None]) | (given[:, None] < 0)
        sums = (
            table * np.delete(fits, index, 2).all(axis=2) @ np.eye(found.shape[1])[every[:, index]]
        )
        np.testing.assert_allclose(found, sums / sums.sum(axis=1, keepdims=True), atol=1e-5)


@each_kind
@pytest.mark.parametrize("bias", [-4.0, 0.0, 3.0])
def test_replayed_answers_are_those_at_that_bias_wherever_they_are_likely(make, bias):
    posterior, every, table = make(bias)
    labels = every[np.argsort(-table, axis=1)[np.arange(IMAGES), np.arange(IMAGES) % 2]]
    probabilities, right = judge(make(1.0)[0], labels).replay(posterior.log_weights[1])
    answers, cells = posterior.answers(), posterior.marginals() + posterior.marginals(labels)
    expected = np.column_stack([answers.probabilities, *(x.max(axis=1) for x in cells)])
    is_cell = np.column_stack([x.argmax(axis=1) for x in cells]) == np.tile(labels, 2)
    is_right = np.hstack([answers.right(posterior.columns, labels), is_cell])
    is_likely = expected > 0.5
    assert 0.2 < is_right[is_likely].mean() < 0.9
    np.testing.assert_allclose(probabilities[is_likely], expected[is_likely], atol=1e-4)
    np.testing.assert_array_equal(right[is_likely], is_right[is_likely])


def test_a_query_sums_the_combinations_that_meet_it():
    posterior, every, table = factored(2.0)
    allowed = [jnp.array(x, bool) for x in ([1, 1, 0], [0, 1, 1], [1, 1])]
    found = posterior.mixture.log_probability(allowed, jnp.array([0, 2.0]))
    np.testing.assert_allclose(
        found, np.log(table @ ((every[:, 0] < 2) & (every[:, 1] > 0))), atol=1e-4
    )


def test_a_tie_goes_to_a_seen_pair_and_a_huge_bias_keeps_the_order():
    columns, pairs = enumerated(0.0)[0].columns, np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
    scores, is_unseen = np.array([[1.0, 2, 2, 1.5]]), np.array([True, False, False, True])

    def order(bias):
        best = Enumerated(columns, scores, pairs, is_unseen, 1.0, bias).top_k(4)
        return (best.cells[0] @ [2, 1]).tolist()

    assert order(0.5) == [1, 2, 3, 0]
    assert order(1e30) == [3, 0, 1, 2]


def test_an_image_alone_gets_the_last_digit_that_it_gets_among_others():
    columns = Column("a", tuple("abc")), Column("o", tuple("wxyz"))
    pairs = np.indices((3, 4)).reshape(2, -1).T  # NumPy sums eight or more in another order.
    scores = np.random.RandomState(0).randn(IMAGES, len(pairs)).astype(np.float32)

    def marginals(rows):
        return np.hstack(Enumerated(columns, rows, pairs, pairs.sum(1) == 0, 0.5, 1.0).marginals())

    alone = np.vstack([marginals(row[None]) for row in scores])
    np.testing.assert_array_equal(alone, marginals(scores))
