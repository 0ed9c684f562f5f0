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
    block_input: Array | None = None  # That of the block which the caller named.


class ImageTower(nnx.Module, abc.ABC):
    dtype: str | None = None  # `with_dtype` sets it, with that of the layers.
    has_large_products = False  # Whether its time goes to bare matrix products.
    # Without a barrier after each block, XLA on a CPU adds up the residual branches anew wherever
    # their sum is read. In a gradient, that work grows with the square of the depth.
    has_barriers = False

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

    def drop_patches(self, x: Array, rate: float, key: PRNGKeyArray) -> Array:
        """Returns a block's input without a random fraction of each image's patches."""
        raise NotImplementedError

    def __call__(
        self,
        x: Array,
        start: int | None = None,
        key: PRNGKeyArray | None = None,
        remat: bool = False,
        patch_dropout: tuple[int, float] | None = None,
        keep: int | None = None,
    ) -> Outputs:
        """Runs the network on normalised pixels, or on the input of block number `start`.

        With `remat`, a gradient keeps only each block's input, and computes the rest again.
        `patch_dropout` has a block's number and a rate, and acts only with a key. The input of
        block number `keep` is among the outputs.
        """
        outputs = {}
        with self._precision():
            if start is None:
                x = self.stem(x)
            first_input = x
            for number, block in list(enumerate(self.layers.values()))[start:]:
                block_key = None if key is None else jax.random.fold_in(key, number)
                if key is not None and patch_dropout and number == patch_dropout[0]:
                    drop_key = jax.random.fold_in(key, len(self.layers))
                    x = self.drop_patches(x, patch_dropout[1], drop_key)
                if remat:
                    x, statistics = _rematerialised(block, x, block_key)
                    nnx.update(block, statistics)
                else:
                    x = block(x, block_key)
                outputs[number] = x = jax.lax.optimization_barrier(x) if self.has_barriers else x
            summary = self.summary(x)
        maps = [self.as_maps(outputs[end]) if end in outputs else None for end in self.stage_ends]
        kept = None if keep is None else outputs.get(keep - 1, first_input)
        return jax.tree.map(lambda array: array.astype(np.float32), Outputs(maps, summary, kept))

    def _precision(self) -> contextlib.AbstractContextManager[Any]:
        """Returns a context that keeps the precision asked of float32 away from bfloat16."""
        return jax.default_matmul_precision("default") if self.dtype else contextlib.nullcontext()


@jax.checkpoint
def _rematerialised(block: Any, x: Array, key: PRNGKeyArray | None) -> tuple[Array, Any]:
    """Returns the block's output, and its running statistics, which it updated in a copy."""
    return block(x, key), nnx.state(block, nnx.BatchStat)
