"""Layers that start as PyTorch's do, since the papers' settings assume that."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray
from optax import softmax_cross_entropy_with_integer_labels as cross_entropy

from hidc_tce_jax.arrays import Number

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
    """Returns a linear layer whose weights and bias start uniform in +-1/sqrt(fan_in)."""
    bound = (fan_in or inputs) ** -0.5

    def uniform(key: Array, shape: Sequence[int], dtype: Any = jnp.float32, *_: Any) -> Array:
        return jax.random.uniform(key, shape, dtype, -bound, bound)

    initializer: Any = uniform
    return nnx.Linear(
        inputs, outputs, use_bias=bias, kernel_init=initializer, bias_init=initializer, rngs=rngs
    )


def multiply_in_bfloat16(network: nnx.Module) -> None:
    """Has its linear layers take bfloat16 and give float32, so that norms and losses keep that."""
    for _, layer in nnx.iter_modules(network):
        if isinstance(layer, nnx.Linear):
            layer.dtype, layer.preferred_element_type = jnp.bfloat16, jnp.float32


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

    def __init__(
        self,
        attribute_size: int,
        object_size: int,
        outputs: int,
        rngs: nnx.Rngs,
        *,
        bias: bool = True,
    ) -> None:
        fan_in = attribute_size + object_size
        self.attribute = linear(attribute_size, outputs, rngs, fan_in=fan_in, bias=bias)
        self.object = linear(object_size, outputs, rngs, fan_in=fan_in, bias=False)


class PairMLP(nnx.Module):
    """An MLP on an attribute's vector joined to an object's. Each has the width `sizes[0]`."""

    def __init__(
        self, sizes: Sequence[int], hidden: Activation, output: Activation, rngs: nnx.Rngs
    ) -> None:
        self.first = PairLinear(sizes[0], sizes[0], sizes[1], rngs)
        self.layers = nnx.List(linear(*pair, rngs) for pair in itertools.pairwise(sizes[1:]))
        self.hidden, self.output = hidden, output

    def __call__(
        self,
        attributes: Float[Array, "attributes inputs"],
        objects: Float[Array, "objects inputs"],
        pairs: Int[Array, "n 2"],
    ) -> Float[Array, "n outputs"]:
        x = self.first.attribute(attributes)[pairs[:, 0]] + self.first.object(objects)[pairs[:, 1]]
        for layer in self.layers:
            x = layer(ACTIVATIONS[self.hidden](x))
        return ACTIVATIONS[self.output](x)


class PartClassifiers(nnx.Module):
    """Two linear heads that name a pair embedding's attribute and object."""

    def __init__(self, size: int, attributes: int, objects: int, rngs: nnx.Rngs) -> None:
        self.attribute = linear(size, attributes, rngs)
        self.object = linear(size, objects, rngs)

    def loss(
        self, x: Float[Array, "n size"], attributes: Int[Array, " n"], objects: Int[Array, " n"]
    ) -> Float[Array, " n"]:
        return cross_entropy(self.attribute(x), attributes) + cross_entropy(self.object(x), objects)


class DropoutMLP(nnx.Module):
    """Linear layers with LayerNorm, ReLU and dropout between them."""

    def __init__(self, sizes: Sequence[int], rngs: nnx.Rngs) -> None:
        self.layers = nnx.List(linear(*pair, rngs) for pair in itertools.pairwise(sizes))
        self.norms = nnx.List(nnx.LayerNorm(size, epsilon=1e-5, rngs=rngs) for size in sizes[1:-1])

    def __call__(
        self,
        x: Float[Array, "n inputs"],
        rate: Number = 0.0,
        key: PRNGKeyArray | None = None,
        input_rate: Number | None = None,
    ) -> Float[Array, "n outputs"]:
        if key is not None and input_rate is not None:
            # A random byte for each input is far quicker than a float. It rounds the rate down.
            lowest = jnp.floor(256 * input_rate)
            is_kept = jax.random.bits(jax.random.fold_in(key, 1), x.shape, jnp.uint8) >= lowest
            x = x * is_kept * (256 / (256 - lowest))
        *hidden, last = self.layers
        for layer, norm, layer_key in zip(hidden, self.norms, keys(key, len(hidden)), strict=True):
            x = dropout(jax.nn.relu(norm(layer(x))), rate, layer_key)
        return last(x)


def batch_norm(
    size: int, rngs: nnx.Rngs, momentum: float = 0.9, *, bias: bool = True
) -> nnx.BatchNorm:
    """Returns a BatchNorm with PyTorch's epsilon. Flax's momentum is one minus PyTorch's."""
    return nnx.BatchNorm(size, momentum=momentum, epsilon=1e-5, use_bias=bias, rngs=rngs)


def dropout(
    x: Float[Array, "*shape"], rate: Number, key: PRNGKeyArray | None
) -> Float[Array, "*shape"]:
    """Applies dropout if there is a key. Unlike Flax's layer, it takes a traced rate."""
    return x if key is None else x * jax.random.bernoulli(key, 1 - rate, x.shape) / (1 - rate)


def keys(key: PRNGKeyArray | None, count: int) -> list[PRNGKeyArray | None]:
    """Splits a dropout key, or passes its absence on."""
    return [None] * count if key is None else list(jax.random.split(key, count))
