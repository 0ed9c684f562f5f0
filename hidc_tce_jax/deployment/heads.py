"""The end of an exported function: from features to calibrated probabilities."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from hidc_tce_jax.methods.contract import Method
from hidc_tce_jax.scoring.posterior import SeenUnseenMixture
from hidc_tce_jax.scoring.predictor import Predictor


class Head(NamedTuple):
    """A function from one image's scaled features to its probabilities, and what names them."""

    function: Callable[[Float[Array, " size"]], tuple[Array, ...]]
    outputs: list[str]
    metadata: dict[str, Any]


def pair_head(predictor: Predictor) -> Head:
    trained, vocabulary = predictor.trained, predictor.trained.spec.vocabulary
    score = trained.scorer.as_function(trained.weights, predictor.pairs)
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
    columns, trained = predictor.columns, predictor.trained
    # A finite bias, since a runtime may turn an infinite one into NaN.
    log_weights = np.array([[0], [max(predictor.mixture_bias, -1e4)]], np.float32)

    def cell_log_masses(method: Method, features: Float[Array, "1 size"]) -> list[Array]:
        mixture = SeenUnseenMixture.embed(method, features, *predictor.mixture_inputs)
        return mixture.cell_log_masses()

    score = trained.scorer.traced(cell_log_masses, trained.weights)

    def function(features: Float[Array, " size"]) -> tuple[Array, ...]:
        outputs = []
        for column, masses in zip(columns, score(features[None]), strict=True):
            by_side = jax.nn.softmax((masses[0] + log_weights).ravel()).reshape(2, -1)
            single, sets = jnp.split(by_side.sum(axis=0), [len(column.values)])
            has_value = np.zeros((len(sets), len(single)), np.float32)
            for row, values in enumerate(column.sets):
                has_value[row, values] = 1
            outputs.append(single + sets @ has_value if column.sets else single)
        return tuple(outputs)

    names = {f"column_{n}": column for n, column in enumerate(columns, start=1)}
    listed = [{"output": key, "name": c.name, "values": c.values} for key, c in names.items()]
    return Head(function, list(names), {"columns": listed})
