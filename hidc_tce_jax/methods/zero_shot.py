"""Zero-shot naming (Radford et al., 2021): the cosine of an image with a sentence for each pair."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from hidc_tce_jax.data.prompts import TEMPLATES
from hidc_tce_jax.layers import Constant
from hidc_tce_jax.losses import unit
from hidc_tce_jax.methods._zero_shot_columns import ZeroShotColumns
from hidc_tce_jax.methods.contract import Batch, Examples, Loss, Method, Task


@dataclasses.dataclass(frozen=True)
class ZeroShotSettings:
    templates: tuple[str, ...] = TEMPLATES


class ZeroShot(Method):
    Settings = ZeroShotSettings
    for_columns = ZeroShotColumns

    def __init__(self, settings: ZeroShotSettings, task: Task, rngs: nnx.Rngs) -> None:
        self.settings = settings
        self.prompts = Constant(
            jnp.zeros((task.num_attributes, task.num_objects, task.feature_size))
        )

    @classmethod
    def fit(
        cls, settings: ZeroShotSettings, task: Task, examples: Examples
    ) -> dict[str, np.ndarray]:
        assert examples.prompter
        shape = task.num_attributes, task.num_objects
        every = examples.prompter.pairs(settings.templates, np.indices(shape).reshape(2, -1).T)
        return {"prompts": every.reshape(*shape, -1)}

    def loss(self, batch: Batch, draws: PRNGKeyArray) -> Loss:
        return Loss({"none": jnp.zeros(())}, {})

    def embed_images(self, features: Float[Array, "n feature_size"]) -> Float[Array, "n size"]:
        return unit(features)

    def embed_pairs(self, pairs: Int[Array, "pairs 2"]) -> Float[Array, "pairs size"]:
        return self.prompts[...][*pairs.T]

    def score(
        self, images: Float[Array, "n size"], pairs: Float[Array, "pairs size"]
    ) -> Float[Array, "n pairs"]:
        return images @ pairs.T
