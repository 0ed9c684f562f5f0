import numpy as np
import pytest
from sklearn.calibration import calibration_curve
from sklearn.metrics import precision_recall_curve

from hidc_tce_jax.evaluation.deployed import precision_curve, reliability

RANDOM = np.random.RandomState(0)
PROBABILITIES = np.append(RANDOM.uniform(0.3, 1, 499), 1.0)
RIGHT = RANDOM.rand(500) < PROBABILITIES**2


def test_the_calibration_error_has_scikit_learns_bins():
    accuracy, mean = calibration_curve(RIGHT, PROBABILITIES, n_bins=15)
    counts = np.histogram(PROBABILITIES, 15, (0, 1))[0]
    expected = np.abs(accuracy - mean) @ counts[counts > 0] / 500
    assert reliability(PROBABILITIES, RIGHT).error == pytest.approx(expected)


def test_the_precision_curve_is_scikit_learns_with_ties_and_weights():
    tied, weights = PROBABILITIES.round(2), np.linspace(1, 3, 500)
    precision, _, thresholds = precision_recall_curve(RIGHT, tied, sample_weight=weights)
    curve = precision_curve(tied, RIGHT, weights)
    assert curve.thresholds[::-1] == pytest.approx(thresholds)
    assert curve.precision[::-1] == pytest.approx(precision[:-1])
    assert curve.coverage[5] == pytest.approx(
        np.average(tied >= curve.thresholds[5], weights=weights)
    )
