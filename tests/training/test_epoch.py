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
from hidc_tce_jax.training.optimizer import Optimizer
from hidc_tce_jax.training.run_folder import check_settings

from ..methods.transcription import TASK, small_config

DATA = TrainData(jnp.arange(70.0).reshape(10, 7) / 70, jnp.arange(10) % 8)
ZERO, TWO = jnp.int32(0), jnp.int32(2)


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


def trainer(name, **train):
    config = {"method": name, "train": {}} if "." in name else small_config(f"{name}.py").to_dict()
    config["train"] |= {"batch_size": 4, "validate_every": 3, **train}
    settings = check_settings(config)
    return Trainer.create(Model.create(settings, TASK), settings)


def test_each_example_counts_once_and_each_seed_and_epoch_draws_anew():
    probe, seeds = trainer(__name__), jnp.array([0, 1])
    state, done, logs = probe.run_epochs(probe.start(seeds, {}), seeds, ZERO, TWO, DATA)
    assert done == 2
    assert state.weights.buffers["examples"].tolist() == [20, 20]
    np.testing.assert_allclose(logs["feature"][:2], DATA.features[:, 0].mean(), rtol=1e-6)
    objects = TASK.seen_pairs[DATA.seen_rows, 1]
    np.testing.assert_allclose(logs["object"][:2], objects.mean(), rtol=1e-6)
    assert len(np.unique(logs["draw"][:2])) == 4


@pytest.mark.parametrize("method", ["hidc", "tce"])
def test_epochs_take_the_state_over_and_need_no_host_transfer(method):
    seeds, own = jnp.array([3, 4]), trainer(method)
    state = own.start(seeds, {})
    compiled = Trainer.run_epochs.lower(own, state, seeds, ZERO, TWO, DATA).compile()
    assert "callback" not in compiled.as_text()
    with jax.transfer_guard("disallow"):
        _, _, logs = compiled(own, state, seeds, ZERO, TWO, DATA)
    assert len(np.unique(logs["loss"][:2])) == 4
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(state))


@pytest.mark.parametrize(("method", "precision"), [("hidc", "bfloat16"), ("tce", "float32")])
def test_training_lowers_for_gpu_and_tpu(method, precision):
    seeds, own = jnp.array([3, 4]), trainer(method, precision=precision, seed_mode="together")
    call = jax.jit(lambda state, data: own.run_epochs(state, seeds, ZERO, TWO, data))
    exported = jax.export.export(call, platforms=["cuda", "tpu"])(own.outline(seeds), DATA)
    assert exported.platforms == ("cuda", "tpu")
    text = exported.mlir_module()
    assert "custom_call" not in text  # No kernel that only a CPU has.
    products = [line for line in text.splitlines() if "dot_general" in line and " = stable" in line]
    rounded = [line for line in products if "lhs_precision_type = bf16" in line]
    assert bool(rounded) == (precision == "bfloat16")
    assert all("HIGHEST" in line for line in set(products) - set(rounded))


def test_bfloat16_rounds_the_products_and_keeps_the_weights_in_float32():
    def train(precision):
        seeds, own = jnp.array([0]), trainer("tce", precision=precision)
        state, _, logs = own.run_epochs(own.start(seeds, {}), seeds, ZERO, TWO, DATA)
        assert {leaf.dtype.name for leaf in jax.tree.leaves(state.weights)} == {"float32"}
        return logs["loss"][0, 0]

    assert 1e-6 < abs(train("bfloat16") / train("float32") - 1) < 1e-2


@pytest.mark.parametrize("kind", ["adam", "sgd"])
def test_the_optimizers_are_pytorchs_with_a_decaying_rate_for_each_group(kind):
    settings = OptimizerSettings(0.1, 0.5, {"slow": 0.001}, kind, 0.8, 0.25, 2)
    params = {"fast": {"kernel": jnp.array(2.0)}, "slow": jnp.array(2.0)}
    optimizer = Optimizer.create(settings, params)
    state = optimizer.init(params)
    expected, mean, square, velocity = np.array([2.0, 2.0]), 0, 0, 0
    for step, (gradient, factor) in enumerate([(-3.0, 1), (0.2, 1), (-1.5, 0.25)], start=1):
        gradients = jax.tree.map(lambda _, g=gradient: jnp.array(g), params)
        params, state = optimizer.step(params, gradients, state, jnp.int32(step - 1))
        decayed = gradient + 0.5 * expected
        mean, square = 0.9 * mean + 0.1 * decayed, 0.999 * square + 0.001 * decayed**2
        adam = mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
        velocity = 0.8 * velocity + decayed
        expected = (
            expected - factor * np.array([0.1, 0.001]) * {"adam": adam, "sgd": velocity}[kind]
        )
    np.testing.assert_allclose(jax.tree.leaves(params), expected, rtol=1e-5)
