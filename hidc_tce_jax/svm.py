"""One-versus-rest linear SVMs with Platt calibration, fitted on the host.

Each minimises |w|^2 / 2 + sum_i cost_i max(0, 1 - sign_i w . x_i)^2, with costs that balance its
two sides, as scikit-learn's `LinearSVC` does. Newton's method finds the minimum. A block of classes
takes its steps together, so that they share each pass over the features.
"""

import concurrent.futures
import dataclasses
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import linalg
from scipy.special import expit
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

from feature_extraction.common.cores import usable_cores
from feature_extraction.common.errors import InputError
from feature_extraction.common.progress import progress_bar
from hidc_tce_jax.arrays import evenly

COSTS = tuple(10.0**power for power in range(-5, 6))
_FOLDS = 4
_CERTAIN = 30.0  # A logit.
_CLASSES_PER_BLOCK, _MOST_THREADS = 24, 8
_GROWTH = 1.15  # Of the sample that estimates the Hessian, in each step.
_MOST_STEPS = 200
_TOLERANCE = 1e-8  # A fit ends when a step would gain less than this fraction of the objective.

Features = Float[np.ndarray, "images size"]
Sides = Bool[np.ndarray, "classes images"]  # Whether an image is of a class.
PerImage = Float[np.ndarray, " images"]


@dataclasses.dataclass(frozen=True)
class SVMSettings:
    svm_cost: float = 0.1
    svm_search: bool = False

    def __post_init__(self) -> None:
        if self.svm_cost <= 0:
            raise InputError(f"config.model.svm_cost must be above 0, not {self.svm_cost}.")


class Classifiers(NamedTuple):
    """Calibrated SVMs: P(class | x) = sigmoid(slope * (weights . x) + offset)."""

    weights: Float[np.ndarray, "classes size"]
    slopes: Float[np.ndarray, " classes"]
    offsets: Float[np.ndarray, " classes"]


def fit_svms(
    features: Features, labels: Int[np.ndarray, " images"], classes: int, settings: SVMSettings
) -> Classifiers:
    """Fits an SVM for each class.

    A class that has no image, or all of them, gets zero weights and a constant probability.
    """
    features, counts = features.astype(np.float64), np.bincount(labels, minlength=classes)[:classes]
    rarer = np.minimum(counts, len(labels) - counts)
    weights, slopes = np.zeros((classes, features.shape[1])), np.zeros(classes)
    offsets = np.where(counts, _CERTAIN, -_CERTAIN)
    fitted, size = np.flatnonzero(rarer), _CLASSES_PER_BLOCK
    blocks = [fitted[start : start + size] for start in range(0, len(fitted), size)]

    def fit(block: Int[np.ndarray, " some"]) -> int:
        sides, costs = labels[None] == block[:, None], np.full(len(block), settings.svm_cost)
        if settings.svm_search and (can_fold := rarer[block] >= _FOLDS).any():
            costs[can_fold] = _best_costs(features, sides[can_fold])
        weights[block] = _solve(features, sides, costs[:, None] * _balance(sides), weights[block])
        for row, values, side in zip(block, weights[block] @ features.T, sides, strict=True):
            slopes[row], offsets[row] = _calibrate(values, side)
        return len(block)

    pool = concurrent.futures.ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS))
    # NumPy and SciPy each have threads of their own, which would wait for each other's cores.
    with threadpool_limits(1), progress_bar(classes, classes - len(fitted), "SVM") as bar:
        try:
            for count in pool.map(fit, blocks):
                bar.update(count)
        finally:
            pool.shutdown(cancel_futures=True)  # Ctrl-C must not wait for every class.
    return Classifiers(*(field.astype(np.float32) for field in (weights, slopes, offsets)))


def _balance(sides: Sides, is_used: Sides | bool = True) -> Float[np.ndarray, "classes images"]:
    """Returns each image's weight. Each side's add up to half the number of images in use."""
    positive, negative = (np.sum(s & is_used, axis=1, keepdims=True) for s in (sides, ~sides))
    return is_used * (positive + negative) / (2 * np.where(sides, positive, negative))


def _best_costs(features: Features, sides: Sides) -> Float[np.ndarray, " classes"]:
    """Returns for each class the lowest of the costs that have the best cross-validated F1."""
    # Imported here because it takes a second, and most runs never need it.
    from sklearn.model_selection import StratifiedKFold

    is_held = np.zeros((_FOLDS, *sides.shape), bool)
    for row, side in enumerate(sides):
        for fold, (_, held) in enumerate(StratifiedKFold(_FOLDS).split(side, side)):
            is_held[fold, row, held] = True
    scores = np.zeros((len(COSTS), len(sides)))
    for held in is_held:
        balance, weights = _balance(sides, ~held), np.zeros((len(sides), features.shape[1]))
        for total, cost in zip(scores, COSTS, strict=True):
            weights = _solve(features, sides, cost * balance, weights)
            found, true = held & (weights @ features.T > 0), held & sides
            total += 2 * (found & true).sum(axis=1) / (found.sum(axis=1) + true.sum(axis=1))
    return np.array(COSTS)[scores.argmax(axis=0)]


