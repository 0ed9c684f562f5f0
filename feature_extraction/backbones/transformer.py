"""A vision transformer (Dosovitskiy et al., 2021) for inference: ViT, DINOv2, CLIP or SigLIP."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from feature_extraction.backbones.outputs import Outputs

# By their names in a Transformers config.
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
}


@dataclasses.dataclass(frozen=True)
class TransformerConfig:
    width: int
    depth: int
    hidden: int
    patch: int
    side: int  # In patches.
    heads: int
    epsilon: float
    activation: str
    # CLIP normalises before the first block too, and may project its class token to this size.
    norm_first: bool = False
    projection: int = 0
    has_class_token: bool = True  # Without one, a learnt query pools the patches.
    is_causal: bool = False


def layer_norm(config: TransformerConfig, rngs: nnx.Rngs) -> nnx.LayerNorm:
    # The fast variance loses digits on the few tokens that are hundreds of times larger.
    return nnx.LayerNorm(config.width, epsilon=config.epsilon, use_fast_variance=False, rngs=rngs)


class Block(nnx.Module):
    def __init__(self, config: TransformerConfig, rngs: nnx.Rngs) -> None:
        self.config, width = config, config.width
        self.norm1, self.norm2 = layer_norm(config, rngs), layer_norm(config, rngs)
        self.query, self.key, self.value, self.out = (
            nnx.Linear(width, width, rngs=rngs) for _ in range(4)
        )
        self.fc1 = nnx.Linear(width, config.hidden, rngs=rngs)
        self.fc2 = nnx.Linear(config.hidden, width, rngs=rngs)

    @jax.jit  # So that a tower's blocks are traced once, not each.
    def __call__(self, x: Float[Array, "batch tokens c"]) -> Float[Array, "batch tokens c"]:
        y = self.norm1(x)
        return self.with_mlp(x + self.attend(y, y))

    def attend(
        self, asking: Float[Array, "batch queries c"], x: Float[Array, "batch tokens c"]
    ) -> Float[Array, "batch queries c"]:
        query, key, value = (
            layer(y).reshape(*y.shape[:2], self.config.heads, -1)
            for layer, y in ((self.query, asking), (self.key, x), (self.value, x))
        )
        mixed = jax.nn.dot_product_attention(query, key, value, is_causal=self.config.is_causal)
        return self.out(mixed.reshape(asking.shape))

    def with_mlp(self, x: Float[Array, "batch tokens c"]) -> Float[Array, "batch tokens c"]:
        return x + self.fc2(ACTIVATIONS[self.config.activation](self.fc1(self.norm2(x))))


def blocks(config: TransformerConfig, rngs: nnx.Rngs) -> Any:
    """Copies of one, since their weights are loaded anyway and tracing each start takes seconds."""
    first = Block(config, rngs)
    return nnx.List(nnx.clone(first) for _ in range(config.depth))


class VisionTransformer(nnx.Module):
    def __init__(self, config: TransformerConfig, rngs: nnx.Rngs) -> None:
        self.config, width, patch = config, config.width, (config.patch, config.patch)
        self.patches = nnx.Conv(3, width, patch, patch, padding="VALID", rngs=rngs)
        self.class_token = nnx.Param(jnp.zeros((1, 1, width)))  # Or the pooling block's query.
        self.positions = nnx.Param(jnp.zeros((1, config.has_class_token + config.side**2, width)))
        self.first_norm = layer_norm(config, rngs) if config.norm_first else None
        self.blocks = blocks(config, rngs)
        self.last_norm = layer_norm(config, rngs) if config.has_class_token else None
        self.pooling = None if config.has_class_token else Block(config, rngs)
        self.projection = (
            nnx.Linear(width, config.projection, use_bias=False, rngs=rngs)
            if config.projection
            else None
        )

    def __call__(self, images: Float[Array, "batch h w 3"]) -> Outputs:
        grid = self.patches(images)
        batch, width = grid.shape[0], self.config.width  # `len` refuses an export's free size.
        first = jnp.broadcast_to(self.class_token[...], (batch, 1, width))
        x, start = grid.reshape(batch, -1, width), int(self.config.has_class_token)
        x = (jnp.concatenate([first, x], axis=1) if start else x) + self.positions[...]
        if self.first_norm is not None:
            x = self.first_norm(x)
        states = []
        for block in self.blocks:
            states.append(x := block(x))
        # A stage is a quarter of the blocks. Unnormalised, the largest tokens would rule its mean.
        ends = (states[(len(states) * number - 1) // 4][:, start:] for number in (1, 2, 3, 4))
        centred = (end - end.mean(axis=-1, keepdims=True) for end in ends)
        maps = [jax.nn.standardize(end).reshape(grid.shape) for end in centred]
        if self.last_norm is not None:
            summary = self.last_norm(x[:, 0])
        else:
            assert self.pooling is not None
            summary = self.pooling.with_mlp(self.pooling.attend(first, self.pooling.norm1(x)))[:, 0]
        return Outputs(maps, summary if self.projection is None else self.projection(summary))
