"""RedWine: Misra, Gupta and Hebert, "From Red Wine to Red Tomato", CVPR 2017.

LabelEmbed's network and loss, with each word's SVM weights in place of its word vector.
"""

import dataclasses

import numpy as np
from flax import nnx

from hidc_tce_jax.methods.contract import Examples, Task
from hidc_tce_jax.methods.labelembed import LabelEmbed, LabelEmbedSettings
from hidc_tce_jax.svm import SVMSettings, fit_svms


@dataclasses.dataclass(frozen=True)
class RedWineSettings(LabelEmbedSettings, SVMSettings):
    pass


class RedWine(LabelEmbed):
    Settings = RedWineSettings
    uses_word_vectors = False

    def __init__(self, settings: RedWineSettings, task: Task, rngs: nnx.Rngs) -> None:
        unfitted = dataclasses.replace(
            task,
            attribute_vectors=np.zeros((task.num_attributes, task.feature_size), np.float32),
            object_vectors=np.zeros((task.num_objects, task.feature_size), np.float32),
        )
        super().__init__(settings, unfitted, rngs)

    @classmethod
    def fit(
        cls, settings: RedWineSettings, task: Task, examples: Examples
    ) -> dict[str, np.ndarray]:
        features = examples.features
        attributes = fit_svms(features, examples.attributes, task.num_attributes, settings)
        objects = fit_svms(features, examples.objects, task.num_objects, settings)
        vectors = {"attribute_vectors": attributes.weights, "object_vectors": objects.weights}
        return super().fit(settings, task, examples) | vectors
