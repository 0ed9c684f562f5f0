"""One-versus-rest linear SVMs with Platt calibration, fitted by scikit-learn on the host."""

import concurrent.futures
import dataclasses
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from feature_extraction.common.cores import usable_cores
from feature_extraction.common.errors import InputError
from feature_extraction.common.progress import progress_bar

COSTS = tuple(10.0**power for power in range(-5, 6))
_FOLDS = 4
# liblinear copies the features for each fit, at 16 bytes a value.
_MOST_THREADS = 8
_CERTAIN = 30.0  # A logit.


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
    features: Float[np.ndarray, "images size"],
    labels: Int[np.ndarray, " images"],
    classes: int,
    settings: SVMSettings,
) -> Classifiers:
    """Fits an SVM for each class.

    A class that has no image, or all of them, gets zero weights and a constant probability.
    """
    features = features.astype(np.float64)
    pool = concurrent.futures.ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS))
    fits = []
    try:
        with progress_bar(classes, 0, "SVM") as bar:
            for fit in pool.map(
                lambda label: _fit(features, labels == label, settings), range(classes)
            ):
                fits.append(fit)
                bar.update()
    finally:
        pool.shutdown(cancel_futures=True)  # Ctrl-C must not wait for every class.
    return Classifiers(*(np.array(field, np.float32) for field in zip(*fits, strict=True)))


def _fit(
    features: Float[np.ndarray, "images size"],
    is_positive: Bool[np.ndarray, " images"],
    settings: SVMSettings,
) -> tuple[Float[np.ndarray, " size"], float, float]:
    # Imported here because it takes a second, and most runs never need it.
    from sklearn.model_selection import GridSearchCV
    from sklearn.svm import LinearSVC

    rarer = min(is_positive.sum(), (~is_positive).sum())
    if not rarer:
        return np.zeros(features.shape[1]), 0.0, _CERTAIN if is_positive.any() else -_CERTAIN
    # The primal solver draws nothing at random, so every seed and every thread gets the same.
    svm = LinearSVC(C=settings.svm_cost, dual=False, fit_intercept=False, class_weight="balanced")
    if settings.svm_search and rarer >= _FOLDS:
        search = GridSearchCV(svm, {"C": COSTS}, scoring="f1", cv=_FOLDS)
        svm = search.fit(features, is_positive).best_estimator_
    else:
        svm.fit(features, is_positive)
    return svm.coef_[0], *_calibrate(svm, features, is_positive)


def _calibrate(
    svm: Any, features: Float[np.ndarray, "images size"], is_positive: Bool[np.ndarray, " images"]
) -> tuple[float, float]:
    """Returns Platt's slope and offset, fitted on the training set."""
    from sklearn.calibration import CalibratedClassifierCV
    from sklearn.frozen import FrozenEstimator

    everything = np.arange(len(features))
    platt = CalibratedClassifierCV(FrozenEstimator(svm), cv=[(everything, everything)])
    platt.fit(features, is_positive)
    # The two parameters are private, so they are read off at the decision values 0 and -1.
    weights = svm.coef_[0]
    probes = np.outer([0, -1], weights / max(weights @ weights, 1e-300))
    probabilities = platt.predict_proba(probes)[:, 1]
    at_zero, at_minus_one = np.log(probabilities) - np.log1p(-probabilities)
    return float(at_zero - at_minus_one), float(at_zero)
