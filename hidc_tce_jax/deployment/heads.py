"""The end of an exported function: from features to calibrated probabilities."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from hidc_tce_jax.scoring.column_predictor import ColumnPredictor
from hidc_tce_jax.scoring.column_scores import marginals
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


def column_head(predictor: ColumnPredictor) -> Head:
    columns, fitted, temperatures = predictor.columns, predictor.fitted, predictor.temperatures
    score = fitted.scorer.traced(marginals, fitted.weights)

    def function(features: Float[Array, " size"]) -> tuple[Array, ...]:
        outputs = []
        for column, scores, scale in zip(columns, score(features[None]), temperatures, strict=True):
            single, sets = jnp.split(jax.nn.softmax(scores[0] / scale), [len(column.values)])
            has_value = np.zeros((len(sets), len(single)), np.float32)
            for row, values in enumerate(column.sets):
                has_value[row, values] = 1
            outputs.append(single + sets @ has_value if column.sets else single)
        return tuple(outputs)

    names = {f"column_{n}": column for n, column in enumerate(columns, start=1)}
    listed = [{"output": key, "name": one.name, "values": one.values} for key, one in names.items()]
    return Head(function, list(names), {"columns": listed})
