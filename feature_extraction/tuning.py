"""Which of a backbone's arrays are trained, and the backbone with other values for those.

An array goes by its dotted path, such as `stages.3.0.layers.1.kernel` or `blocks.9.fc1.bias`.
"""

import fnmatch
import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jaxtyping import PRNGKeyArray

from feature_extraction.backbones.adapters import ADDITIONS
from feature_extraction.backbones.convolution import NORM_ARRAYS, batch_norm, normed_layers
from feature_extraction.backbones.tower import ImageTower
from feature_extraction.common.errors import InputError, shown

Arrays = Mapping[str, Any]  # By path.
_WIDEST = "0.down.kernel", "0.lora_a"  # The last axis of one of these shows an addition's size.


class TrainablePaths(NamedTuple):
    additions: tuple[tuple[str, int], ...]  # Each one's path and size.
    rates: tuple[tuple[str, float], ...]  # Of each array that is trained.
    start: int | None  # The first block that changes. None if the stem does.


def plan_tuning(
    tower: ImageTower,
    patterns: Sequence[tuple[str, float]],
    sizes: Mapping[str, int],
    depth_decay: float = 1.0,
    with_norms: bool = False,
) -> TrainablePaths:
    """Returns what trains. The first pattern that matches an array gives its rate.

    `sizes` has the width of each kind of addition, such as adapters. Each block's rates are
    `depth_decay` times those of the block above. `with_norms` unfolds the batch norm of each
    convolution that trains.
    """
    additions = tuple(
        (f"{path}.{kind}", sizes[kind])
        for path, block in tower.layers.items()
        for kind in ADDITIONS
        if hasattr(block, kind)
        and any(p.endswith(kind) and _matches(p, f"{path}.{kind}") for p, _ in patterns)
    )
    paths = list(jax.eval_shape(lambda: arrays_of(_added(tower, additions, jax.random.key(0)))))
    chosen = {
        path: next((n for n, (pattern, _) in enumerate(patterns) if _matches(pattern, path)), None)
        for path in paths
    }
    if idle := [pattern for n, (pattern, _) in enumerate(patterns) if n not in chosen.values()]:
        raise InputError(
            f"The pattern {shown(idle[0])} matches no array of this backbone, or only those of an "
            f"earlier pattern. The backbone has {_describe(tower)}."
        )
    rates = {path: patterns[n][1] for path, n in chosen.items() if n is not None and patterns[n][1]}
    if not rates:
        raise InputError("Every pattern has a rate of 0, so there is nothing to fine-tune.")
    depths = {path: _depth(tower, path) for path in rates}
    used = tuple((a, size) for a, size in additions if any(_matches(a, path) for path in rates))
    normed = [p.removesuffix(".kernel") for p in rates if with_norms and p.endswith(".kernel")]
    whole = [*dict(used), *normed]
    if partly := [p for p in paths if p not in rates and any(_matches(a, p) for a in whole)]:
        raise InputError(
            f"Adapters, LoRA and a convolution with its batch norm are trained whole, but "
            f"{partly[0]} has a rate of 0."
        )
    last = len(tower.layers) - 1
    rates = {
        path: rate * depth_decay ** max(last - depths[path], 0) for path, rate in rates.items()
    }
    rates |= {path + NORM_ARRAYS[0]: rates[f"{path}.kernel"] for path in normed}
    first = min(depths.values())
    return TrainablePaths(used, tuple(rates.items()), None if first < 0 else first)


def _depth(tower: ImageTower, path: str) -> int:
    """Returns the number of an array's block: -1 in the stem, and one past the last in the head."""
    is_in = [tower.is_stem(path), *(_matches(block, path) for block in tower.layers), True]
    return is_in.index(True) - 1


def is_statistic(path: str) -> bool:
    """Says whether a batch norm updates the array, in place of the optimiser."""
    return path.endswith(NORM_ARRAYS[1:])


def _matches(pattern: str, path: str) -> bool:
    """Says whether a pattern names the path or one above it. A part may be a range, as in 9-11."""

    def fits(wanted: str, part: str) -> bool:
        if (ends := re.fullmatch(r"(\d+)-(\d+)", wanted)) and part.isdecimal():
            return int(ends[1]) <= int(part) <= int(ends[2])
        return fnmatch.fnmatchcase(part, wanted)

    wanted, parts = pattern.split("."), path.split(".")
    return len(wanted) <= len(parts) and all(map(fits, wanted, parts))


def _describe(tower: ImageTower) -> str:
    first, *_, last = list(tower.layers) * 2
    others = {path.split(".")[0] for path in arrays_of(tower)} - {first.split(".")[0]}
    return f"{first} to {last}, and {', '.join(sorted(others))}"


def arrays_of(tower: ImageTower) -> dict[str, Any]:
    flat = nnx.to_flat_state(nnx.state(tower))
    return {".".join(map(str, path)): variable.get_value() for path, variable in flat}


def first_arrays(
    tower: ImageTower, plan: TrainablePaths, key: PRNGKeyArray, unfolded: Arrays | None = None
) -> dict[str, Any]:
    """Returns the first values of the arrays that change: pretrained, or drawn for additions.

    A plan with norms takes those and their convolutions from a ResNet's `unfolded` arrays.
    """
    every = arrays_of(_added(tower, plan.additions, key))
    for path in normed_layers(dict(plan.rates)):
        assert unfolded
        every |= {name: x for name, x in unfolded.items() if name.startswith(f"{path}.")}
    return {path: every[path] for path in [*dict(plan.rates), *filter(is_statistic, every)]}


def with_arrays(tower: ImageTower, arrays: Arrays) -> ImageTower:
    """Returns a copy with these arrays. Their paths and shapes show which additions it needs."""
    additions = [
        (path.removesuffix(f".{end}"), array.shape[-1])
        for path, array in arrays.items()
        for end in _WIDEST
        if path.endswith(end)
    ]
    tuned = _added(tower, additions, jax.random.key(0))
    if normed := normed_layers(arrays):
        layers: Any = {".".join(map(str, path)): layer for path, layer in nnx.iter_modules(tuned)}
        for name in normed:
            layers[name].norm = nnx.data(batch_norm(len(arrays[f"{name}.bias"]), nnx.Rngs(0)))
    for path, variable in nnx.to_flat_state(nnx.state(tuned)):
        if (name := ".".join(map(str, path))) in arrays:
            variable.set_value(arrays[name])
    return tuned


def _added(tower: Any, additions: Iterable[tuple[str, int]], key: PRNGKeyArray) -> ImageTower:
    copy, rngs = nnx.clone(tower), nnx.Rngs(key)
    for path, size in additions:
        block, _, kind = path.rpartition(".")
        setattr(copy.layers[block], kind, nnx.data(ADDITIONS[kind](tower.config.width, size, rngs)))
    return copy


def digest_of(arrays: Arrays) -> str:
    """Returns a short hash. In a recipe, it tells one tuned backbone's features from another's."""
    digest = hashlib.sha256()
    for path in sorted(arrays):
        digest.update(path.encode())
        digest.update(np.ascontiguousarray(arrays[path]).data)
    return digest.hexdigest()[:16]
