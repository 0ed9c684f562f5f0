"""Adapters and LoRA: small additions to a transformer's block that at first change nothing."""

from typing import Any

import jax
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

_SCALE, _DROPOUT = 0.1, 0.1  # Troika and TOMCAT use these values.
# PyTorch initialises a linear layer so.
_UNIFORM: Any = nnx.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


class Adapter(nnx.Module):
    """A bottleneck beside a block's attention or MLP (Chen et al., "AdaptFormer", 2022)."""

    def __init__(self, width: int, size: int, rngs: nnx.Rngs) -> None:
        self.down = nnx.Linear(width, size, kernel_init=_UNIFORM, rngs=rngs)
        self.up = nnx.Linear(size, width, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(
        self, x: Float[Array, "*tokens width"], key: PRNGKeyArray | None
    ) -> Float[Array, "*tokens width"]:
        hidden = jax.nn.relu(self.down(x))
        if key is not None:
            hidden *= jax.random.bernoulli(key, 1 - _DROPOUT, hidden.shape) / (1 - _DROPOUT)
        return _SCALE * self.up(hidden)


def adapters(width: int, size: int, rngs: nnx.Rngs) -> Any:
    """Returns one adapter for the attention and one for the MLP."""
    return nnx.List(Adapter(width, size, rngs) for _ in range(2))


def lora(width: int, rank: int, rngs: nnx.Rngs) -> Any:
    """Returns one low-rank update for the queries and one for the values (Hu et al., 2022)."""
    return nnx.List(nnx.LoRA(width, rank, width, rngs=rngs) for _ in range(2))


# Each key is the attribute of a block that holds the addition.
ADDITIONS = {"adapters": adapters, "lora": lora}
