"""The interval against the textbook's, and its coverage of a difference that is known.

Run as a module, it prints the coverage that docs/comparing.md gives.
"""

import functools

import numpy as np
import pytest
from scipy import special, stats

from hidc_tce_jax.evaluation.curves import harmonic_mean
from hidc_tce_jax.evaluation.intervals import jackknife, make_blocks, paired_interval
from hidc_tce_jax.evaluation.measures import deployed_measures

# The logits of being right, for each method on seen and on unseen pairs.
SKILLS = np.array([[2.0, 0.5], [2.0, -0.3]])
# The deviations that pairs, images and seeds add, as on PACS, where pairs differ far more.
PAIR, METHOD_BY_PAIR, IMAGE, SEED, SEED_BY_PAIR = 1.0, 1.0, 1.0, 0.3, 0.3


def interval(rights, pairs, is_unseen, key="deployed.hm"):
    """`rights` is by method, split, seed and image. The other two are by split and image."""
    named = [[(str(pair),) for pair in of_split] for of_split in pairs]
    blocks, methods = make_blocks(named, [x.tolist() for x in is_unseen]), []
    for of_method in rights:
        measures = [
            [deployed_measures(right, {"seen": ~unseen, "unseen": unseen})[key] for right in seeds]
            for seeds, unseen in zip(of_method, is_unseen, strict=True)
        ]
        values = [
            [measure(np.ones(len(unseen), bool)) for measure in of_split]
            for of_split, unseen in zip(measures, is_unseen, strict=True)
        ]
        methods.append(jackknife(np.array(values), measures, blocks))
    return paired_interval(*methods, blocks)


@functools.cache
def true_gain():
    deviation = np.linalg.norm([PAIR, METHOD_BY_PAIR, IMAGE, SEED, SEED_BY_PAIR])
    noise = stats.norm.ppf((np.arange(9999) + 0.5) / 9999, scale=deviation)
    ours, theirs = harmonic_mean(*special.expit(SKILLS[..., None] + noise).mean(axis=2).T)
    return 100 * (ours - theirs)


def experiment(random, unseen_pairs, seeds, splits=1, pool=None, seen_pairs=8):
    """Two methods' answers. Each split draws its unseen pairs from a `pool` of so many."""
    count = seen_pairs + (pool or unseen_pairs)
    effects = PAIR * random.randn(count) + METHOD_BY_PAIR * random.randn(2, count)
    sizes = np.append(np.full(seen_pairs, 25), random.randint(40, 101, count - seen_pairs))
    rights, pairs = [], []
    for _ in range(splits):
        chosen = seen_pairs + random.permutation(count - seen_pairs)[:unseen_pairs]
        chosen = np.append(np.arange(seen_pairs), chosen)
        pairs.append(of_image := np.repeat(chosen, sizes[chosen]))
        by_pair = effects[:, None] + SEED_BY_PAIR * random.randn(2, seeds, count)
        logits = by_pair[..., of_image] + IMAGE * random.randn(len(of_image))
        logits += SKILLS[:, None, (of_image >= seen_pairs).astype(int)]
        logits += SEED * random.randn(2, seeds, 1)
        rights.append(random.logistic(size=len(of_image)) < logits)
    return list(zip(*rights, strict=True)), pairs, [x >= seen_pairs for x in pairs]


@pytest.mark.slow
@pytest.mark.parametrize("design", [(3, 2), (3, 1, 2, 3)])
def test_it_covers_the_true_gain_with_few_pairs_and_seeds(design):
    random = np.random.RandomState(0)
    found = [interval(*experiment(random, *design)) for _ in range(200)]
    # At a true 94%, 200 draws fall below 89% once in 500 times.
    assert np.mean([x.low <= true_gain() <= x.high for x in found]) >= 0.89
    assert np.mean([x.low <= true_gain() + 50 <= x.high for x in found]) < 0.89


def test_for_pairs_of_one_size_it_is_the_paired_t_interval():
    pairs = np.repeat(np.arange(4), 20)
    hits = np.array([[15, 9, 18, 12], [11, 8, 12, 12]])
    rights = (np.tile(np.arange(20), 4) < hits[:, pairs])[:, None, None]
    expected = stats.ttest_rel(*(5 * hits)).confidence_interval()
    once = interval(rights, [pairs], [pairs >= 0], "deployed.unseen")
    assert once == pytest.approx((13.75, *expected))
    # The same pairs in a second split are no new evidence.
    twice = interval(rights.repeat(2, axis=1), [pairs] * 2, [pairs >= 0] * 2, "deployed.unseen")
    assert twice == pytest.approx(once)


def test_where_only_the_seeds_differ_it_is_welchs_interval():
    pairs, hits = np.repeat(np.arange(3), 20), [np.array([15, 9, 18]), np.array([11, 8, 12, 12])]
    rights = [[np.tile(np.arange(20), 3) < of_method[:, None]] for of_method in hits]
    expected = stats.ttest_ind(5 * hits[0], 5 * hits[1], equal_var=False).confidence_interval()
    assert interval(rights, [pairs], [pairs >= 0], "deployed.unseen")[1:] == pytest.approx(expected)


def test_one_unseen_pair_gives_no_bounds_and_equal_methods_no_width():
    rights, pairs, is_unseen = experiment(np.random.RandomState(0), 1, 2)
    assert interval(rights, pairs, is_unseen)[1:] == (None, None)
    rights, pairs, is_unseen = experiment(np.random.RandomState(0), 1, 1, splits=3, pool=50)
    assert interval([rights[0]] * 2, pairs, is_unseen) == (0, 0, 0)


def test_many_pairs_are_left_out_in_even_blocks():
    pairs = [(str(n // 2),) for n in range(400)]
    (numbers,), unseen, seen = make_blocks([pairs], [[n < 128 for n in range(400)]])
    assert (unseen, seen) == (32, 32)
    assert (numbers[::2] == numbers[1::2]).all()
    assert np.bincount(numbers[:128]).tolist() == [4] * 32
    assert numbers[128:].min() == 32


if __name__ == "__main__":
    for design in [
        (2, 1),
        (2, 5),
        (3, 5),
        (4, 1),
        (4, 3),
        (4, 5),
        (18, 3),
        (3, 2, 5, 3),
        (3, 2, 5, 12),
    ]:
        random = np.random.RandomState(0)
        found = [interval(*experiment(random, *design)) for _ in range(1000)]
        print(design, np.mean([x.low <= true_gain() <= x.high for x in found]))
