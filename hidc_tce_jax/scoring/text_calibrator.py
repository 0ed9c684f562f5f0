"""Fits how much the text tower should count beside a trained head, once that has new words."""

import numpy as np
from jaxtyping import Float, Int

from hidc_tce_jax.arrays import softmax
from hidc_tce_jax.data.labels import rows_of
from hidc_tce_jax.methods._new_words import TINY, have_photos
from hidc_tce_jax.scoring.calibration import Calibration
from hidc_tce_jax.scoring.calibrator import Fold, fit_temperature, image_weights, images_to_fit
from hidc_tce_jax.scoring.predictor import Predictor
from hidc_tce_jax.scoring.text_mix import PairTexts, TextMix

_TEXT_WEIGHTS = np.arange(20) / 20


def calibrate_text(fold: Fold, calibration: Calibration, texts: PairTexts) -> TextMix | None:
    """Returns the mix, or None if no held-out image has words that both had training photos."""
    predictor = Predictor(fold.trained, calibration, "listed")
    listed, (attributes, objects) = predictor.pairs, have_photos(fold.trained.spec.task)
    trained, features, labels, _ = fold.at_most(images_to_fit(len(listed)))
    kept = attributes[listed[:, 0]] & objects[listed[:, 1]]
    truth = rows_of(labels, listed[kept])
    if not (rows := truth >= 0).any():
        return None
    scores = trained.scores(features, listed) + predictor.bias * predictor.is_unseen
    new_pairs = np.where(trained.spec.is_unseen(labels), rows_of(labels, listed), -1)
    weights = image_weights(new_pairs, predictor.unseen_share or 0.5)
    head, text = scores[:, kept] / calibration.temperature, texts.logits(features)[:, kept]
    return fit_text_mix(listed[kept], head[rows], text[rows], truth[rows], weights[rows])


def fit_text_mix(
    pairs: Int[np.ndarray, "pairs 2"],
    head: Float[np.ndarray, "images pairs"],
    text: Float[np.ndarray, "images pairs"],
    truth: Int[np.ndarray, " images"],
    weights: Float[np.ndarray, " images"],
) -> TextMix:
    """Fits the mix of two sets of logits. The text's enter by their marginals for each word."""
    all_seen = np.zeros(len(pairs), bool)
    text_temperature = fit_temperature(text, truth, all_seen, weights)
    probabilities, _ = softmax(text / text_temperature)
    marginals = (np.array([np.bincount(ids, row)[ids] for row in probabilities]) for ids in pairs.T)
    by_words = sum(np.log(np.maximum(marginal, TINY)) for marginal in marginals)
    losses = {}
    for text_weight in _TEXT_WEIGHTS.tolist():
        mixed = (1 - text_weight) * head + text_weight * by_words
        temperature = fit_temperature(mixed, truth, all_seen, weights)
        likelihoods = softmax(mixed / temperature)[0][np.arange(len(mixed)), truth]
        by_pair = np.bincount(truth, -weights * np.log(likelihoods + TINY))
        losses[TextMix(text_temperature, text_weight, temperature)] = by_pair
    # A head may fail on an unseen pair wholly, and validation has few. So the text gets the largest
    # weight that is within one standard error, over pairs, of the best.
    best = min(losses.values(), key=np.sum)
    excess = {mix: loss - best for mix, loss in losses.items()}
    return [mix for mix, loss in excess.items() if loss.sum() <= np.linalg.norm(loss)][-1]
