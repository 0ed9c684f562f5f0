import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hidc_tce_jax.arrays import embed_rows, in_blocks
from hidc_tce_jax.layers import dropout


@pytest.mark.parametrize(("count", "most_rows"), [(7, 1), (7, 2), (8, 4), (7, 8)])
def test_blocks_give_the_whole_result(count, most_rows):
    def function(rows):
        assert len(rows["x"]) <= most_rows
        return rows["x"] * rows["y"][:, None]

    x, y = jnp.arange(3.0 * count).reshape(count, 3), jnp.arange(count)
    found = in_blocks(function, {"x": x, "y": y}, 2**21 // most_rows)
    np.testing.assert_array_equal(found, x * y[:, None])


@pytest.mark.parametrize(("shape", "embedded"), [((2, 2), 4), ((2, 9), 5)])
def test_the_shorter_of_the_table_and_the_batch_is_embedded(shape, embedded):
    def embed(pairs):
        assert len(pairs) == embedded
        return 2.0 * pairs

    table, wanted = jnp.arange(10).reshape(5, 2), np.random.RandomState(0).randint(0, 5, shape)
    np.testing.assert_array_equal(embed_rows(embed, table, jnp.asarray(wanted)), 2 * table[wanted])


def test_dropout_drops_its_share_and_keeps_the_mean():
    dropped = dropout(jnp.ones(20000), 0.3, jax.random.key(0))
    assert (dropped == 0).mean() == pytest.approx(0.3, abs=0.02)
    assert dropped.mean() == pytest.approx(1, abs=0.02)
