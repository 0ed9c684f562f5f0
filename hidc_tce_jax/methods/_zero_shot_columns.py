"""Zero-shot naming for any number of columns. Each has sentences of its own."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from hidc_tce_jax.layers import Constant
from hidc_tce_jax.losses import unit
from hidc_tce_jax.methods._columns import ColumnMethod
from hidc_tce_jax.methods.contract import Batch, Examples, Loss, Task
from hidc_tce_jax.mixture import Mixture


class ZeroShotColumns(ColumnMethod):
    def __init__(self, settings: Any, task: Task, rngs: nnx.Rngs) -> None:
        super().__init__(settings, task, rngs)
        self.prompts = Constant(jnp.zeros((self.ends[-1], task.feature_size)))

    @classmethod
    def fit(cls, settings: Any, task: Task, examples: Examples) -> dict[str, np.ndarray]:
        assert examples.prompter
        return {"prompts": examples.prompter.cells(settings.templates)}

    def loss(self, batch: Batch, draws: PRNGKeyArray) -> Loss:
        return Loss({"none": jnp.zeros(())}, {})

    def embed_images(self, features: Float[Array, "n feature_size"]) -> Mixture:
        return self.independent(unit(features) @ self.prompts[...].T)
