"""The backbone as one compiled function, with each batch split over this process's devices."""

import inspect
import logging
import sys
import threading
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, UInt8

from feature_extraction.backbones.convolution import for_many_images
from feature_extraction.common.accelerators import is_out_of_memory
from feature_extraction.common.compiling import jit_for_backend
from feature_extraction.common.errors import InputError
from feature_extraction.images import Preprocessing
from feature_extraction.pooling import pool

Pooled = dict[str, Float[Array | np.ndarray, "batch _"]]

_LOG = logging.getLogger(__name__)
# From here on the faster program repays the seconds that it takes to prepare.
MANY_IMAGES = 256
_CPU_BATCH, _ACCELERATOR_BATCH = 4, 128  # For each device, at 224 pixels.


class Encoder:
    fixed_batch_size: int | None = None  # For fewer than `MANY_IMAGES`, so that none compiles.

    def __init__(
        self, backbone: nnx.Module, preprocessing: Preprocessing, poolings: tuple[str, ...]
    ) -> None:
        mesh = Mesh(np.array(jax.local_devices()), ("images",), axis_types=(AxisType.Auto,))
        self._split = NamedSharding(mesh, PartitionSpec("images"))
        self._backbone, self._poolings = backbone, poolings
        self._placed: dict[bool, tuple[Any, Any]] = {}  # By whether it is for many images.
        self._placing = threading.Lock()
        self.preprocessing, self._largest = preprocessing, sys.maxsize
        one = jax.ShapeDtypeStruct((1, preprocessing.crop, preprocessing.crop, 3), np.uint8)
        arrays = jax.eval_shape(self.trace, one)
        self.sizes: dict[str, int] = {name: array.shape[1] for name, array in arrays.items()}

    def __call__(
        self, pixels: UInt8[np.ndarray, "batch size size 3"], is_many: bool = False
    ) -> Pooled:
        """The batch is a multiple of the number of devices. It is halved until it fits them."""
        devices, size = jax.local_device_count(), min(len(pixels), self._largest)
        try:
            parts = [
                self._run(pixels[at : at + size], is_many) for at in range(0, len(pixels), size)
            ]
        except jax.errors.JaxRuntimeError as error:
            if not is_out_of_memory(error):
                raise
            if size == devices:
                raise InputError(
                    f"The device has no room for one image of {self.preprocessing.crop} pixels a "
                    "side. Stop its other jobs, or use the CPU with JAX_PLATFORMS=cpu."
                ) from error
            self._largest = min(self._largest, devices * (size // devices // 2))
            _LOG.info("%d images do not fit in the device's memory; trying half.", size)
            return self(pixels, is_many)
        return {name: np.concatenate([part[name] for part in parts]) for name in self.sizes}

    def trace(self, pixels: UInt8[Array, "batch size size 3"]) -> Pooled:
        """For a larger program, such as an export, in which the weights are constants."""
        graph, state = nnx.split(self._backbone)
        return inspect.unwrap(encode)(graph, self.preprocessing, self._poolings, state, pixels)

    def _run(self, pixels: UInt8[np.ndarray, "batch size size 3"], is_many: bool) -> Pooled:
        with self._placing:
            if is_many not in self._placed:
                graph, state = nnx.split(
                    for_many_images(self._backbone) if is_many else self._backbone
                )
                everywhere = self._split.update(spec=PartitionSpec())
                self._placed[is_many] = graph, jax.device_put(state, everywhere)
        (graph, state), placed = self._placed[is_many], jax.device_put(pixels, self._split)
        return jax.device_get(encode(graph, self.preprocessing, self._poolings, state, placed))


@jit_for_backend(static_argnames=("graph", "preprocessing", "poolings"))
def encode(
    graph: Any,
    preprocessing: Preprocessing,
    poolings: tuple[str, ...],
    state: Any,
    pixels: UInt8[Array, "batch size size 3"],
) -> Pooled:
    images, backbone = normalised(pixels, preprocessing), nnx.merge(graph, state)
    # GPUs and TPUs round to fewer bits by default, which would cost the parity with PyTorch.
    with jax.default_matmul_precision("highest"):
        arrays = pool(backbone(images), poolings)
        if not preprocessing.flip:
            return dict(arrays)
        mirrored = pool(backbone(images[:, :, ::-1]), poolings)
    return {name: (arrays[name] + mirrored[name]) / 2 for name in arrays}


def normalised(
    pixels: UInt8[Array, "batch size size 3"], preprocessing: Preprocessing
) -> Float[Array, "batch size size 3"]:
    mean, std = (np.reshape(x, (1, 1, 1, 3)) for x in (preprocessing.mean, preprocessing.std))
    return (pixels.astype(jnp.float32) / 255 - mean) / std


def choose_batch_size(wanted: int | None, images: int, side: int) -> int:
    """A multiple of the number of devices, and little more than the `images` that there are."""
    devices = jax.local_device_count()
    if wanted:
        each = -(-wanted // devices)
    elif jax.default_backend() == "cpu":
        # A larger batch's maps would leave the processor's cache.
        each = min(max(_CPU_BATCH, round(_CPU_BATCH * 224**2 / side**2)), 4 * _CPU_BATCH)
    else:
        each = min(max(1, _ACCELERATOR_BATCH * 224**2 // side**2), _ACCELERATOR_BATCH)
    needed = 1
    while needed * devices < images:
        needed *= 4  # Each size is compiled, so there are few.
    return devices * min(each, needed)


def small_batch_size(side: int) -> int:
    """For a model that is asked about one image or many: it wastes little on either."""
    return choose_batch_size(None, 1 if jax.default_backend() == "cpu" else 16, side)
