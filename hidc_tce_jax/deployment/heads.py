"""The end of an exported function: from features to calibrated probabilities."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from hidc_tce_jax.methods.contract import Method
from hidc_tce_jax.scoring.column_scores import embed_sides
from hidc_tce_jax.scoring.predictor import Predictor


class Head(NamedTuple):
    """From one image's scaled features to its probabilities."""

    function: Callable[[Float[Array, " size"]], tuple[Array, ...]]
    outputs: list[str]
    metadata: dict[str, Any]


def pair_head(predictor: Predictor) -> Head:
    fitted, vocabulary = predictor.fitted, predictor.fitted.spec.vocabulary
    score = fitted.scorer.as_function(fitted.weights, predictor.pairs)
    attributes, objects = vocabulary.attributes, vocabulary.objects

    def function(features: Float[Array, " size"]) -> tuple[Array, ...]:
        scores = score(features[None])[0] + np.float32(predictor.bias) * predictor.is_unseen
        probabilities = jax.nn.softmax(scores / predictor.calibration.temperature)
        shape = len(attributes), len(objects)
        columns, is_candidate = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
        columns[*predictor.pairs.T], is_candidate[*predictor.pairs.T] = np.arange(len(scores)), 1
        grid = probabilities[columns.ravel()].reshape(shape) * is_candidate
        return probabilities, grid.sum(axis=1), grid.sum(axis=0)

    metadata = {
        "pairs": [[attributes[a], objects[o]] for a, o in predictor.pairs.tolist()],
        "seen": (~predictor.is_unseen).tolist(),
        "attributes": attributes,
        "objects": objects,
        "temperature": predictor.calibration.temperature,
        "bias": predictor.bias,
    }
    outputs = ["probabilities", "attribute_probabilities", "object_probabilities"]
    return Head(function, outputs, metadata)


def column_head(predictor: Predictor) -> Head:
    columns, fitted = predictor.columns, predictor.fitted
    # A finite bias, since a runtime may turn an infinite one into NaN.
    log_weights = np.array([[0], [max(predictor.mixture_bias, -1e4)]], np.float32)

    def cell_log_masses(method: Method, features: Float[Array, "1 size"]) -> list[Array]:
        return embed_sides(method, features, *predictor.mixture_inputs).cell_log_masses()

    score = fitted.scorer.traced(cell_log_masses, fitted.weights)

    def function(features: Float[Array, " size"]) -> tuple[Array, ...]:
        outputs = []
        for column, masses in zip(columns, score(features[None]), strict=True):
            by_side = jax.nn.softmax((masses[0] + log_weights).ravel()).reshape(2, -1)
            single, sets = jnp.split(by_side.sum(axis=0), [len(column.values)])
            has_value = np.zeros((len(sets), len(single)), np.float32)
            for row, values in enumerate(column.sets):
                has_value[row, values] = 1
            outputs.append(
                single + jnp.dot(sets, has_value, precision="highest") if column.sets else single
            )
        return tuple(outputs)

    names = {f"column_{n}": column for n, column in enumerate(columns, start=1)}
    listed = [{"output": key, "name": one.name, "values": one.values} for key, one in names.items()]
    return Head(function, list(names), {"columns": listed})
