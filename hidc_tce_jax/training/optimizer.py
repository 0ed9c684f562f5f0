"""Adam, AdamW and SGD as PyTorch has them, with a learning rate for each parameter group."""

import dataclasses
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Int

from feature_extraction.common.errors import InputError, suggest
from hidc_tce_jax.arrays import Number
from hidc_tce_jax.settings import OptimizerSettings


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Optimizer:
    """The settings as scalar arrays, so that one compiled program serves all their values."""

    kind: str = dataclasses.field(metadata={"static": True})
    rates: dict[str, Any]
    weight_decay: Any
    momentum: Any
    rate_decay: Any
    rate_decay_epochs: Any

    @classmethod
    def create(cls, settings: OptimizerSettings, groups: Collection[str]) -> "Optimizer":
        for group, rate in settings.group_rates.items():
            key = f"config.optimizer.group_rates.{group}"
            if group not in groups:
                hint = suggest(group, groups) if groups else "It learns nothing by gradient."
                raise InputError(f"{key} names no part of this model. {hint}")
            if rate < 0:
                raise InputError(f"{key} must be at least 0, not {rate}.")
        rates = {group: settings.group_rates.get(group, settings.learning_rate) for group in groups}
        return cls(
            settings.kind,
            jax.tree.map(jnp.float32, rates),
            jnp.float32(settings.weight_decay),
            jnp.float32(settings.momentum),
            jnp.float32(settings.rate_decay),
            jnp.int32(settings.rate_decay_epochs),
        )

    def init(self, params: dict[str, Any]) -> Any:
        return self._direction().init(params)

    def step(
        self,
        params: dict[str, Any],
        gradients: dict[str, Any],
        state: Any,
        epoch: Int[Array, ""],
        factor: Number = 1.0,
    ) -> tuple[dict[str, Any], Any]:
        directions, state = self._direction().update(gradients, state, params)
        factor = factor * self.rate_decay ** (epoch // self.rate_decay_epochs)
        updates = {
            group: optax.tree.scale(-factor * self.rates[group], direction)
            for group, direction in directions.items()
        }
        return optax.apply_updates(params, updates), state

    def _direction(self) -> optax.GradientTransformation:
        rule = optax.trace(self.momentum) if self.kind == "sgd" else optax.scale_by_adam()
        steps = [("decay", optax.add_decayed_weights(self.weight_decay)), (self.kind, rule)]
        # PyTorch's Adam adds the weight decay to the gradient, and AdamW to the update.
        return optax.named_chain(*(steps[::-1] if self.kind == "adamw" else steps))
