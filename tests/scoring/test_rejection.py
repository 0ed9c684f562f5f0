"""The promise of a precision, on held-out sets that are drawn from known populations."""

import numpy as np
import pytest
from scipy.stats import binomtest

from hidc_tce_jax.scoring.rejection import RISK, find_threshold

DRAWS = 100


def draw(random, products, combinations, *, photos=1, wrong_labels=0.0, failing=0.0):
    """Calibrated answers, but for wrong labels, and for new combinations that mostly fail.

    A product's photos are all alike. Half of the products show new combinations, if there are any.
    """
    probabilities = 1 - 0.6 * random.rand(products) ** 4
    chances, new = probabilities * (1 - wrong_labels), np.full(products, -1)
    if combinations:
        sizes = random.uniform(1, 4, combinations)
        new[::2] = random.choice(combinations, len(new[::2]), p=sizes / sizes.sum())
        quality = np.where(random.rand(combinations) < failing, 0.3, 1)
        chances[::2] *= quality[new[::2]]
    right = random.rand(products) < chances
    arrays = probabilities[:, None], right[:, None], new, np.arange(products)
    return [np.repeat(array, photos, axis=0) for array in arrays]


def true_precision(threshold, wrong_labels=0.0, failing=0.0, photos=1):
    probabilities = 1 - 0.6 * np.linspace(0, 1, 10_001) ** 4
    return (
        probabilities[probabilities >= threshold].mean() * (1 - wrong_labels) * (1 - 0.35 * failing)
    )


def simulate(precision, products, combinations, **population):
    """Gives the share of thresholds that fall short, and the mean coverage."""
    random, short, coverage = np.random.RandomState(0), [], []
    for _ in range(DRAWS):
        held_out = draw(random, products, combinations, **population)
        found = find_threshold(*held_out, precision, can_be_new=bool(combinations))
        coverage.append(found.coverage)
        short.append(
            bool(found.coverage) and true_precision(found.probability, **population) < precision
        )
    return np.mean(short), np.mean(coverage)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "products", "combinations", "population"),
    [
        (0.95, 1000, 0, {"wrong_labels": 0.04}),
        (0.95, 1000, 0, {"wrong_labels": 0.051}),
        (0.95, 1000, 0, {"wrong_labels": 0.06}),
        (0.95, 300, 0, {"wrong_labels": 0.05, "photos": 4}),
        (0.9, 500, 0, {"photos": 4}),
        (0.9, 2000, 20, {"failing": 0.1}),
        (0.9, 2000, 20, {"failing": 0.15}),
        (0.9, 2000, 20, {"failing": 0.3}),
        (0.8, 2000, 8, {"failing": 0.4}),
        (0.9, 1000, 10, {"failing": 0.15, "wrong_labels": 0.04, "photos": 4}),
        (0.9, 2000, 5, {"failing": 0.2}),
        (0.9, 2000, 3, {"failing": 0.3}),
    ],
)
def test_few_thresholds_fall_short(precision, products, combinations, population):
    assert simulate(precision, products, combinations, **population)[0] <= RISK


def test_enough_good_answers_are_mostly_accepted():
    # The true precision of 0.9 is reached with 94% of the images.
    assert simulate(0.9, 4000, 40)[1] > 0.75


def test_independent_images_get_the_bound_of_clopper_and_pearson():
    right = (np.arange(2000) % 20 > 0)[:, None]
    found = find_threshold(
        np.ones((2000, 1)), right, np.full(2000, -1), np.arange(2000), 0.9, False
    )
    exact = binomtest(1900, 2000).proportion_ci(1 - RISK).low  # Two sequences share the risk.
    assert found.highest_precision == pytest.approx(exact, abs=1e-4)


def test_copies_of_the_photos_add_no_certainty():
    once, four_times = (
        find_threshold(*draw(np.random.RandomState(0), 1000, 30, photos=n), 0.85) for n in (1, 4)
    )
    assert once.coverage > 0
    assert four_times == pytest.approx(once)


@pytest.mark.parametrize("combinations", [0, 1])
def test_without_new_combinations_to_learn_from_nothing_is_accepted(combinations):
    found = find_threshold(*draw(np.random.RandomState(0), 4000, combinations), 0.8)
    assert (found.probability, found.new_combinations) == (np.inf, combinations)


def test_a_threshold_must_pass_in_every_case():
    probabilities, right, *clusters = draw(np.random.RandomState(0), 4000, 40)
    worse = right & (np.arange(4000) % 50 < 47)[:, None]
    easy = find_threshold(probabilities, right, *clusters, 0.88)
    both = find_threshold(np.tile(probabilities, 2), np.hstack([right, worse]), *clusters, 0.88)
    assert easy.probability < both.probability < 1
