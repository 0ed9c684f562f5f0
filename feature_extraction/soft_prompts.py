"""A frozen text tower for prompts whose words are vectors, so that they can be learnt."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

# More than this are taken in blocks, which are computed again for the gradient. A token keeps
# about half a megabyte for it in a base model.
_MOST_TOKENS = 8192


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PromptReader:
    """A tree of arrays, which a compiled program takes as an argument."""

    graph: Any = dataclasses.field(metadata={"static": True})
    state: Any
    start: Float[Array, "_ width"]  # CLIP's start token. SigLIP has none.
    end: Float[Array, "_ width"]  # The end token, and more than enough padding.
    scale: Float[Array, ""]

    def __call__(self, words: Float[Array, "prompts words width"]) -> Float[Array, "prompts size"]:
        """As long as the model's scale, so that a unit feature's product is a logit."""
        tower = nnx.merge(self.graph, self.state)
        last = len(self.start) + words.shape[1]
        # Where a token sees only those before it, padding changes nothing.
        length = last + 1 if tower.config.is_causal else tower.positions.shape[1]

        def read(own: Float[Array, "words width"]) -> Float[Array, " size"]:
            tokens = jnp.concatenate([self.start, own, self.end])[None, :length]
            vector = tower(tokens, jnp.array([last]))[0]
            return self.scale * vector / jnp.linalg.norm(vector)

        blocks = -(-len(words) * length // _MOST_TOKENS)
        if blocks == 1:
            return jax.vmap(read)(words)
        rows = jnp.arange(blocks * -(-len(words) // blocks)).reshape(blocks, -1) % len(words)
        vectors = jax.lax.map(jax.checkpoint(jax.vmap(read)), words[rows])
        return vectors.reshape(rows.size, -1)[: len(words)]
