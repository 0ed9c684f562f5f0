"""Which way a loss takes depends on the sizes. The transcriptions check a batch of four."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hidc_tce_jax import losses

from .transcription import BATCH, build


def test_a_large_batch_of_attr_as_op_gives_what_its_parts_do():
    model, weights, draws = build("attr_as_op.py")
    operators = jax.random.normal(jax.random.key(0), weights.params["operators"].shape)

    def loss(params, batch, draws):
        terms = model.bind(weights._replace(params=params)).loss(batch, draws).terms
        return sum(term.mean() for term in terms.values())

    params, both = weights.params | {"operators": operators}, jax.jit(jax.value_and_grad(loss))
    repeated = jax.tree.map(lambda x: jnp.concatenate([x] * 8), (BATCH, draws))
    results = map(jax.tree.leaves, (both(params, *repeated), both(params, BATCH, draws)))
    for found, expected in zip(*results, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("rows", [5, 500])
def test_distances_to_a_short_and_a_long_table(rows):
    random = np.random.RandomState(0)
    x, table = jnp.float32(random.randn(4, 6)), jnp.float32(random.randn(rows, 6))
    wanted = jnp.array(random.randint(0, rows, (2, 4)))
    expected = np.linalg.norm(x[None] - table[wanted], axis=2)
    np.testing.assert_allclose(losses.distances_to_rows(x, table, *wanted), expected, rtol=1e-5)


def test_a_point_almost_on_its_row_is_pulled_no_harder_than_any_other():
    random = np.random.RandomState(0)
    table = jnp.float32(random.randn(90, 300))
    x = table + jnp.float32(1e-4 * random.randn(90, 300))
    pull = jax.grad(lambda x: losses.distances_to_rows(x, table, jnp.arange(90))[0].sum())(x)
    assert np.linalg.norm(pull, axis=1).max() <= 1
