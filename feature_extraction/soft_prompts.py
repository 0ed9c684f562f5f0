"""A frozen text tower for prompts whose words are vectors, so that they can be learnt."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

# More tokens than this are taken in blocks, which are computed again for the gradient. In a base
# model, a token otherwise keeps about half a megabyte for it.
_MOST_TOKENS = 8192


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PromptReader:
    """A text tower as a tree of arrays, which a compiled program can take as an argument."""

    tower: Any
    start: Float[Array, "_ width"]  # CLIP has a start token, and SigLIP has none.
    end: Float[Array, "_ width"]  # The end token is followed by more than enough padding.
    scale: Float[Array, ""]

    def __call__(self, words: Float[Array, "prompts words width"]) -> Float[Array, "prompts size"]:
        """Returns vectors of length `scale`, whose product with unit features is a logit."""
        end_position = len(self.start) + words.shape[1]
        # Where a token sees only those before it, padding changes nothing.
        length = end_position + 1 if self.tower.config.is_causal else self.tower.length

        def read(prompt: Float[Array, "words width"]) -> Float[Array, " size"]:
            tokens = jnp.concatenate([self.start, prompt, self.end])[None, :length]
            vector = self.tower(tokens, jnp.array([end_position]))[0]
            return self.scale * vector / jnp.linalg.norm(vector)

        blocks = math.ceil(len(words) * length / _MOST_TOKENS)
        if blocks == 1:
            return jax.vmap(read)(words)
        # The first prompts fill up the last block, so that the tower is compiled for one size.
        rows = jnp.arange(blocks * math.ceil(len(words) / blocks)).reshape(blocks, -1) % len(words)
        vectors = jax.lax.map(jax.checkpoint(jax.vmap(read)), words[rows])
        return vectors.reshape(rows.size, -1)[: len(words)]
