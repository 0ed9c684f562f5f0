"""Each part of calibration, on images whose true probabilities are known."""

import numpy as np
import pytest
from scipy.special import logit, logsumexp, softmax

from hidc_tce_jax import InputError
from hidc_tce_jax.scoring.calibrator import balanced_log_odds, fit_temperature, image_weights
from hidc_tce_jax.scoring.label_shift import check_size, frequency_ratios
from hidc_tce_jax.scoring.outliers import fit_outlier_detector

PAIRS = np.indices((3, 4), np.int32).reshape(2, -1).T
IS_UNSEEN = PAIRS.sum(axis=1) % 3 == 0
MEANS = 0.6 * np.random.RandomState(0).randn(len(PAIRS), 8)


def prior_for(share):
    return np.where(IS_UNSEEN, share / IS_UNSEEN.sum(), (1 - share) / (~IS_UNSEEN).sum())


def draw(prior, count=20_000):
    """Gaussian classes: each image's log-likelihoods, and its class."""
    random = np.random.RandomState(1)
    columns = random.choice(len(PAIRS), count, p=prior)
    points = MEANS[columns] + random.randn(count, MEANS.shape[1])
    return points @ MEANS.T - (MEANS**2).sum(axis=1) / 2, columns


@pytest.mark.parametrize(("scale", "held_share"), [(0.01, 0.7), (3, 0.1), (1, 0), (500, 1)])
def test_any_held_out_set_gives_the_true_posterior_for_any_share(scale, held_share):
    likelihoods, columns = draw(prior_for(held_share))
    scores = scale * (likelihoods - 2.5 * IS_UNSEEN + 40)
    new_pairs = np.where(IS_UNSEEN[columns], columns, -1)
    temperature = fit_temperature(scores, columns, IS_UNSEEN, image_weights(new_pairs, 0.5))
    assert temperature == pytest.approx(scale, rel=0.03)
    masses = np.transpose(
        [logsumexp(scores[:, s] / temperature, axis=1) for s in (~IS_UNSEEN, IS_UNSEEN)]
    )
    for share in (0.05, 0.5):
        shift = balanced_log_odds(masses, new_pairs) + logit(share)
        found = softmax(scores / temperature + shift * IS_UNSEEN, axis=1)
        true = softmax(likelihoods + np.log(prior_for(share)), axis=1)
        assert np.abs(found - true).max() < 0.04


def test_one_large_unseen_pair_does_not_decide():
    weights = image_weights(np.repeat([-1, 4, 7], [50, 100, 1]), 0.22)
    assert np.add.reduceat(weights, [0, 50, 150]) == pytest.approx([0.78, 0.2, 0.02])


def test_a_small_faultless_set_gives_no_certainty_and_useless_scores_no_error():
    columns, even = np.arange(12), np.full(12, 1 / 12)
    temperature = fit_temperature(np.eye(12), columns, np.zeros(12, bool), even)
    assert softmax(np.eye(12)[0] / temperature)[0] == pytest.approx(1 - 11 / 12 / 14, abs=1e-3)
    for scores in (np.zeros((12, 12)), -np.eye(12), np.where(np.eye(12), -np.inf, 0)):
        assert 0 < fit_temperature(scores, columns, IS_UNSEEN, even) < 100


def test_em_finds_the_frequencies_and_a_few_images_change_little():
    assumed, true = prior_for(0.5), np.random.RandomState(0).dirichlet(np.ones(12))
    probabilities = softmax(draw(true)[0] + np.log(assumed), axis=1)
    nothing = np.zeros(12, bool)
    assert frequency_ratios(probabilities, assumed, nothing) * assumed == pytest.approx(
        true, abs=0.01
    )
    assert frequency_ratios(probabilities[:2], assumed, nothing) == pytest.approx(1, abs=0.2)
    assert len(set(frequency_ratios(probabilities, assumed, IS_UNSEEN)[IS_UNSEEN])) == 1
    with pytest.raises(InputError, match="at most 241 images"):
        check_size(242, 278_362)


def test_other_kinds_of_features_are_unfamiliar_at_any_scale():
    random = np.random.RandomState(0)
    ours, theirs = (
        random.randn(900, 5) @ random.randn(5, 64)
        + 0.5 * random.randn(900, 64)
        + 3 * random.rand(64)
        for _ in range(2)
    )
    familiarity = fit_outlier_detector(ours[:300], ours[300:600])
    assert familiarity.admits(ours[600:]).mean() > 0.95
    for scale in (1, 0.01):
        assert not familiarity.admits(scale * theirs).any()
