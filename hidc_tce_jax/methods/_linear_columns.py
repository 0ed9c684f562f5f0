"""Logistic regressions for any number of columns. A set of values is one class."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from hidc_tce_jax.layers import Constant
from hidc_tce_jax.methods._columns import ColumnMethod
from hidc_tce_jax.methods.contract import Batch, Examples, Loss, Task
from hidc_tce_jax.mixture import Mixture
from hidc_tce_jax.regression import fit_regressions


class LinearColumns(ColumnMethod):
    def __init__(self, settings: Any, task: Task, rngs: nnx.Rngs) -> None:
        super().__init__(settings, task, rngs)
        self.kernel = Constant(jnp.zeros((task.feature_size, self.ends[-1])))
        self.offsets = Constant(jnp.zeros(self.ends[-1]))

    @classmethod
    def fit(cls, settings: Any, task: Task, examples: Examples) -> dict[str, np.ndarray]:
        labels, sizes = task.seen_pairs[examples.seen_rows], [len(c.cells) for c in task.columns]
        return fit_regressions(examples.features, labels, sizes, examples.groups, settings.cost)

    def loss(self, batch: Batch, draws: PRNGKeyArray) -> Loss:
        """Only for the log: nothing is left to learn after `fit`."""
        assert batch.cells is not None
        return Loss(
            {"log_loss": -self.embed_images(batch.features).log_probability(batch.cells)}, {}
        )

    def embed_images(self, features: Float[Array, "n feature_size"]) -> Mixture:
        return self.independent(features @ self.kernel[...] + self.offsets[...][None])
