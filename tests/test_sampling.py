import jax
import jax.numpy as jnp
import numpy as np

from hidc_tce_jax import sampling

KEY = jax.random.key(0)


def assert_uniform_over(drawn, allowed):
    values, counts = np.unique(drawn, return_counts=True)
    assert values.tolist() == list(allowed)
    expected = len(drawn) / len(values)
    assert np.abs(counts - expected).max() <= 5 * expected**0.5


def test_an_epoch_has_every_row_once():
    rows, mask = sampling.shuffled_batches(KEY, 10, 4)
    assert rows.shape == (3, 4)
    assert sorted(rows[mask].tolist()) == list(range(10)) != rows[mask].tolist()
    assert rows.max() < 10


def test_other_than():
    assert_uniform_over(sampling.other_than(KEY, jnp.full(4000, 2), 5), [0, 1, 3, 4])


def test_distinct_pairs():
    first, second = sampling.distinct_pairs(KEY, 6000, 3)
    assert_uniform_over(3 * first + second, [1, 2, 3, 5, 6, 7])


def test_disjoint_pairs_differ_in_both_parts():
    pairs = np.argwhere(np.random.RandomState(0).rand(5, 6) < 0.5)
    draw = jax.jit(sampling.disjoint_pair_sampler(pairs))
    for row, (a, o) in enumerate(pairs):
        allowed = [other for other, (b, p) in enumerate(pairs) if a != b and o != p]
        assert_uniform_over(draw(KEY, jnp.full(4000, row)), allowed)


def test_a_pair_that_shares_a_part_with_all_gets_any_other():
    draw = sampling.disjoint_pair_sampler(np.array([[0, 0], [0, 1], [1, 0]]))
    assert_uniform_over(draw(KEY, jnp.full(1000, 0)), [1, 2])
    assert_uniform_over(draw(KEY, jnp.full(1000, 1)), [2])


def test_another_attribute_of_the_same_object_is_drawn_evenly_or_else_any_other():
    pairs = np.array([[0, 0], [1, 0], [3, 0], [2, 1]])
    draw = sampling.other_attribute_sampler(pairs, 4)
    for row, allowed in enumerate([(1, 3), (0, 3), (0, 1), (0, 1, 3)]):
        shares = np.bincount(draw(jax.random.key(0), jnp.full(6000, row)), minlength=4) / 6000
        assert tuple(np.flatnonzero(shares)) == allowed
        np.testing.assert_allclose(shares[list(allowed)], 1 / len(allowed), atol=0.03)
