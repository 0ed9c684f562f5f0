"""The backbone as one compiled function, with each batch split over this process's devices."""

import functools
import inspect
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, UInt8

from feature_extraction.compiling import tuned_jit
from feature_extraction.images import Preprocessing
from feature_extraction.pooling import pool

Pooled = dict[str, Float[Array | np.ndarray, "batch _"]]


class Encoder:
    def __init__(
        self, backbone: nnx.Module, preprocessing: Preprocessing, poolings: tuple[str, ...]
    ) -> None:
        mesh = Mesh(np.array(jax.local_devices()), ("images",), axis_types=(AxisType.Auto,))
        self._split = NamedSharding(mesh, PartitionSpec("images"))
        graph, state = nnx.split(backbone)
        self._state = jax.device_put(state, NamedSharding(mesh, PartitionSpec()))
        self._fixed = graph, preprocessing, poolings
        self.preprocessing = preprocessing
        one = jax.ShapeDtypeStruct((1, preprocessing.crop, preprocessing.crop, 3), np.uint8)
        arrays = jax.eval_shape(functools.partial(inspect.unwrap(encode), *self._fixed), state, one)
        self.sizes: dict[str, int] = {name: array.shape[1] for name, array in arrays.items()}

    def __call__(self, pixels: UInt8[np.ndarray, "batch size size 3"]) -> Pooled:
        """The batch is a multiple of the number of devices."""
        placed = jax.device_put(pixels, self._split)
        return jax.device_get(encode(*self._fixed, self._state, placed))


@tuned_jit(static_argnames=("graph", "preprocessing", "poolings"))
def encode(
    graph: Any,
    preprocessing: Preprocessing,
    poolings: tuple[str, ...],
    state: Any,
    pixels: UInt8[Array, "batch size size 3"],
) -> Pooled:
    mean = np.reshape(preprocessing.mean, (1, 1, 1, 3))
    std = np.reshape(preprocessing.std, (1, 1, 1, 3))
    images, backbone = (pixels.astype(jnp.float32) / 255 - mean) / std, nnx.merge(graph, state)
    # GPUs and TPUs round to fewer bits by default, which would cost the parity with PyTorch.
    with jax.default_matmul_precision("highest"):
        arrays = pool(backbone(images), poolings)
        if not preprocessing.flip:
            return dict(arrays)
        mirrored = pool(backbone(images[:, :, ::-1]), poolings)
    return {name: (arrays[name] + mirrored[name]) / 2 for name in arrays}


def choose_batch_size(wanted: int | None) -> int:
    """Rounded up, so that every device gets as many images."""
    devices = jax.local_device_count()
    if wanted is None:
        return devices * (4 if jax.default_backend() == "cpu" else 128)
    return devices * -(-wanted // devices)
