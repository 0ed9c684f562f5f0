"""Layers that start as PyTorch's do, since the papers' settings assume that."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

Activation = Literal["none", "relu", "leaky_relu", "tanh"]
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "none": lambda x: x,
    "relu": jax.nn.relu,
    "leaky_relu": lambda x: jax.nn.leaky_relu(x, 0.1),
    "tanh": jnp.tanh,
}


class Constant(nnx.Variable):
    """An array that is saved with a model and never trained."""


def linear(
    inputs: int, outputs: int, rngs: nnx.Rngs, *, fan_in: int | None = None, bias: bool = True
) -> nnx.Linear:
    """Weights and bias are uniform in +-1/sqrt(fan_in)."""
    bound = (fan_in or inputs) ** -0.5

    def uniform(key: Array, shape: Sequence[int], dtype: Any = jnp.float32, *_: Any) -> Array:
        return jax.random.uniform(key, shape, dtype, -bound, bound)

    initializer: Any = uniform
    return nnx.Linear(
        inputs, outputs, use_bias=bias, kernel_init=initializer, bias_init=initializer, rngs=rngs
    )


class MLP(nnx.Module):
    """Linear layers with ReLUs between them, and a chosen activation at the end."""

    def __init__(self, sizes: Sequence[int], activation: Activation, rngs: nnx.Rngs) -> None:
        self.layers = nnx.List(linear(*pair, rngs) for pair in itertools.pairwise(sizes))
        self.activation = activation

    def __call__(self, x: Float[Array, "n inputs"]) -> Float[Array, "n outputs"]:
        for position, layer in enumerate(self.layers):
            x = layer(jax.nn.relu(x) if position else x)
        return ACTIVATIONS[self.activation](x)


class PairLinear(nnx.Module):
    """A linear layer on a concatenation, in halves: W [a; o] + b = attribute(a) + object(o).

    Each half can then be applied once to a whole table, instead of once for each pair.
    """

    def __init__(self, attribute_size: int, object_size: int, outputs: int, rngs: nnx.Rngs) -> None:
        fan_in = attribute_size + object_size
        self.attribute = linear(attribute_size, outputs, rngs, fan_in=fan_in)
        self.object = linear(object_size, outputs, rngs, fan_in=fan_in, bias=False)
