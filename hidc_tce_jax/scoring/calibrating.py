"""Fits a calibration by maximum likelihood. Its only labels are the validation set's."""

import functools
import math
from collections.abc import Callable

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.optimize import brentq
from scipy.special import expit

from hidc_tce_jax.arrays import evenly
from hidc_tce_jax.data.labels import BLANK, kinds_of, rows_of
from hidc_tce_jax.methods._new_words import TINY, have_photos
from hidc_tce_jax.scoring import column_scores
from hidc_tce_jax.scoring.calibration import Calibration, World, image_weights, log_odds
from hidc_tce_jax.scoring.column_calibration import ColumnCalibration
from hidc_tce_jax.scoring.familiarity import Familiarity, fit_familiarity
from hidc_tce_jax.scoring.fitted import Fitted
from hidc_tce_jax.scoring.sides import find_sides, softmax
from hidc_tce_jax.scoring.text_mix import PairTexts, TextMix

_MOST_IMAGES = 4096
_MOST_SCORES = 2**22  # That the temperature is fitted on.
_NEARLY_NONE = 1e-6
_TEXT_SHARES = np.arange(20) / 20


def calibrate(
    measured: Fitted,
    features: Float[np.ndarray, "images size"],
    labels: Int[np.ndarray, "images columns"],
    deployed: Fitted,
    training_sample: Callable[[Fitted], Float[np.ndarray, "_ size"] | None],
) -> Calibration:
    """The images are held out from `measured`. `deployed` is the same model, or its refit."""
    spec, rows = measured.spec, evenly(len(labels), _MOST_IMAGES)
    features, labels = features[rows], labels[rows]

    @functools.cache
    def familiarity() -> Familiarity:
        # A refit's fine-tuned backbone gives other features than the held-out ones.
        is_alike = measured.tuned_digest == deployed.tuned_digest
        sample = training_sample(measured if is_alike else deployed)
        if sample is not None and is_alike:
            return fit_familiarity(sample, features)
        # Its limit must come from images that it was not fitted on.
        own = features if sample is None else sample
        return fit_familiarity(own[::2], own[len(own) > 1 :: 2])

    if spec.vocabulary.columns:
        columns = functools.cache(lambda: _calibrate_columns(measured, features, labels))
        return Calibration(familiarity=familiarity, columns=columns)

    is_seen, listed = ~spec.is_unseen(labels), spec.task.listed_pairs
    few = evenly(len(labels), max(_MOST_SCORES // len(listed), 256))
    scores = np.concatenate(list(measured.score_chunks(features[few], listed)))
    temperature = fit_temperature(
        scores,
        rows_of(labels[few], listed),
        spec.is_unseen(listed),
        image_weights(labels[few], is_seen[few], deployed.spec.unseen_share or 0.5),
    )

    @functools.cache
    def world(name: str) -> World:
        pairs = spec.candidates(name)
        chunks = measured.score_chunks(features, pairs)
        sides = find_sides(chunks, pairs, spec.is_unseen(pairs), temperature)
        bias = temperature * even_log_odds(sides.log_masses, labels, is_seen)
        return World(bias, sides, labels, is_seen)

    @functools.cache
    def prior() -> Float[np.ndarray, "attributes objects"] | None:
        sample = training_sample(deployed)
        return None if sample is None else _implied_prior(deployed, sample, temperature)

    def text_mix(texts: PairTexts) -> TextMix | None:
        attributes, objects = have_photos(spec.task)
        columns = rows_of(listed, texts.pairs)
        kept = (columns >= 0) & attributes[listed[:, 0]] & objects[listed[:, 1]]
        share, truth = deployed.spec.unseen_share or 0.5, rows_of(labels[few], listed[kept])
        bias = world("listed").even_bias + temperature * log_odds(share)
        head = (scores + bias * spec.is_unseen(listed))[:, kept] / temperature
        text = texts.logits(features[few])[:, columns[kept]]
        weights, rows = image_weights(labels[few], is_seen[few], share), truth >= 0
        inputs = (x[rows] for x in (head, text, truth, weights))
        return fit_text_mix(listed[kept], *inputs) if rows.any() else None

    return Calibration(temperature, world, prior=prior, familiarity=familiarity, text_mix=text_mix)


def fit_text_mix(
    pairs: Int[np.ndarray, "pairs 2"],
    head: Float[np.ndarray, "images pairs"],
    text: Float[np.ndarray, "images pairs"],
    columns: Int[np.ndarray, " images"],
    weights: Float[np.ndarray, " images"],
) -> TextMix:
    """From the two sources' logits. The text counts by its marginals, which every pair has."""
    one_side = np.zeros(len(pairs), bool)
    text_temperature = fit_temperature(text, columns, one_side, weights)
    chances, _ = softmax(text / text_temperature)
    marginals = (np.array([np.bincount(ids, row)[ids] for row in chances]) for ids in pairs.T)
    by_words = sum(np.log(np.maximum(own, TINY)) for own in marginals)
    losses = {}
    for share in _TEXT_SHARES.tolist():
        mixed = (1 - share) * head + share * by_words
        temperature = fit_temperature(mixed, columns, one_side, weights)
        right = softmax(mixed / temperature)[0][np.arange(len(mixed)), columns]
        by_pair = np.bincount(columns, -weights * np.log(right + TINY))
        losses[TextMix(text_temperature, share, temperature)] = by_pair
    # A head may fail on an unseen pair wholly, and validation has few. So the text gets the largest
    # share that is within one standard error, over pairs, of the best.
    best = min(losses.values(), key=np.sum)
    return [mix for mix, own in losses.items() if (own - best).sum() <= np.linalg.norm(own - best)][
        -1
    ]


def _calibrate_columns(
    fitted: Fitted,
    features: Float[np.ndarray, "images size"],
    labels: Int[np.ndarray, "images columns"],
) -> ColumnCalibration:
    columns, seen = fitted.spec.vocabulary.columns, fitted.spec.pairs["train"]
    is_unseen = kinds_of(labels, seen)["unseen"]
    chunks = column_scores.cell_probabilities(fitted, features)
    temperatures = []
    for cells, trained, parts in zip(labels.T, seen.T, zip(*chunks, strict=True), strict=True):
        # A cell that training lacked is all but ruled out, and would flatten every other answer.
        rows = (cells != BLANK) & np.isin(cells, trained)
        scores = np.log(np.maximum(np.concatenate(parts)[rows], 1e-30))
        no_sides, weights = (
            np.zeros(scores.shape[1], bool),
            np.ones(len(scores)) / max(len(scores), 1),
        )
        temperatures.append(fit_temperature(scores, cells[rows], no_sides, weights))
    best = column_scores.best_answers(fitted, features, temperatures)
    beams = column_scores.find_beams(fitted, features)
    return ColumnCalibration(
        np.array(temperatures),
        labels,
        is_unseen,
        np.array([best.value_probabilities, best.cell_probabilities], np.float32),
        np.array([best.has_value(columns, labels), best.cells == labels]),
        beams.log_probabilities,
        beams.is_unseen,
        (beams.cells == labels[:, None]).all(axis=2),
    )


def fit_temperature(
    scores: Float[np.ndarray, "images pairs"],
    columns: Int[np.ndarray, " images"],
    is_unseen: Bool[np.ndarray, " pairs"],
    weights: Float[np.ndarray, " images"],
) -> float:
    """Each image counts among the pairs of its own side, so that no bias matters."""
    true_scores = scores[np.arange(len(scores)), columns]
    usable = true_scores > -np.inf
    scores, columns, weights = scores[usable], columns[usable], weights[usable]
    is_rival = (is_unseen == is_unseen[columns, None]) & (scores > -np.inf)
    leads = np.where(is_rival, scores - true_scores[usable, None], 0)
    if not (spread := float(weights @ np.abs(leads).max(axis=1))):
        return 1.0
    logits = np.where(is_rival, leads / spread, -np.inf)
    # As if one more image had a random label (Platt), or a faultless set would give certainty.
    wanted = weights @ leads.mean(axis=1, where=is_rival) / (len(leads) + 2)

    def slope(log_sharpness: float) -> float:
        probabilities, _ = softmax(logits * math.exp(log_sharpness))
        return weights @ (probabilities * leads).sum(axis=1) - wanted

    return spread / math.exp(_root(slope, -3, 8))


def even_log_odds(
    log_masses: Float[np.ndarray, "images 2"],
    labels: Int[np.ndarray, "images 2"],
    is_seen: Bool[np.ndarray, " images"],
) -> float:
    """The shift at which the unseen side's mean probability is these images' share, less that
    share's log-odds. It has a limit as the share nears 0 or 1, so one kind of image is enough."""
    usable = np.isfinite(log_masses).all(axis=1)
    if not usable.any():
        return 0.0
    odds, is_seen = log_masses[usable, 1] - log_masses[usable, 0], is_seen[usable]
    share = float(np.clip(1 - is_seen.mean(), _NEARLY_NONE, 1 - _NEARLY_NONE))
    weights = image_weights(labels[usable], is_seen, share)
    reach = float(np.abs(odds).max()) - log_odds(_NEARLY_NONE / 2)
    shift = _root(lambda shift: weights @ expit(odds + shift) - share, -reach, reach)
    return shift - log_odds(share)


def _root(rising: Callable[[float], float], low: float, high: float) -> float:
    """Or the end that is nearer to one."""
    if rising(low) >= 0:
        return low
    return high if rising(high) <= 0 else brentq(rising, low, high, xtol=1e-4)


def _implied_prior(
    fitted: Fitted, features: Float[np.ndarray, "images size"], temperature: float
) -> Float[np.ndarray, "attributes objects"]:
    """The mean over training images of a pair's odds against all seen pairs. For a seen pair it is
    its mean probability; for an unseen one, the normaliser of Mahajan et al., 2025."""
    spec, pairs = fitted.spec, fitted.spec.candidates("all")
    is_unseen, totals = spec.is_unseen(pairs), np.full(len(pairs), -np.inf)
    for scores in fitted.score_chunks(features, pairs):
        logits = scores / temperature
        _, seen = softmax(logits[:, ~is_unseen])
        odds = (logits - np.where(seen > -np.inf, seen, np.inf)[:, None]).T
        totals = np.logaddexp(totals, softmax(odds)[1])
    prior = np.zeros(len(pairs), np.float32)
    for side in (is_unseen, ~is_unseen):
        prior[side] = softmax(totals[None, side])[0][0]
    return prior.reshape(spec.task.num_attributes, -1)
