"""Estimates how common each pair is among unlabelled images, by EM (Saerens et al., 2002)."""

import numpy as np
from jaxtyping import Bool, Float

from feature_extraction.common.errors import InputError

# Each ratio has a gamma prior with mean 1, worth this many images. It keeps a small batch from
# changing much, and a rare pair from absorbing the model's mistakes.
_PRIOR_IMAGES = 10
_ROUNDS = 30
_MOST_SCORES = 2**26


def check_size(images: int, pairs: int) -> None:
    if images * pairs > _MOST_SCORES:
        raise InputError(
            f"Adapting holds every score, and {images:,} images by {pairs:,} candidates are more "
            f"than the limit of {_MOST_SCORES:,}. Give at most {_MOST_SCORES // pairs:,} images."
        )


def frequency_ratios(
    probabilities: Float[np.ndarray, "images pairs"],
    prior: Float[np.ndarray, " pairs"],
    is_unlisted: Bool[np.ndarray, " pairs"],
) -> Float[np.ndarray, " pairs"]:
    """Each pair's frequency among the images, over the `prior` that the probabilities assume.

    The unlisted pairs share one ratio: apart, some would grow on a listed look-alike's images.
    """
    probabilities = probabilities[probabilities.any(axis=1)]
    groups = np.where(is_unlisted, len(prior), np.arange(len(prior)))
    expected = np.bincount(groups, len(probabilities) * prior)
    ratios = np.ones(len(prior), probabilities.dtype)
    for _ in range(_ROUNDS):
        counts = np.bincount(groups, ratios * (1 / (probabilities @ ratios) @ probabilities))
        ratios[:] = ((counts + _PRIOR_IMAGES) / (expected + _PRIOR_IMAGES))[groups]
    return ratios
