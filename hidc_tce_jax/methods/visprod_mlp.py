"""VisProd with MLPs, as in TCE's Appendix A.2.1: two separate classifiers, scored by P(a) P(o)."""

import dataclasses

import jax
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray
from optax import softmax_cross_entropy_with_integer_labels as cross_entropy

from hidc_tce_jax.layers import MLP
from hidc_tce_jax.methods.contract import Batch, Loss, Method, Task
from hidc_tce_jax.settings import at_least

Probabilities = tuple[Float[Array, "n attributes"], Float[Array, "n objects"]]


@dataclasses.dataclass(frozen=True)
class VisProdMLPSettings:
    size: int = at_least(1, default=512)


class VisProdMLP(Method):
    Settings = VisProdMLPSettings

    def __init__(self, settings: VisProdMLPSettings, task: Task, rngs: nnx.Rngs) -> None:
        self.settings = settings
        sizes = [task.feature_size, settings.size]
        self.attribute_classifier = MLP([*sizes, task.num_attributes], "none", rngs)
        self.object_classifier = MLP([*sizes, task.num_objects], "none", rngs)

    def loss(self, batch: Batch, draws: PRNGKeyArray) -> Loss:
        terms = {
            "attribute": cross_entropy(self.attribute_classifier(batch.features), batch.attributes),
            "object": cross_entropy(self.object_classifier(batch.features), batch.objects),
        }
        return Loss(terms, {})

    def embed_images(self, features: Float[Array, "n feature_size"]) -> Probabilities:
        return (
            jax.nn.softmax(self.attribute_classifier(features)),
            jax.nn.softmax(self.object_classifier(features)),
        )

    def embed_pairs(self, pairs: Int[Array, "pairs 2"]) -> Int[Array, "pairs 2"]:
        return pairs

    def score(self, images: Probabilities, pairs: Int[Array, "pairs 2"]) -> Float[Array, "n pairs"]:
        attributes, objects = images
        return attributes[:, pairs[:, 0]] * objects[:, pairs[:, 1]]
