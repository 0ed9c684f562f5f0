import jax
import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import expit
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import f1_score
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.svm import LinearSVC

from hidc_tce_jax import InputError, svm
from hidc_tce_jax.methods.contract import Examples
from hidc_tce_jax.methods.redwine import RedWine, RedWineSettings
from hidc_tce_jax.methods.symnet import SymNet, SymNetSettings
from hidc_tce_jax.methods.visprod_svm import VisProdSVM
from hidc_tce_jax.svm import SVMSettings, fit_svms

from .methods.transcription import SEEN, TASK, build

_random = np.random.RandomState(0)
ROWS = _random.choice(8, 200, p=[0.3] + [0.1] * 7)
X = np.float32(_random.randn(8, 7)[ROWS] + _random.randn(200, 7))
EXAMPLES = Examples(X, *SEEN[ROWS].T, ROWS)


def slow_svm(x, is_positive, cost):
    """The squared hinge with balanced classes and no intercept, by a general minimiser."""
    signs = np.where(is_positive, 1, -1)
    weights = 0.5 / np.where(is_positive, is_positive.mean(), 1 - is_positive.mean())

    def objective(w):
        return w @ w / 2 + cost * weights @ np.maximum(0, 1 - signs * (x @ w)) ** 2

    return minimize(objective, np.zeros(x.shape[1])).x


def slow_platt(values, is_positive):
    targets = np.where(is_positive, 1 - 1 / (is_positive.sum() + 2), 1 / ((~is_positive).sum() + 2))

    def objective(line):
        logits = line[0] * values + line[1]
        return np.sum(np.logaddexp(0, logits) - targets * logits)

    return minimize(objective, [0, 0]).x


def slow_chance(labels, label):
    weights = slow_svm(X, labels == label, 0.1)
    slope, offset = slow_platt(X @ weights, labels == label)
    return expit(slope * (X @ weights) + offset)


def test_visprod_is_the_product_of_two_calibrated_svms():
    model, weights, _ = build("visprod_svm.py")
    fitted = jax.tree.map(jax.numpy.asarray, VisProdSVM.fit(SVMSettings(), TASK, EXAMPLES))
    chunks = model.score_chunks(weights._replace(buffers=fitted), X, TASK.listed_pairs)
    scores = np.concatenate(list(chunks))
    wanted = [
        slow_chance(EXAMPLES.attributes, a) * slow_chance(EXAMPLES.objects, o)
        for a, o in TASK.listed_pairs
    ]
    np.testing.assert_allclose(scores.T, wanted, atol=2e-3)


def test_redwine_composes_svm_weights():
    fitted = RedWine.fit(RedWineSettings(svm_cost=0.01), TASK, EXAMPLES)
    for name, labels in [("attribute", EXAMPLES.attributes), ("object", EXAMPLES.objects)]:
        wanted = [slow_svm(X, labels == label, 0.01) for label in range(4)]
        np.testing.assert_allclose(fitted[f"{name}_vectors"], wanted, atol=1e-3)


def test_symnet_weighs_objects_by_their_rarity():
    fitted = SymNet.fit(SymNetSettings(), TASK, EXAMPLES)
    wanted = [-np.log(np.mean(label == EXAMPLES.objects)) for label in range(4)]
    np.testing.assert_allclose(fitted["class_weights"], wanted, rtol=1e-5)


def test_the_search_takes_the_cost_with_the_best_cross_validated_f1(monkeypatch):
    monkeypatch.setattr(svm, "COSTS", (1e-5, 1.0))
    x, is_positive = X + np.float32(2), ROWS == 0

    def f1(cost):
        return np.mean([
            f1_score(is_positive[held], x[held] @ slow_svm(x[kept], is_positive[kept], cost) > 0)
            for kept, held in StratifiedKFold(4).split(x, is_positive)
        ])  # fmt: skip

    found = fit_svms(x, ROWS, 1, SVMSettings(svm_cost=1e-3, svm_search=True))
    wanted = slow_svm(x, is_positive, max(svm.COSTS, key=f1))
    np.testing.assert_allclose(found.weights[0], wanted, atol=2e-3)


def scikit_learns(cost):
    problem = {"C": cost, "fit_intercept": False, "class_weight": "balanced"}
    return LinearSVC(**problem, dual=False, tol=1e-7, max_iter=10**5)


@pytest.mark.parametrize(("size", "cost"), [(7, 0.1), (7, 1e4), (60, 0.1), (60, 10), (300, 1)])
def test_svms_and_their_calibration_are_scikit_learns(size, cost, monkeypatch):
    """The cases sample the Hessian, need float64 for it, or have fewer images than features."""
    monkeypatch.setattr(svm, "_CLASSES_PER_BLOCK", 3)
    random = np.random.RandomState(size)
    x = np.maximum(0.5 * random.randn(8, size)[ROWS] + random.randn(200, size) + 1, 0)
    found, every = fit_svms(x, ROWS, 8, SVMSettings(cost)), np.arange(200)
    for label, (weights, slope, offset) in enumerate(zip(*found, strict=True)):
        wanted = scikit_learns(cost).fit(x, label == ROWS)
        np.testing.assert_allclose(weights, wanted.coef_[0], atol=1e-3 * np.abs(weights).max())
        platt = CalibratedClassifierCV(FrozenEstimator(wanted), cv=[(every, every)])
        probabilities = platt.fit(x, label == ROWS).predict_proba(x)[:, 1]
        np.testing.assert_allclose(expit(slope * (x @ weights) + offset), probabilities, atol=1e-3)


def test_the_search_chooses_as_scikit_learns_does_for_each_class():
    x, chosen = np.float64(X + 2), set()
    found = fit_svms(x, ROWS, 4, SVMSettings(svm_search=True))
    for label, weights in enumerate(found.weights):
        search = GridSearchCV(scikit_learns(1), {"C": svm.COSTS}, scoring="f1", cv=4)
        best = search.fit(x, label == ROWS).best_estimator_
        np.testing.assert_allclose(weights, best.coef_[0], atol=1e-3 * np.abs(weights).max())
        chosen.add(best.C)
    assert len(chosen) > 1


@pytest.mark.parametrize("value", [0, 1e6])
def test_features_that_are_all_alike_give_each_class_its_frequency(value):
    found = fit_svms(np.full_like(X, value), ROWS, 8, SVMSettings())
    logits = found.slopes * value * found.weights.sum(axis=1) + found.offsets
    np.testing.assert_allclose(expit(logits), np.bincount(ROWS) / 200, atol=0.01)


@pytest.mark.parametrize("search", [False, True])
def test_classes_with_one_image_or_none_are_fitted(search):
    labels = np.array([0] * 199 + [1])
    found = fit_svms(X, labels, 3, SVMSettings(svm_search=search))
    assert all(np.isfinite(part).all() for part in found)
    assert found.weights[1] @ X[-1] > 0
    assert not found.weights[2].any()
    assert expit(found.offsets[2]) < 1e-9


def test_a_cost_of_zero_is_refused():
    with pytest.raises(InputError, match="svm_cost must be above 0"):
        build("redwine.py", {"model.svm_cost": 0})
