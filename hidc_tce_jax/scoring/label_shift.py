"""Estimates how common each pair is among unlabelled images, by EM (Saerens et al., 2002)."""

import numpy as np
from jaxtyping import Bool, Float

from feature_extraction.common.errors import InputError
from hidc_tce_jax.arrays import softmax
from hidc_tce_jax.scoring.trained_model import TrainedModel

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
    """Returns each pair's frequency in the images, over the `prior` of the probabilities.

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


def implied_prior(
    trained: TrainedModel, features: Float[np.ndarray, "images size"], temperature: float
) -> Float[np.ndarray, "attributes objects"]:
    """Returns the mean, over training images, of each pair's odds against all seen pairs.

    For a seen pair that is its mean probability. For an unseen one it is the normaliser of Mahajan
    et al., 2025.
    """
    spec, pairs = trained.spec, trained.spec.candidates("all")
    is_unseen, totals = spec.is_unseen(pairs), np.full(len(pairs), -np.inf)
    for scores in trained.score_chunks(features, pairs):
        logits = scores / temperature
        _, seen = softmax(logits[:, ~is_unseen])
        log_odds = (logits - np.where(seen > -np.inf, seen, np.inf)[:, None]).T
        totals = np.logaddexp(totals, softmax(log_odds)[1])
    prior = np.zeros(len(pairs), np.float32)
    for side in (is_unseen, ~is_unseen):
        prior[side] = softmax(totals[None, side])[0][0]
    return prior.reshape(spec.task.num_attributes, -1)
