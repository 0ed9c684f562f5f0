"""Each part of calibration, on images whose true probabilities are known."""

import numpy as np
import pytest
from scipy.special import logit, softmax
from scipy.stats import binomtest

from hidc_tce_jax import InputError
from hidc_tce_jax.data.labels import Labels
from hidc_tce_jax.data.unseen_share import estimate_unseen_share
from hidc_tce_jax.scoring.accepting import find_threshold
from hidc_tce_jax.scoring.adapting import check_size, frequency_ratios
from hidc_tce_jax.scoring.calibrating import even_log_odds, fit_temperature
from hidc_tce_jax.scoring.calibration import image_weights
from hidc_tce_jax.scoring.familiarity import fit_familiarity
from hidc_tce_jax.scoring.sides import find_sides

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
    labels, is_seen = PAIRS[columns], ~IS_UNSEEN[columns]
    temperature = fit_temperature(scores, columns, IS_UNSEEN, image_weights(labels, is_seen, 0.5))
    assert temperature == pytest.approx(scale, rel=0.03)
    masses = find_sides([scores], PAIRS, IS_UNSEEN, temperature).log_masses
    for share in (0.05, 0.5):
        shift = even_log_odds(masses, labels, is_seen) + logit(share)
        found = softmax(scores / temperature + shift * IS_UNSEEN, axis=1)
        true = softmax(likelihoods + np.log(prior_for(share)), axis=1)
        assert np.abs(found - true).max() < 0.04


def test_one_large_unseen_pair_does_not_decide():
    labels = np.repeat(PAIRS[:3], [50, 100, 1], axis=0)
    weights = image_weights(labels, np.arange(151) < 50, 0.22)
    assert np.add.reduceat(weights, [0, 50, 150]) == pytest.approx([0.78, 0.2, 0.02])


def test_a_small_faultless_set_gives_no_certainty_and_useless_scores_no_error():
    columns, even = np.arange(12), np.full(12, 1 / 12)
    temperature = fit_temperature(np.eye(12), columns, np.zeros(12, bool), even)
    assert softmax(np.eye(12)[0] / temperature)[0] == pytest.approx(1 - 11 / 12 / 14, abs=1e-3)
    for scores in (np.zeros((12, 12)), -np.eye(12), np.where(np.eye(12), -np.inf, 0)):
        assert 0 < fit_temperature(scores, columns, IS_UNSEEN, even) < 100


@pytest.mark.parametrize("bias", [-np.inf, -1.0, 0.0, 2.0])
def test_the_sides_give_the_whole_matrixs_answers_at_any_bias(bias):
    scores = draw(prior_for(0.5), 300)[0].round()  # With ties.
    scores[::7, IS_UNSEEN] = scores[1::7, :5] = -np.inf
    answers = find_sides(np.array_split(scores, 3), PAIRS, IS_UNSEEN, 1.7).answers(bias, 1.7)
    for row, pair, found in zip(scores, answers.pairs, answers.probabilities, strict=True):
        biased = row + np.where(IS_UNSEEN, bias, 0)
        best = max(range(12), key=lambda n: (biased[n], not IS_UNSEEN[n], -n))
        grid = softmax(biased / 1.7).reshape(3, 4)
        a, o = PAIRS[best]
        assert pair.tolist() == [a, o]
        assert found == pytest.approx([grid[a, o], grid[a].sum(), grid[:, o].sum()], abs=1e-6)


def test_a_threshold_is_the_lowest_that_wilsons_interval_allows():
    random = np.random.RandomState(0)
    probabilities = random.rand(150).round(2) ** 0.3
    right = random.rand(150) < probabilities
    lower = {
        low: binomtest(int(own.sum()), len(own)).proportion_ci(0.8, "wilson").low
        for low in probabilities
        for own in [right[probabilities >= low]]
    }
    found = find_threshold(probabilities, right, [np.ones(150)], 0.85)
    assert found.probability == min(low for low, bound in lower.items() if bound >= 0.85)
    assert found.coverage == pytest.approx(0.98 * np.mean(probabilities >= found.probability))
    harsher = [np.ones(150), np.where(right, 1.0, 2.0)]
    assert find_threshold(probabilities, right, harsher, 0.85).probability > found.probability
    refused = find_threshold(probabilities, right, [np.ones(150)], 0.999)
    assert refused == (np.inf, 0, pytest.approx(max(lower.values()), abs=1e-4))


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
    familiarity = fit_familiarity(ours[:300], ours[300:600])
    assert familiarity.admits(ours[600:]).mean() > 0.95
    for scale in (1, 0.01):
        assert not familiarity.admits(scale * theirs).any()


def test_the_unseen_share_counts_lone_products_and_reads_no_test_label():
    def share(groups, **splits):
        images = {
            s: [(f"{s}{n}", tuple(p)) for n, p in enumerate(splits[s].split())] for s in splits
        }
        pairs = {split: [pair for _, pair in own] for split, own in images.items()}
        return estimate_unseen_share(Labels.from_names(pairs, images), groups)

    train = "ax ax ax ay ay bx"
    assert share({}, train=train) == (1 + 1) / (6 + 2)
    assert share({"train3": "shoe", "train4": "shoe"}, train=train) == (3 + 1) / (6 + 2)
    for test in ("ax ax", "by by"):
        assert share({}, train=train, val="ax by", test=test) == (1 + 2 + 1) / (10 + 2)
