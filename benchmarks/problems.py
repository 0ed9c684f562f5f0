"""Made-up data with the benchmarks' sizes. Speed does not depend on the values."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from hidc_tce_jax.methods.contract import Task

FEATURE_SIZE, WORD_SIZE = 512, 300


class Size(NamedTuple):
    attributes: int
    objects: int
    seen_pairs: int
    listed_pairs: int
    images: int


# The natural splits' training sets.
SIZES = {"ut_zappos": Size(16, 12, 83, 116, 22998), "mit_states": Size(115, 245, 1262, 1962, 30338)}


@dataclasses.dataclass(frozen=True)
class Problem:
    task: Task
    features: Float[np.ndarray, "images size"]
    seen_rows: Int[np.ndarray, " images"]


def make_problem(size: Size) -> Problem:
    random = np.random.default_rng(0)
    every = np.indices((size.attributes, size.objects), np.int32).reshape(2, -1).T
    # A diagonal comes first, so that every attribute and object is seen.
    steps = np.arange(max(size.attributes, size.objects))
    diagonal = steps % size.attributes * size.objects + steps % size.objects
    rest = random.permutation(np.setdiff1d(np.arange(len(every)), diagonal))
    listed = every[np.concatenate([diagonal, rest])[: size.listed_pairs]]
    words = 0.3 * random.standard_normal((size.attributes + size.objects, WORD_SIZE), np.float32)
    task = Task(
        size.attributes,
        size.objects,
        FEATURE_SIZE,
        listed[: size.seen_pairs],
        *np.split(words, [size.attributes]),
        listed_pairs=listed,
        attribute_names=(),
    )
    features = random.standard_normal((size.images, FEATURE_SIZE), np.float32)
    return Problem(task, features, random.integers(0, size.seen_pairs, size.images, np.int32))
