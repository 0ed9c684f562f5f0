"""What every image backbone is: a stem, blocks in four stages, and perhaps a head."""

import abc
import functools
from typing import Any, NamedTuple

import jax
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray


class Outputs(NamedTuple):
    # Each of the four stages' maps, from the shallowest. None for one that was not computed.
    stages: list[Float[Array, "batch _ _ _"] | None]
    # A transformer's class token. None if the last stage's mean is the network's own output.
    summary: Float[Array, "batch size"] | None = None


class ImageTower(nnx.Module, abc.ABC):
    """A `start` of None stands for normalised pixels, and a number for the input of that block."""

    @property
    @abc.abstractmethod
    def layers(self) -> dict[str, Any]:
        """The blocks, in order, by their paths. Each takes its input and a key for dropout."""

    @property
    @abc.abstractmethod
    def stage_ends(self) -> list[int]:
        """Each stage's last block."""

    @abc.abstractmethod
    def stem(self, images: Float[Array, "batch h w 3"]) -> Array: ...

    @abc.abstractmethod
    def is_stem(self, path: str) -> bool: ...

    def as_maps(self, x: Array) -> Float[Array, "batch _ _ _"]:
        return x

    def summary(self, x: Array) -> Float[Array, "batch size"] | None:
        return None

    def below(self, images: Float[Array, "batch h w 3"], stop: int) -> Array:
        """The input of that block."""
        blocks = list(self.layers.values())[:stop]
        return functools.reduce(lambda x, block: block(x), blocks, self.stem(images))

    def __call__(
        self,
        x: Array,
        start: int | None = None,
        key: PRNGKeyArray | None = None,
        remat: bool = False,
    ) -> Outputs:
        """With `remat`, a gradient keeps only each block's input, and computes the rest again."""
        x, states = self.stem(x) if start is None else x, {}
        for number, block in list(enumerate(self.layers.values()))[start:]:
            own_key = None if key is None else jax.random.fold_in(key, number)
            call = jax.checkpoint(type(block).__call__) if remat else type(block).__call__
            states[number] = x = call(block, x, own_key)
        maps = [self.as_maps(states[end]) if end in states else None for end in self.stage_ends]
        return Outputs(maps, self.summary(x))