def _solve(
    features: Features,
    sides: Sides,
    costs: Float[np.ndarray, "classes images"],
    start: Float[np.ndarray, "classes size"],
) -> Float[np.ndarray, "classes size"]:
    """Returns each class's minimum, searched from `start`."""
    weights, signs, rows = start.copy(), np.where(sides, 1.0, -1.0), list(range(len(sides)))
    slacks = 1 - signs * (weights @ features.T)
    for step in range(_MOST_STEPS):
        forces = np.stack([2 * costs[row] * slacks[row].clip(0) for row in rows])
        gradients = weights[rows] - (signs[rows] * forces) @ features
        directions = np.stack(
            [
                -_newton(features, 2 * costs[row] * (force > 0), sides[row], gradient, step)
                for row, force, gradient in zip(rows, forces, gradients, strict=True)
            ]
        )
        unfinished = []
        for row, force, gradient, direction, change in zip(
            rows,
            forces,
            gradients,
            directions,
            signs[rows] * (directions @ features.T),
            strict=True,
        ):
            weight = weights[row]
            objective = (weight @ weight + force @ slacks[row]) / 2
            if -gradient @ direction > _TOLERANCE * objective:
                length = _step_length(weight, direction, slacks[row], change, costs[row])
                weight += length * direction
                slacks[row] -= length * change
                unfinished.append(row)
        if not (rows := unfinished):
            break
    return weights


def _newton(
    features: Features,
    curvatures: PerImage,
    is_positive: Bool[np.ndarray, " images"],
    gradient: Float[np.ndarray, " size"],
    step: int,
) -> Float[np.ndarray, " size"]:
    """Returns the gradient divided by the Hessian, I + sum_i curvature_i x_i x_i^T.

    Early steps, in which most images are inside the margin, estimate it from some of each side.
    """
    size, rows, roots = len(gradient), [], []
    for side in (is_positive, ~is_positive):
        inside = np.flatnonzero(side & (curvatures > 0))
        rows.append(some := inside[evenly(len(inside), int(2 * size * _GROWTH**step))])
        roots.append(np.sqrt(curvatures[some] * len(inside) / max(len(some), 1)))
    x = features[np.concatenate(rows)]
    x *= np.concatenate(roots)[:, None]
    if len(x) < size:  # Woodbury's identity has the smaller matrix.
        return gradient - _ridge_solve(x @ x.T, x @ gradient) @ x
    if np.vdot(x, x) < 1e6:  # Rounding then stays far below the identity.
        x, gradient = x.astype(np.float32), gradient.astype(np.float32)
    return _ridge_solve(x.T @ x, gradient).astype(np.float64)


def _ridge_solve(
    gram: Float[np.ndarray, "n n"], y: Float[np.ndarray, " n"]
) -> Float[np.ndarray, " n"]:
    # The second term keeps a singular matrix of huge numbers positive definite.
    gram.flat[:: len(y) + 1] += 1 + 1e-14 * gram.trace()
    root = linalg.cho_factor(gram.T, lower=True, overwrite_a=True, check_finite=False)
    return linalg.cho_solve(root, y, check_finite=False)


def _step_length(
    weight: Float[np.ndarray, " size"],
    direction: Float[np.ndarray, " size"],
    slacks: PerImage,
    changes: PerImage,
    costs: PerImage,
) -> float:
    """Returns the minimum along a direction, where the objective is piecewise quadratic."""
    low, high, length, pulls = 0.0, math.inf, 1.0, 2 * costs * changes
    for _ in range(_MOST_STEPS):
        left = slacks - length * changes
        inside = pulls * (left > 0)
        slope = (weight + length * direction) @ direction - inside @ left
        better = length - slope / (direction @ direction + inside @ changes)
        if abs(better - length) < 1e-3 * length:
            break
        low, high = (length, high) if slope < 0 else (low, length)
        length = better if low < better < high else (low + high) / 2
    return length


def _calibrate(values: PerImage, is_positive: Bool[np.ndarray, " images"]) -> tuple[float, float]:
    """Returns Platt's slope and offset, fitted on the training set by Newton's method."""
    positive, negative = is_positive.sum(), (~is_positive).sum()
    targets = np.where(is_positive, (positive + 1) / (positive + 2), 1 / (negative + 2))
    scale = values.std() or 1.0
    design = np.stack([values / scale, np.ones_like(values)])

    def loss(line: np.ndarray) -> float:
        logits = line @ design
        return np.log1p(np.exp(-np.abs(logits))).sum() + logits.clip(0).sum() - targets @ logits

    line = np.array([0, np.log((positive + 1) / (negative + 1))])
    value = loss(line)
    for _ in range(_MOST_STEPS):
        probabilities = expit(line @ design)
        gradient = design @ (probabilities - targets)
        hessian = design * (probabilities * (1 - probabilities)) @ design.T
        change = np.linalg.lstsq(hessian, gradient)[0]
        if gradient @ change < _TOLERANCE * value:
            break
        while (lower := loss(line - change)) > value:
            change /= 2
        line, value = line - change, lower
    return line[0] / scale, line[1]
