"""Zero-shot naming (Radford et al., 2021): the cosine of an image with a sentence for each label.

Pairs have a sentence each. With other columns, each cell has one, and the columns are independent.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from hidc_tce_jax.data.prompts import TEMPLATES
from hidc_tce_jax.layers import Constant
from hidc_tce_jax.losses import unit
from hidc_tce_jax.methods.contract import Batch, Examples, Loss, Method, Task
from hidc_tce_jax.mixture import Mixture


@dataclasses.dataclass(frozen=True)
class ZeroShotSettings:
    templates: tuple[str, ...] = TEMPLATES


class ZeroShot(Method):
    """It has no parameters: its one array follows from the vocabulary."""

    Settings = ZeroShotSettings

    def __init__(self, settings: ZeroShotSettings, task: Task, rngs: nnx.Rngs) -> None:
        self.settings = settings
        self.ends = tuple(np.cumsum([len(column.cells) for column in task.columns]).tolist())
        labels = self.ends[-1:] or (task.num_attributes, task.num_objects)
        self.prompts = Constant(jnp.zeros((*labels, task.feature_size)))

    @classmethod
    def fit(
        cls, settings: ZeroShotSettings, task: Task, examples: Examples
    ) -> dict[str, np.ndarray]:
        assert examples.prompter
        return {"prompts": examples.prompter.classifier(settings.templates)}

    def loss(self, batch: Batch, draws: PRNGKeyArray) -> Loss:
        return Loss({}, {})

    def embed_images(self, features: Float[Array, "n feature_size"]) -> Any:
        if self.ends:
            return Mixture.independent(unit(features) @ self.prompts[...].T, self.ends)
        return unit(features)

    def embed_pairs(self, pairs: Int[Array, "pairs 2"]) -> Float[Array, "pairs size"]:
        return self.prompts[...][*pairs.T]

    def score(
        self, images: Float[Array, "n size"], pairs: Float[Array, "pairs size"]
    ) -> Float[Array, "n pairs"]:
        return images @ pairs.T


ZeroShot.for_columns = ZeroShot
