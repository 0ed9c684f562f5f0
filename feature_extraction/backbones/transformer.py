"""A vision transformer (Dosovitskiy et al., 2021) for inference: ViT, DINOv2 or CLIP's tower."""

import dataclasses
import functools
from collections.abc import Callable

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


def _norm(config: TransformerConfig, rngs: nnx.Rngs) -> nnx.LayerNorm:
    # The fast variance loses digits on the few tokens that are hundreds of times larger.
    return nnx.LayerNorm(config.width, epsilon=config.epsilon, use_fast_variance=False, rngs=rngs)


class Block(nnx.Module):
    def __init__(self, config: TransformerConfig, rngs: nnx.Rngs) -> None:
        self.config, width = config, config.width
        self.norm1, self.norm2 = _norm(config, rngs), _norm(config, rngs)
        self.query, self.key, self.value, self.out = (
            nnx.Linear(width, width, rngs=rngs) for _ in range(4)
        )
        self.fc1 = nnx.Linear(width, config.hidden, rngs=rngs)
        self.fc2 = nnx.Linear(config.hidden, width, rngs=rngs)

    def __call__(self, x: Float[Array, "batch tokens c"]) -> Float[Array, "batch tokens c"]:
        y = self.norm1(x)
        query, key, value = (
            layer(y).reshape(*x.shape[:2], self.config.heads, -1)
            for layer in (self.query, self.key, self.value)
        )
        x += self.out(jax.nn.dot_product_attention(query, key, value).reshape(x.shape))
        return x + self.fc2(ACTIVATIONS[self.config.activation](self.fc1(self.norm2(x))))


class VisionTransformer(nnx.Module):
    def __init__(self, config: TransformerConfig, rngs: nnx.Rngs) -> None:
        self.config, width, patch = config, config.width, (config.patch, config.patch)
        self.patches = nnx.Conv(3, width, patch, patch, padding="VALID", rngs=rngs)
        self.class_token = nnx.Param(jnp.zeros((1, 1, width)))
        self.positions = nnx.Param(jnp.zeros((1, 1 + config.side**2, width)))
        self.first_norm = _norm(config, rngs) if config.norm_first else None
        self.blocks = nnx.List(Block(config, rngs) for _ in range(config.depth))
        self.last_norm = _norm(config, rngs)
        self.projection = (
            nnx.Linear(width, config.projection, use_bias=False, rngs=rngs)
            if config.projection
            else None
        )

    def __call__(self, images: Float[Array, "batch h w 3"]) -> Outputs:
        grid = self.patches(images)
        batch, width = grid.shape[0], self.config.width  # `len` refuses an export's free size.
        first = jnp.broadcast_to(self.class_token[...], (batch, 1, width))
        x = jnp.concatenate([first, grid.reshape(batch, -1, width)], axis=1)
        x += self.positions[...]
        if self.first_norm is not None:
            x = self.first_norm(x)
        states = []
        for block in self.blocks:
            states.append(x := block(x))
        # A stage is a quarter of the blocks. Unnormalised, the largest tokens would rule its mean.
        ends = (states[(len(states) * number - 1) // 4][:, 1:] for number in (1, 2, 3, 4))
        centred = (end - end.mean(axis=-1, keepdims=True) for end in ends)
        maps = [jax.nn.standardize(end).reshape(grid.shape) for end in centred]
        summary = self.last_norm(x[:, 0])
        return Outputs(maps, summary if self.projection is None else self.projection(summary))
