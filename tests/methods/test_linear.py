"""The config `linear` against scikit-learn's own pipeline."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from hidc_tce_jax.regression import COSTS, fit_regressions


def probabilities(fitted, features, start, end):
    odds = np.exp(features @ fitted["kernel"] + fitted["offsets"])[:, start:end]
    return odds / odds.sum(axis=1, keepdims=True)


def test_each_column_has_scikit_learns_probabilities_whatever_cells_it_lacks():
    random = np.random.RandomState(0)
    labels = np.column_stack([random.choice(cells, 300) for cells in ([0, 2, 3, -1], [0, 1], [1])])
    features = random.randn(300, 6) + np.tile(labels, 2)
    fitted = fit_regressions(features, labels, (4, 2, 2), list(map(str, range(300))), cost=0.1)
    for index, (start, end) in enumerate([(0, 4), (4, 6)]):
        rows = labels[:, index] >= 0
        peer = LogisticRegression(C=0.1).fit(features[rows], labels[rows, index])
        found = probabilities(fitted, features, start, end)[:, peer.classes_]
        assert found == pytest.approx(peer.predict_proba(features), abs=0.01)
    assert probabilities(fitted, features, 6, 8)[:, 1] == pytest.approx(1)


def test_the_cost_is_tuned_on_whole_groups():
    """Copies of one photo on both sides would favour the C that learns the labels by heart."""
    random = np.random.RandomState(0)
    labels = random.randint(0, 2, (400, 1))
    features = random.randn(400, 300) + 0.1 * labels
    features, labels = features.repeat(4, axis=0), labels.repeat(4, axis=0)

    def size(groups, cost=0.0):
        fitted = fit_regressions(features, labels, (2,), list(map(str, groups)), cost)
        return np.linalg.norm(fitted["kernel"])

    by_product = np.arange(400).repeat(4)
    assert size(by_product, COSTS[0]) <= size(by_product) < size(np.arange(1600))
