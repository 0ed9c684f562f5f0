"""The mixture against the full table of combinations, which it never builds."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

from hidc_tce_jax.mixture import Mixture

SIZES = (3, 1, 4, 2)
EVERY = np.array(list(itertools.product(*map(range, SIZES))))
RANDOM = np.random.RandomState(0)
EVIDENCE = [log_softmax(3 * RANDOM.randn(6, size), axis=1) for size in SIZES]
COMPONENTS = [2 * RANDOM.randn(5, size) for size in SIZES]
MIXTURE = Mixture(*([jnp.float32(x) for x in part] for part in (EVIDENCE, COMPONENTS)))
GIVEN = np.array(
    [[-1] * 4, [2, 0, 3, 1], [0, -1, -1, 1], [-1, 0, 2, -1], [1, 0, 0, 0], [-1, -1, -1, 0]]
)


def table():
    weights = np.zeros((6, len(EVERY)))
    for image, (number, cells) in itertools.product(range(6), enumerate(EVERY)):
        evidence = sum(EVIDENCE[c][image, cell] for c, cell in enumerate(cells))
        for k in range(5):
            terms = sum(COMPONENTS[c][k, cell] for c, cell in enumerate(cells))
            weights[image, number] += np.exp(evidence + terms)
    return weights / weights.sum(axis=1, keepdims=True)


def agrees(given):
    return ((given[:, None] == EVERY) | (given[:, None] < 0)).all(axis=2)


def test_a_blank_cell_is_summed_over_and_a_blank_row_teaches_nothing():
    found = jax.jit(Mixture.log_probability)(MIXTURE, GIVEN)
    assert found == pytest.approx(np.log((table() * agrees(GIVEN)).sum(axis=1)), abs=1e-4)
    gradient = jax.jit(jax.grad(lambda mixture: mixture.log_probability(jnp.array(GIVEN))[0]))(
        MIXTURE
    )
    assert max(np.abs(leaf).max() for leaf in jax.tree.leaves(gradient)) < 1e-6


@pytest.mark.parametrize("given", [None, GIVEN])
def test_each_column_given_the_others(given):
    for column, found in enumerate(jax.jit(Mixture.marginals)(MIXTURE, given)):
        others = (
            np.full((6, 4), -1) if given is None else np.where(np.arange(4) == column, -1, given)
        )
        sums = (table() * agrees(others)) @ np.eye(SIZES[column])[EVERY[:, column]]
        assert np.exp(found) == pytest.approx(sums / sums.sum(axis=1, keepdims=True), abs=1e-5)


def test_any_subset_of_cells():
    allowed = [np.array(one, bool) for one in ([1, 0, 1], [1], [0, 1, 0, 0], [1, 1])]
    wanted = (EVERY[:, 0] != 1) & (EVERY[:, 2] == 1)
    found = MIXTURE.only(list(map(jax.numpy.asarray, allowed))).log_mass() - MIXTURE.log_mass()
    assert found == pytest.approx(np.log(table() @ wanted), abs=1e-4)


@pytest.mark.parametrize("width", [4, 100])
def test_the_beam_finds_the_likeliest_combinations(width):
    beams, scores = jax.jit(Mixture.likeliest, static_argnums=1)(MIXTURE, width)
    rows = np.ravel_multi_index(tuple(np.moveaxis(beams, 2, 0)), SIZES)
    assert rows.shape == (6, min(width, len(EVERY)))
    assert np.exp(scores) == pytest.approx(np.take_along_axis(table(), rows, 1), abs=1e-5)
    assert rows[:, 0].tolist() == table().argmax(axis=1).tolist()
