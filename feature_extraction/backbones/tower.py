"""The interface of an image backbone: a stem, blocks in four stages, and perhaps a head."""

import abc
import contextlib
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray


class Outputs(NamedTuple):
    # The four stages' feature maps start with the shallowest. One that was skipped is None.
    stages: list[Float[Array, "batch _ _ _"] | None]
    # This is a transformer's pooled output. A ResNet has none, and its last stage's mean serves.
    summary: Float[Array, "batch size"] | None = None


class ImageTower(nnx.Module, abc.ABC):
    dtype: str | None = None  # `with_dtype` sets it, with that of the layers.

    @property
    @abc.abstractmethod
    def layers(self) -> dict[str, Any]:
        """Returns the blocks in order, by path. Each takes its input and a key for dropout."""

    @property
    @abc.abstractmethod
    def stage_ends(self) -> list[int]:
        """Returns the number of each stage's last block."""

    @abc.abstractmethod
    def stem(self, images: Float[Array, "batch h w 3"]) -> Array:
        """Returns the first block's input, from normalised pixels."""

    @abc.abstractmethod
    def is_stem(self, path: str) -> bool:
        """Says whether the array with this dotted path belongs to the stem."""

    def as_maps(self, x: Array) -> Float[Array, "batch _ _ _"]:
        """Returns a block's output as feature maps."""
        return x

    def summary(self, x: Array) -> Float[Array, "batch size"] | None:
        """Returns what the head makes of the last block's output, or None without a head."""
        return None

    def below(self, images: Float[Array, "batch h w 3"], stop: int) -> Array:
        """Returns the input of block number `stop`."""
        with self._precision():
            x = self.stem(images)
            for block in list(self.layers.values())[:stop]:
                x = block(x)
        return x.astype(np.float32)

    def __call__(
        self,
        x: Array,
        start: int | None = None,
        key: PRNGKeyArray | None = None,
        remat: bool = False,
    ) -> Outputs:
        """Runs the network on normalised pixels, or on the input of block number `start`.

        With `remat`, a gradient keeps only each block's input, and computes the rest again.
        """
        outputs = {}
        with self._precision():
            if start is None:
                x = self.stem(x)
            for number, block in list(enumerate(self.layers.values()))[start:]:
                block_key = None if key is None else jax.random.fold_in(key, number)
                call = jax.checkpoint(type(block).__call__) if remat else type(block).__call__
                outputs[number] = x = call(block, x, block_key)
            summary = self.summary(x)
        maps = [self.as_maps(outputs[end]) if end in outputs else None for end in self.stage_ends]
        return jax.tree.map(lambda array: array.astype(np.float32), Outputs(maps, summary))

    def _precision(self) -> contextlib.AbstractContextManager[Any]:
        """Returns a context that keeps the precision asked of float32 away from bfloat16."""
        return jax.default_matmul_precision("default") if self.dtype else contextlib.nullcontext()
