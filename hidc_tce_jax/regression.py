"""A multinomial logistic regression for each column, fitted by scikit-learn on the host."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from feature_extraction.common.progress import progress_bar
from hidc_tce_jax.data.labels import BLANK
from hidc_tce_jax.data.names import draw
from hidc_tce_jax.settings import at_least

COSTS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
_COST_WITHOUT_SEARCH = 1.0  # It is scikit-learn's default.
_VALIDATION_FRACTION = 0.2
_UNTRAINED_LOGIT = -30.0  # For a cell that no training row has.


@dataclasses.dataclass(frozen=True)
class RegressionSettings:
    # The inverse of the L2 penalty, which scikit-learn calls C. With 0 it is tuned for each column.
    cost: float = at_least(0, default=0.0)


def fit_regressions(
    features: Float[np.ndarray, "images size"],
    labels: Int[np.ndarray, "images columns"],
    sizes: Sequence[int],
    groups: Sequence[str],
    cost: float = 0.0,
) -> dict[str, np.ndarray]:
    """Returns the `kernel` and the `offsets` that give every column's logits, side by side.

    Each of a column's `sizes` cells is a class. C is tuned on a fifth of the groups.
    """
    in_val = np.array([draw(0, "cost", group) < _VALIDATION_FRACTION for group in groups], bool)
    kernels, offsets = [], []
    with progress_bar(len(sizes), 0, "column") as bar:
        for cells, size in zip(labels.T, sizes, strict=True):
            rows = cells != BLANK
            kernel, offset = np.zeros((features.shape[1], size)), np.full(size, _UNTRAINED_LOGIT)
            offset[classes := np.unique(cells[rows])] = 0
            if len(classes) > 1:
                x, y = features[rows], cells[rows]
                model = _fit(x, y, cost or _best_cost(x, y, in_val[rows]))
                # With two classes, scikit-learn keeps the second one's logit alone.
                modelled = classes[-len(model.coef_) :]
                kernel[:, modelled], offset[modelled] = model.coef_.T, model.intercept_
            kernels.append(kernel)
            offsets.append(offset)
            bar.update()
    return {
        "kernel": np.hstack(kernels).astype(np.float32),
        "offsets": np.concatenate(offsets).astype(np.float32),
    }


def _best_cost(
    features: Float[np.ndarray, "images size"],
    labels: Int[np.ndarray, " images"],
    in_val: Bool[np.ndarray, " images"],
) -> float:
    """Returns the most accurate C. The search ends when two larger ones in a row are no better."""
    if not in_val.any() or len(np.unique(labels[~in_val])) < 2:
        return _COST_WITHOUT_SEARCH
    scores = []
    for cost in COSTS:
        model = _fit(features[~in_val], labels[~in_val], cost)
        scores.append(model.score(features[in_val], labels[in_val]))
        if np.argmax(scores) < len(scores) - 2:
            break
    return COSTS[np.argmax(scores)]


def _fit(
    features: Float[np.ndarray, "images size"], labels: Int[np.ndarray, " images"], cost: float
) -> Any:
    # Imported here because it takes a second, and answering never needs it.
    from sklearn.linear_model import LogisticRegression

    with warnings.catch_warnings():
        # Many rare classes are usual in a catalogue, and do not mean that the labels are numbers.
        warnings.filterwarnings("ignore", "The number of unique classes")
        return LogisticRegression(C=cost, max_iter=500, tol=1e-3).fit(features, labels)
