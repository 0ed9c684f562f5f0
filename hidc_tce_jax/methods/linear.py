"""The baseline for any data: a logistic regression for each column.

A pair's score is log P(a) + log P(o).
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from hidc_tce_jax.layers import Constant
from hidc_tce_jax.methods._linear_columns import LinearColumns
from hidc_tce_jax.methods.contract import Batch, Examples, Loss, Method, Task
from hidc_tce_jax.regression import RegressionSettings, fit_regressions


class Linear(Method):
    Settings = RegressionSettings
    for_columns = LinearColumns

    def __init__(self, settings: RegressionSettings, task: Task, rngs: nnx.Rngs) -> None:
        self.settings, self.num_attributes = settings, task.num_attributes
        words = task.num_attributes + task.num_objects
        self.kernel = Constant(jnp.zeros((task.feature_size, words)))
        self.offsets = Constant(jnp.zeros(words))

    @classmethod
    def fit(
        cls, settings: RegressionSettings, task: Task, examples: Examples
    ) -> dict[str, np.ndarray]:
        labels, sizes = task.seen_pairs[examples.seen_rows], (task.num_attributes, task.num_objects)
        return fit_regressions(examples.features, labels, sizes, examples.groups, settings.cost)

    def loss(self, batch: Batch, draws: PRNGKeyArray) -> Loss:
        """Only for the log: nothing is left to learn after `fit`."""
        attributes, objects = self.embed_images(batch.features)
        rows = jnp.arange(len(attributes))
        log_loss = -attributes[rows, batch.attributes] - objects[rows, batch.objects]
        return Loss({"log_loss": log_loss}, {})

    def embed_images(self, features: Float[Array, "n feature_size"]) -> list[Float[Array, "n _"]]:
        logits = features @ self.kernel[...] + self.offsets[...][None]
        return list(map(jax.nn.log_softmax, jnp.split(logits, [self.num_attributes], axis=1)))

    def embed_pairs(self, pairs: Int[Array, "pairs 2"]) -> Int[Array, "pairs 2"]:
        return pairs

    def score(
        self, images: list[Float[Array, "n _"]], pairs: Int[Array, "pairs 2"]
    ) -> Float[Array, "n pairs"]:
        return images[0][:, pairs[:, 0]] + images[1][:, pairs[:, 1]]
