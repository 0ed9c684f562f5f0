"""The text tower of CLIP or SigLIP. It starts from embeddings, so that a prompt can be learnt."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from feature_extraction.backbones.transformer import TransformerConfig, blocks, layer_norm


class TextTransformer(nnx.Module):
    def __init__(self, config: TransformerConfig, length: int, rngs: nnx.Rngs) -> None:
        self.config = config
        self.positions = nnx.Param(jnp.zeros((1, length, config.width)))
        self.blocks = blocks(config, rngs)
        self.last_norm = layer_norm(config, rngs)
        self.projection = nnx.Linear(
            config.width, config.projection, use_bias=not config.is_causal, rngs=rngs
        )

    def __call__(
        self, embeddings: Float[Array, "texts tokens width"], ends: Int[Array, " texts"]
    ) -> Float[Array, "texts size"]:
        """`ends` has the place of each text's end token."""
        x = embeddings + self.positions[:, : embeddings.shape[1]]
        *first, last = self.blocks
        for block in first:
            x = block(x)
        if self.config.is_causal:
            pooled = last(x)[jnp.arange(len(x)), ends]
        else:  # SigLIP keeps the last token alone.
            y = last.norm1(x)
            pooled = last.with_mlp(x[:, -1:] + last.attend(y[:, -1:], y))[:, 0]
        return self.projection(self.last_norm(pooled))
