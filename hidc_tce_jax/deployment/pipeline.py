"""A model as one pure function from pixels to answers, with a free batch size."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt8

from feature_extraction.images import Preprocessing
from feature_extraction.store import choose_arrays
from hidc_tce_jax.deployment.heads import Head
from hidc_tce_jax.model.backbone import Backbone
from hidc_tce_jax.scoring.spec import ModelSpec

# FlatBuffers and Protocol Buffers both end at 2 GiB. The rest of that is for the program.
MOST_BYTES_IN_A_FILE = 2_100_000_000


class Pipeline:
    def __init__(self, spec: ModelSpec, backbones: Sequence[Backbone], head: Head) -> None:
        self._backbones, self._head, self.method = backbones, head, spec.settings.method
        # Backbones that take the same pixels share an input.
        views = list(dict.fromkeys(_view(backbone.encoder.preprocessing) for backbone in backbones))
        numbers = [f"_{n}" for n in range(1, len(views) + 1)] if len(views) > 1 else [""]
        self.inputs = {f"pixels{n}": view for n, view in zip(numbers, views, strict=True)}
        # Traced for one image and then mapped, so that no method need allow for a free size.
        with jax.default_matmul_precision("highest"):
            traced, outputs = jax.make_jaxpr(head.function, return_shape=True)(spec.feature_mean)
        self._heads, self.outputs = jax.vmap(jax.extend.core.jaxpr_as_fun(traced)), list(outputs)

    def __call__(self, *pixels: UInt8[Array, "batch _ _ 3"]) -> tuple[Array, ...]:
        by_view = dict(zip(self.inputs.values(), pixels, strict=True))
        features: list[Any] = []
        for backbone in self._backbones:
            encoder = backbone.encoder
            arrays = encoder.trace(by_view[_view(encoder.preprocessing)])
            features += map(
                arrays.get, choose_arrays(encoder.sizes, backbone.arrays, backbone.name)
            )
        return tuple(self._heads(jnp.concatenate(features, axis=1)))

    def run(self, *pixels: UInt8[np.ndarray, "batch _ _ 3"]) -> list[Array]:
        """Runs it with the weights as arguments, since a compiler copies constants many times."""
        traced = jax.make_jaxpr(self)(*pixels)
        return jax.jit(functools.partial(jax.core.eval_jaxpr, traced.jaxpr))(traced.consts, *pixels)

    def weights(self) -> list[Array | np.ndarray]:
        """Returns the arrays that a file must hold."""
        return list(jax.make_jaxpr(self)(*self.shapes(1)).consts)

    def shapes(self, batch: int | None = None) -> list[jax.ShapeDtypeStruct]:
        """Returns the inputs' shapes, by default with a free batch size."""
        size = batch or jax.export.symbolic_shape("batch")[0]
        sides = (view.crop for view in self.inputs.values())
        return [jax.ShapeDtypeStruct((size, side, side, 3), np.uint8) for side in sides]

    def metadata(self) -> dict[str, Any]:
        """Returns all that a caller needs. docs/exporting.md describes it."""
        return {
            "format_version": 1,
            "method": self.method,
            "preprocessing": {name: _describe(view) for name, view in self.inputs.items()},
            "srgb": [name for name, view in self.inputs.items() if view.srgb],
            "draft": {name: view.resize for name, view in self.inputs.items() if view.draft},
            "outputs": self.outputs,
            **self._head.metadata,
        }


def _view(preprocessing: Preprocessing) -> Preprocessing:
    """Returns the steps that the caller must take. The exported function takes the others."""
    return dataclasses.replace(preprocessing, mean=(0,) * 3, std=(1,) * 3, flip=False)


def _describe(view: Preprocessing) -> dict[str, Any]:
    common = {"size": view.crop, "interpolation": view.interpolation}
    if view.whole:
        return {"view": "whole", **common}
    return {"view": "crop", **common, "resize": view.resize, "rounds_down": view.crop_rounds_down}
