"""A model as one pure function from pixels to probabilities, with a free batch size."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8

from feature_extraction.images import Preprocessing
from feature_extraction.store import choose_arrays
from hidc_tce_jax.model.backbone import Backbone
from hidc_tce_jax.scoring.predictor import Predictor

OUTPUTS = ("probabilities", "attribute_probabilities", "object_probabilities")


class Pipeline:
    def __init__(self, predictor: Predictor, backbones: Sequence[Backbone]) -> None:
        self._predictor, self._backbones = predictor, backbones
        spec = predictor.fitted.spec
        self.method = spec.settings.method
        # Backbones that take the same pixels share an input.
        views = list(dict.fromkeys(_view(one.encoder.preprocessing) for one in backbones))
        numbers = [f"_{n}" for n in range(1, len(views) + 1)] if len(views) > 1 else [""]
        self.inputs = {f"pixels{n}": view for n, view in zip(numbers, views, strict=True)}
        # Traced for one image and then mapped, so that no method need allow for a free size.
        score = predictor.fitted.scorer.as_function(predictor.fitted.weights, predictor.pairs)
        head = jax.make_jaxpr(functools.partial(self._head, score))(spec.feature_mean)
        self._heads = jax.vmap(jax.extend.core.jaxpr_as_fun(head))

    def __call__(self, *pixels: UInt8[Array, "batch _ _ 3"]) -> tuple[Array, ...]:
        by_view = dict(zip(self.inputs.values(), pixels, strict=True))
        parts: list[Any] = []
        for backbone in self._backbones:
            encoder = backbone.encoder
            arrays = encoder.trace(by_view[_view(encoder.preprocessing)])
            parts += map(arrays.get, choose_arrays(encoder.sizes, backbone.arrays, backbone.name))
        return tuple(self._heads(jnp.concatenate(parts, axis=1)))

    def _head(self, score: Any, features: Float[Array, " size"]) -> tuple[Array, ...]:
        predictor, spec = self._predictor, self._predictor.fitted.spec
        scores = score(((features - spec.feature_mean) / spec.feature_scale)[None])[0]
        scores += np.float32(predictor.bias) * predictor.is_unseen
        probabilities = jax.nn.softmax(scores / predictor.calibration.temperature)
        shape = spec.task.num_attributes, spec.task.num_objects
        columns, is_candidate = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
        columns[*predictor.pairs.T], is_candidate[*predictor.pairs.T] = np.arange(len(scores)), 1
        grid = probabilities[columns.ravel()].reshape(shape) * is_candidate
        return probabilities, grid.sum(axis=1), grid.sum(axis=0)

    def shapes(self, batch: Any) -> list[jax.ShapeDtypeStruct]:
        sides = (view.crop for view in self.inputs.values())
        return [jax.ShapeDtypeStruct((batch, side, side, 3), np.uint8) for side in sides]

    def metadata(self) -> dict[str, Any]:
        """All that a caller needs. docs/predicting.md describes it."""
        predictor, vocabulary = self._predictor, self._predictor.fitted.spec.vocabulary
        attributes, objects = vocabulary.attributes, vocabulary.objects
        return {
            "format_version": 1,
            "method": self.method,
            "preprocessing": {name: _describe(view) for name, view in self.inputs.items()},
            "pairs": [[attributes[a], objects[o]] for a, o in predictor.pairs.tolist()],
            "seen": (~predictor.is_unseen).tolist(),
            "attributes": attributes,
            "objects": objects,
            "temperature": predictor.calibration.temperature,
            "bias": predictor.bias,
        }


def _view(steps: Preprocessing) -> Preprocessing:
    """Without what the function does itself."""
    return dataclasses.replace(steps, mean=(), std=(), flip=False)


def _describe(view: Preprocessing) -> dict[str, Any]:
    steps = {"size": view.crop, "interpolation": view.interpolation}
    if view.whole:
        return {"view": "whole", **steps}
    return {"view": "crop", **steps, "resize": view.resize, "rounds_down": view.crop_rounds_down}
