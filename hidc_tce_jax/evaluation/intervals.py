"""A confidence interval for the difference between two methods that were tested alike.

The images of a pair are alike, so four unseen pairs are a sample of four. A percentile bootstrap
of so few is far too narrow. Here the jackknife gives their variance, and Student's t the width.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import special

from hidc_tce_jax.data.names import draw

CONFIDENCE = 0.95
_MOST_BLOCKS = 32  # Of each kind. More pairs are left out several at a time.

# It gives one seed's metric on the marked images, in percent.
Measure = Callable[[Bool[np.ndarray, " images"]], float]


class Blocks(NamedTuple):
    """The images that are left out together. Those of unseen pairs have the first numbers."""

    by_split: list[Int[np.ndarray, " _"]]
    unseen: int
    seen: int


class Jackknife(NamedTuple):
    """A method's metric on all images, and its mean over the seeds without each block."""

    values: Float[np.ndarray, "splits seeds"]
    without: Float[np.ndarray, "blocks splits"]


class Interval(NamedTuple):
    """A difference. It has no bounds if only one pair was unseen."""

    mean: float
    low: float | None
    high: float | None


def make_blocks(
    pairs: Sequence[Sequence[tuple[str, ...]]], is_unseen: Sequence[Sequence[bool]]
) -> Blocks:
    """Takes each split's images. A pair that is unseen in several splits is one block."""
    by_split = [list(zip(*both, strict=True)) for both in zip(is_unseen, pairs, strict=True)]
    different = sorted(set().union(*by_split), key=lambda item: draw(0, *item[1]))
    numbers, counts = dict[tuple[bool, tuple[str, ...]], int](), list[int]()
    for kind in (True, False):
        of_kind = [item for item in different if item[0] == kind]
        numbers |= {item: sum(counts) + n % _MOST_BLOCKS for n, item in enumerate(of_kind)}
        counts.append(min(len(of_kind), _MOST_BLOCKS))
    return Blocks([np.array([numbers[item] for item in items]) for items in by_split], *counts)


def jackknife(
    values: Float[np.ndarray, "splits seeds"], measures: Sequence[Sequence[Measure]], blocks: Blocks
) -> Jackknife:
    """Takes a measure for each of the values."""
    without = [
        [
            np.mean([measure(numbers != block) for measure in by_seed])
            for by_seed, numbers in zip(measures, blocks.by_split, strict=True)
        ]
        for block in range(blocks.unseen + blocks.seen)
    ]
    return Jackknife(values, np.array(without))


def paired_interval(ours: Jackknife, baseline: Jackknife, blocks: Blocks) -> Interval:
    """Returns the mean gain over the baseline, with the variances of pairs, seeds and splits."""
    by_split = ours.values.mean(axis=1) - baseline.values.mean(axis=1)
    mean = float(by_split.mean())
    # A split that loses its only unseen pair has no metric, and is left out with it.
    without = np.ma.masked_invalid(ours.without - baseline.without).mean(axis=1)
    unseen, seen = (x.compressed() for x in (without[: blocks.unseen], without[blocks.unseen :]))
    if len(unseen) < 2:
        return Interval(mean, None, None)
    # Each part is a variance, with its degrees of freedom.
    parts = [((len(x) - 1) * x.var(), len(x) - 1) for x in (unseen, seen) if len(x) > 1]
    by_seed = (method.values.mean(axis=0) for method in (ours, baseline))
    parts += [(x.var() / (len(x) - 1), len(x) - 1) for x in by_seed if len(x) > 1]
    if freedom := len(by_split) - 1:
        # Splits differ mostly by their pairs, which are counted already.
        beyond = by_split.var() / freedom - sum(variance for variance, _ in parts)
        parts.append((max(beyond, 0), freedom))
    variances, freedoms = np.array(parts).T
    half = 0.0
    if total := variances.sum():
        freedom = 1 / ((variances / total) ** 2 / freedoms).sum()  # Welch and Satterthwaite's.
        half = float(special.stdtrit(freedom, (1 + CONFIDENCE) / 2) * np.sqrt(total))
    return Interval(mean, max(mean - half, -100.0), min(mean + half, 100.0))
