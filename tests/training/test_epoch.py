import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from hidc_tce_jax.methods.contract import Loss, Method
from hidc_tce_jax.settings import OptimizerSettings
from hidc_tce_jax.training.epoch import TrainData, Trainer
from hidc_tce_jax.training.models import Model
from hidc_tce_jax.training.optimizer import make_optimizer
from hidc_tce_jax.training.run_folder import check_settings

from ..methods.transcription import TASK

DATA = TrainData(jnp.arange(70.0).reshape(10, 7) / 70, jnp.arange(10) % 8)


class Probe(Method):
    """A method named by its dotted path, which reports what the trainer hands it."""

    @dataclasses.dataclass(frozen=True)
    class Settings:
        pass

    def __init__(self, settings, task, rngs):
        self.weight = nnx.Param(rngs.normal(()))
        self.examples = nnx.BatchStat(jnp.zeros(()))

    def sampler(self, task):
        return lambda key, batch: jax.random.uniform(key)

    def loss(self, batch, draws):
        self.examples[...] += batch.mask.sum()
        statistics = {"feature": batch.features[:, 0], "object": batch.objects, "draw": draws}
        return Loss({"square": self.weight[...] ** 2}, statistics)

    def embed_images(self, features):
        return features

    def embed_pairs(self, pairs):
        return pairs


def trainer(method, vectorise=None, **model):
    settings = check_settings({"method": method, "model": model, "train": {"batch_size": 4}})
    return Trainer(Model(settings, TASK), settings, vectorise)


def test_each_example_counts_once_and_each_seed_and_epoch_draws_anew():
    probe, seeds = trainer(__name__), jnp.array([0, 1])
    state, first, _ = probe.run_epoch(probe.start(seeds), seeds, jnp.int32(0), DATA)
    state, second, _ = probe.run_epoch(state, seeds, jnp.int32(1), DATA)
    assert state.weights.buffers["examples"].tolist() == [20, 20]
    np.testing.assert_allclose(first["feature"], DATA.features[:, 0].mean(), rtol=1e-6)
    np.testing.assert_allclose(
        first["object"], TASK.seen_pairs[DATA.seen_rows, 1].mean(), rtol=1e-6
    )
    assert len({*first["draw"].tolist(), *second["draw"].tolist()}) == 4


@pytest.mark.parametrize("method", ["hidc", "tce"])
def test_seeds_side_by_side_equal_seeds_in_turn_with_no_host_transfer(method):
    seeds, epoch, results = jnp.array([3, 4]), jnp.int32(0), []
    for vectorise in (False, True):
        own = trainer(method, vectorise, size=6)
        state = own.start(seeds)
        compiled = own.run_epoch.lower(state, seeds, epoch, DATA).compile()
        assert "callback" not in compiled.as_text()
        with jax.transfer_guard("disallow"):
            results.append(compiled(state, seeds, epoch, DATA)[1])
    assert results[0]["loss"][0] != results[0]["loss"][1]
    for name, values in results[0].items():
        np.testing.assert_allclose(results[1][name], values, rtol=1e-2, atol=1e-4)


def test_the_optimizer_is_pytorchs_adam_with_a_rate_for_each_group():
    optimizer = make_optimizer(OptimizerSettings(0.1, 0.5, {"slow": 0.001}))
    params = {"fast": {"kernel": jnp.array(2.0)}, "slow": jnp.array(2.0)}
    state = optimizer.init(params)
    expected, moments = np.array([2.0, 2.0]), np.zeros((2, 2))
    for step, gradient in enumerate([-3.0, 0.2, -1.5], start=1):
        updates, state = optimizer.update(
            jax.tree.map(lambda _, g=gradient: g, params), state, params
        )
        params = jax.tree.map(jnp.add, params, updates)
        decayed = gradient + 0.5 * expected
        moments = [0.9 * moments[0] + 0.1 * decayed, 0.999 * moments[1] + 0.001 * decayed**2]
        direction = moments[0] / (1 - 0.9**step) / (np.sqrt(moments[1] / (1 - 0.999**step)) + 1e-8)
        expected = expected - np.array([0.1, 0.001]) * direction
    np.testing.assert_allclose(jax.tree.leaves(params), expected, rtol=1e-5)
