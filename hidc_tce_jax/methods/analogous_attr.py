"""AnalogousAttr: Chen and Grauman, "Inferring Analogous Attributes", CVPR 2014.

Each seen pair gets an SVM. Their weights are the known rows of a tensor, and completing it gives
a classifier for every other pair. An epoch is one sweep of the Gibbs sampler.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from hidc_tce_jax.layers import Constant
from hidc_tce_jax.losses import mean_square
from hidc_tce_jax.methods._factorisation import Factors, gibbs_sweep, main_effects, reconstruct
from hidc_tce_jax.methods.contract import Batch, Examples, Loss, Method, Task
from hidc_tce_jax.settings import at_least
from hidc_tce_jax.svm import SVMSettings, fit_svms

Calibrated = tuple[Float[Array, "pairs feature_size"], Float[Array, " pairs"]]


@dataclasses.dataclass(frozen=True)
class AnalogousAttrSettings(SVMSettings):
    size: int = at_least(1, default=100)  # The rank.
    samples: int = at_least(1, default=50)
    clip: float = at_least(0, default=2.0)
    main_effects: bool = False


class AnalogousAttr(Method):
    Settings = AnalogousAttrSettings

    def __init__(self, settings: AnalogousAttrSettings, task: Task, rngs: nnx.Rngs) -> None:
        self.settings = settings
        self.seen_pairs = Constant(jnp.asarray(task.seen_pairs))
        seen = len(task.seen_pairs)
        self.weights = Constant(jnp.zeros((seen, task.feature_size)))
        self.slopes, self.offsets = Constant(jnp.zeros(seen)), Constant(jnp.zeros(seen))
        self.known = Constant(jnp.zeros(seen))  # 0 for a seen pair without an image.
        self.feature_mean = Constant(jnp.zeros(task.feature_size))
        self.feature_covariance = Constant(jnp.eye(task.feature_size))

        def samples(rows: int, mean: float) -> Constant:
            start = mean + 0.1 * rngs.normal((1, rows, settings.size))
            return Constant(jnp.repeat(start, settings.samples, axis=0))

        # The latest samples of U, V and T, the newest first.
        self.attribute_factors = samples(task.num_attributes, 0.1)
        self.object_factors = samples(task.num_objects, 0.1)
        self.feature_factors = samples(task.feature_size, 0.0)
        self.sweeps = Constant(jnp.zeros((), jnp.int32))
        if settings.main_effects:
            self.attribute_effects = Constant(jnp.zeros((task.num_attributes, task.feature_size)))
            self.object_effects = Constant(jnp.zeros((task.num_objects, task.feature_size)))

    @classmethod
    def fit(
        cls, settings: AnalogousAttrSettings, task: Task, examples: Examples
    ) -> dict[str, np.ndarray]:
        features = examples.features
        svms = fit_svms(features, examples.seen_rows, len(task.seen_pairs), settings)
        is_known = svms.weights.any(axis=1)
        fitted = {
            **svms._asdict(),
            "known": is_known.astype(np.float32),
            "feature_mean": features.mean(axis=0),
            "feature_covariance": np.atleast_2d(np.cov(features.T)).astype(np.float32),
        }
        if settings.main_effects:
            shape = task.num_attributes, task.num_objects
            effects = main_effects(task.seen_pairs[is_known], svms.weights[is_known], shape)
            fitted["attribute_effects"], fitted["object_effects"] = effects
        return fitted

    def begin_epoch(self, epoch: Int[Array, ""], key: PRNGKeyArray) -> None:
        known = self.seen_pairs[...], self._residuals(), self.known[...]
        drawn = gibbs_sweep(key, self._sample(0), *known)
        for kept, new in zip(self._factors(), drawn, strict=True):
            kept[...] = jnp.concatenate([new[None], kept[:-1]])
        self.sweeps[...] = epoch + 1

    def loss(self, batch: Batch, draws: PRNGKeyArray) -> Loss:
        """Returns how well the newest sample fits the known classifiers, for the log alone."""
        errors = mean_square(reconstruct(self._sample(0), self.seen_pairs[...]), self._residuals())
        return Loss({"fit": errors[batch.seen_rows]}, {})

    def _additive(self, pairs: Int[Array, "n 2"]) -> Float[Array, "n feature_size"] | float:
        if not self.settings.main_effects:
            return 0.0
        return self.attribute_effects[pairs[:, 0]] + self.object_effects[pairs[:, 1]]

    def _residuals(self) -> Float[Array, "seen feature_size"]:
        """Returns what is left for the factors to explain."""
        return self.weights[...] - self._additive(self.seen_pairs[...])

    def _factors(self) -> tuple[Constant, Constant, Constant]:
        return self.attribute_factors, self.object_factors, self.feature_factors

    def _sample(self, age: int | Int[Array, ""]) -> Factors:
        return Factors(*(kept[...][age] for kept in self._factors()))

    def embed_images(self, features: Float[Array, "n size"]) -> Float[Array, "n size"]:
        return features

    def embed_pairs(self, pairs: Int[Array, "pairs 2"]) -> Calibrated:
        # The mean of the latest samples. The first half of a short chain is burn-in.
        count = jnp.clip(self.sweeps[...] // 2, 1, self.settings.samples)
        total = jax.lax.fori_loop(
            0,
            count,
            lambda age, total: total + reconstruct(self._sample(age), pairs),
            jnp.zeros((len(pairs), self.weights.shape[1])),
        )
        completed = self._additive(pairs) + total / count
        completed = jnp.clip(completed, -self.settings.clip, self.settings.clip)

        weights, offsets = self._calibrate(completed)

        # A seen pair keeps its own SVM.
        seen_rows = jnp.where(self.known[...] > 0, jnp.arange(len(self.known)), -1)
        rows = jnp.full((self.attribute_factors.shape[1], self.object_factors.shape[1]), -1)
        classifier_rows = rows.at[*self.seen_pairs[...].T].set(seen_rows)[*pairs.T]
        return (
            jnp.where(
                classifier_rows[:, None] >= 0,
                self.slopes[classifier_rows][:, None] * self.weights[classifier_rows],
                weights,
            ),
            jnp.where(classifier_rows >= 0, self.offsets[classifier_rows], offsets),
        )

    def _calibrate(self, completed: Float[Array, "pairs feature_size"]) -> Calibrated:
        """Returns the classifiers, scaled so that their logits vary like a seen pair's.

        An unseen pair has no image to calibrate on. So its logits get the mean and deviation, over
        the training images, that a seen pair's have on average.
        """

        def moments(weights: Float[Array, "n size"]) -> tuple[Array, Array]:
            variances = jnp.sum((weights @ self.feature_covariance[...]) * weights, axis=1)
            return weights @ self.feature_mean[...], jnp.sqrt(variances.clip(1e-20))

        known = self.known[...] > 0
        seen_means, seen_deviations = moments(self.slopes[...][:, None] * self.weights[...])
        means, deviations = moments(completed)
        slopes = seen_deviations.mean(where=known) / deviations
        offsets = (seen_means + self.offsets[...]).mean(where=known) - slopes * means
        return slopes[:, None] * completed, offsets

    def score(self, images: Float[Array, "n size"], pairs: Calibrated) -> Float[Array, "n pairs"]:
        weights, offsets = pairs
        return jax.nn.sigmoid(images @ weights.T + offsets[None])
