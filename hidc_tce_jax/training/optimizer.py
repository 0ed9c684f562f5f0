"""Adam as the papers used it, with a learning rate for each parameter group."""

from collections.abc import Collection
from typing import Any

import jax
import optax

from feature_extraction.errors import InputError, suggest
from hidc_tce_jax.settings import OptimizerSettings


def check_groups(settings: OptimizerSettings, groups: Collection[str]) -> None:
    for group, rate in settings.group_rates.items():
        key = f"config.optimizer.group_rates.{group}"
        if group not in groups:
            raise InputError(f"{key} names no part of this model. {suggest(group, groups)}")
        if rate < 0:
            raise InputError(f"{key} must be at least 0, not {rate}.")


def make_optimizer(settings: OptimizerSettings) -> optax.GradientTransformation:
    def descend(updates: dict[str, Any], _: Any) -> dict[str, Any]:
        def scale(path: tuple, update: jax.Array) -> jax.Array:
            return -settings.group_rates.get(path[0].key, settings.learning_rate) * update

        return jax.tree.map_with_path(scale, updates)

    # PyTorch's weight decay is added to the gradient, before Adam. It is not AdamW.
    return optax.named_chain(
        ("decay", optax.add_decayed_weights(settings.weight_decay)),
        ("adam", optax.scale_by_adam()),
        ("rates", optax.stateless(descend)),
    )
