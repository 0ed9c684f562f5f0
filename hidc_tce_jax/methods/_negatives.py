"""Negatives among the seen pairs, drawn alike or by how often training shows them.

A frequent pair is the positive so often that it comes to outscore the rare and the unseen ones.
Making it the negative more often too takes some of that lead back.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from hidc_tce_jax import sampling
from hidc_tce_jax.layers import Constant
from hidc_tce_jax.methods.contract import Batch, Examples, Method, Task


class MethodWithNegatives(Method):
    """Its settings have `negatives`, which may be "root_frequency", and `frequency_root`."""

    def __init__(self, settings: Any, task: Task) -> None:
        self.settings, self.num_seen = settings, len(task.seen_pairs)
        if settings.negatives == "root_frequency":
            self.negative_odds = Constant(jnp.ones(self.num_seen))

    @classmethod
    def fit(cls, settings: Any, task: Task, examples: Examples) -> dict[str, np.ndarray]:
        if settings.negatives != "root_frequency":
            return {}
        counts = np.bincount(examples.seen_rows, minlength=len(task.seen_pairs))
        odds = np.maximum(counts, 1) ** (1 / settings.frequency_root)
        return {"negative_odds": odds.astype(np.float32)}

    def seen_odds(self) -> Float[Array, " seen"]:
        """Returns numbers in proportion to which the seen pairs are drawn."""
        by_frequency = self.settings.negatives == "root_frequency"
        return self.negative_odds[...] if by_frequency else jnp.ones(self.num_seen)

    def draw_negative_rows(self, key: PRNGKeyArray, batch: Batch) -> Int[Array, " batch"]:
        """Draws another seen pair for each example, as its row in `Task.seen_pairs`."""
        if self.settings.negatives == "root_frequency":
            return sampling.other_by_odds(key, batch.seen_rows, self.seen_odds())
        return sampling.other_than(key, batch.seen_rows, self.num_seen)
