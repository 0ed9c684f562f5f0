"""VisProd with SVMs: Lu et al., ECCV 2016, as Nagarajan and Grauman, ECCV 2018, adapt it.

One calibrated SVM for each attribute and each object. A pair's score is P(a) P(o).
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray
from optax import sigmoid_binary_cross_entropy

from hidc_tce_jax.layers import Constant
from hidc_tce_jax.methods.contract import Batch, Examples, Loss, Method, Task
from hidc_tce_jax.svm import SVMSettings, fit_svms


class VisProdSVM(Method):
    Settings = SVMSettings

    def __init__(self, settings: SVMSettings, task: Task, rngs: nnx.Rngs) -> None:
        self.settings, self.num_attributes = settings, task.num_attributes
        words = task.num_attributes + task.num_objects
        # A row for each attribute, then each object, with Platt's slope multiplied in.
        self.weights = Constant(jnp.zeros((words, task.feature_size)))
        self.offsets = Constant(jnp.zeros(words))

    @classmethod
    def fit(cls, settings: SVMSettings, task: Task, examples: Examples) -> dict[str, np.ndarray]:
        features = examples.features
        by_column = (
            fit_svms(features, examples.attributes, task.num_attributes, settings),
            fit_svms(features, examples.objects, task.num_objects, settings),
        )
        return {
            "weights": np.concatenate([svms.slopes[:, None] * svms.weights for svms in by_column]),
            "offsets": np.concatenate([svms.offsets for svms in by_column]),
        }

    def loss(self, batch: Batch, draws: PRNGKeyArray) -> Loss:
        """Returns a loss for the log alone, since nothing is left to learn after `fit`."""
        truth = jax.nn.one_hot(batch.attributes, len(self.offsets))
        truth += jax.nn.one_hot(self.num_attributes + batch.objects, len(self.offsets))
        errors = sigmoid_binary_cross_entropy(self._logits(batch.features), truth)
        return Loss({"log_loss": errors.mean(axis=1)}, {})

    def _logits(self, features: Float[Array, "n feature_size"]) -> Float[Array, "n words"]:
        return features @ self.weights[...].T + self.offsets[...][None]

    def embed_images(self, features: Float[Array, "n feature_size"]) -> Float[Array, "n words"]:
        return jax.nn.sigmoid(self._logits(features))

    def embed_pairs(self, pairs: Int[Array, "pairs 2"]) -> Int[Array, "pairs 2"]:
        return pairs

    def score(
        self, images: Float[Array, "n words"], pairs: Int[Array, "pairs 2"]
    ) -> Float[Array, "n pairs"]:
        return images[:, pairs[:, 0]] * images[:, self.num_attributes + pairs[:, 1]]
