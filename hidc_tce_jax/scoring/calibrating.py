"""Fits a calibration by maximum likelihood, on models' answers for images that they lacked."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int, Shaped
from scipy.optimize import brentq
from scipy.special import expit

from hidc_tce_jax.arrays import evenly, softmax
from hidc_tce_jax.data.labels import BLANK, kinds_of, rows_of
from hidc_tce_jax.data.value_pairs import first_new_pair
from hidc_tce_jax.methods._new_words import TINY, have_photos
from hidc_tce_jax.scoring import column_scores
from hidc_tce_jax.scoring.calibration import (
    USUAL_COLUMN_BIAS,
    WORLDS,
    BiasCalibration,
    Calibration,
    default_share,
    log_odds,
)
from hidc_tce_jax.scoring.held_out import HeldOutAnswers, Judged, judge
from hidc_tce_jax.scoring.predictor import Predictor
from hidc_tce_jax.scoring.spec import ModelSpec
from hidc_tce_jax.scoring.text_mix import PairTexts, TextMix
from hidc_tce_jax.scoring.trained_model import TrainedModel

# These bound the time of calibrating and the size of a saved model. Each leaves enough images.
_FEWEST_IMAGES = 2048
_MOST_ANSWERS = 2**17
_MOST_SCORES = 2**26
_MOST_FITTED_SCORES = 2**22
_NEARLY_NONE = 1e-6
_TEXT_SHARES = np.arange(20) / 20


class Fold(NamedTuple):
    """A model, and images that it did not train on. A validation set is one fold."""

    fitted: TrainedModel
    features: Float[np.ndarray, "images size"]
    labels: Int[np.ndarray, "images columns"]
    groups: Shaped[np.ndarray, " images"]

    def at_most(self, count: int) -> "Fold":
        rows = evenly(len(self.labels), count)
        return Fold(self.fitted, self.features[rows], self.labels[rows], self.groups[rows])


def calibrate(
    folds: Sequence[Fold], spec: ModelSpec, worlds: Sequence[str] = WORLDS
) -> Calibration:
    """Returns the temperatures, biases and held-out answers for the model that `spec` describes."""
    targets = 1 + 3 * len(spec.vocabulary.columns)
    folds = _thinned(folds, max(_MOST_ANSWERS // targets, _FEWEST_IMAGES))
    if not spec.vocabulary.is_pairs:
        calibration = Calibration(column_temperatures=_column_temperatures(folds))
    else:
        calibration = Calibration(_pair_temperature(folds, default_share(spec, spec.default_world)))
    return calibration._replace(
        worlds={name: _calibrate_bias(folds, calibration, spec, name) for name in worlds}
    )


def _thinned(folds: Sequence[Fold], most: int) -> list[Fold]:
    total = sum(len(fold.labels) for fold in folds)
    return [fold.at_most(-(-most * len(fold.labels) // total)) for fold in folds]


def _pair_temperature(folds: Sequence[Fold], unseen_share: float) -> float:
    # The folds divide the same pairs, so they all list the same.
    listed, parts = folds[0].fitted.spec.task.listed_pairs, []
    for fitted, features, labels, _ in _thinned(
        folds, max(_MOST_FITTED_SCORES // len(listed), 256)
    ):
        scores = np.concatenate(list(fitted.score_chunks(features, listed)))
        parts.append((scores, labels, np.broadcast_to(fitted.spec.is_unseen(listed), scores.shape)))
    scores, labels, is_unseen = map(np.concatenate, zip(*parts, strict=True))
    columns = rows_of(labels, listed)
    new_pairs = np.where(is_unseen[np.arange(len(columns)), columns], columns, -1)
    return fit_temperature(scores, columns, is_unseen, image_weights(new_pairs, unseen_share))


def _column_temperatures(folds: Sequence[Fold]) -> Float[np.ndarray, " columns"]:
    by_fold = []
    for fitted, features, labels, _ in folds:
        chunks, by_column = column_scores.cell_probabilities(fitted, features), []
        # The rows of new pairs are left out, since the bias will lift those.
        is_usual = (
            first_new_pair(fitted.spec.vocabulary.columns, labels, fitted.spec.pairs["train"]) < 0
        )
        for cells, trained, parts in zip(
            labels.T, fitted.spec.pairs["train"].T, zip(*chunks, strict=True), strict=True
        ):
            # A cell that training lacked is all but ruled out, and would flatten all other answers.
            rows = is_usual & (cells != BLANK) & np.isin(cells, trained)
            by_column.append((np.log(np.maximum(np.concatenate(parts)[rows], TINY)), cells[rows]))
        by_fold.append(by_column)
    temperatures = []
    for column in zip(*by_fold, strict=True):
        scores, cells = map(np.concatenate, zip(*column, strict=True))
        one_side, weights = (
            np.zeros(scores.shape[1], bool),
            np.ones(len(cells)) / max(len(cells), 1),
        )
        temperatures.append(fit_temperature(scores, cells, one_side, weights))
    return np.array(temperatures)


def _calibrate_bias(
    folds: Sequence[Fold], calibration: Calibration, spec: ModelSpec, world: str
) -> BiasCalibration:
    columns = spec.vocabulary.columns
    if spec.vocabulary.is_pairs:
        folds = _thinned(folds, max(_MOST_SCORES // len(spec.candidates(world)), _FEWEST_IMAGES))
    parts, new_pairs, is_unseen = [], [], []
    for fitted, features, labels, _ in folds:
        start = 0
        for posterior in Predictor(fitted, calibration, world, 0.0).posteriors(features):
            parts.append(judge(posterior, labels[start : (start := start + len(posterior))]))
        new_pairs.append(first_new_pair(columns, labels, fitted.spec.pairs["train"]))
        is_unseen.append(kinds_of(labels, fitted.spec.pairs["train"])["unseen"])
    judged: Judged = jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)
    pairs, labels = np.concatenate(new_pairs), np.concatenate([fold.labels for fold in folds])

    # Rows that share a new pair of values fail together, whatever their other cells are.
    causes = np.column_stack([pairs, np.where(pairs[:, None] >= 0, BLANK, labels)])
    numbers = np.unique(causes, axis=0, return_inverse=True)[1].ravel()
    new_combinations = np.where((pairs >= 0) | np.concatenate(is_unseen), numbers, -1)
    groups = np.unique(np.concatenate([fold.groups for fold in folds]), return_inverse=True)[1]
    held_out = HeldOutAnswers(judged, new_combinations.astype(np.int32), groups.astype(np.int32))

    log_totals = judged.log_totals[:, 0].astype(np.float64)
    if not spec.vocabulary.is_pairs:
        # The bias lifts only what a fold's terms cover, so no other new row can tell its size.
        terms = [(fold.fitted.spec.missing_pairs, fold.labels) for fold in folds]
        is_covered = np.concatenate([missing.covers(rows) for missing, rows in terms])
        if world == "listed" or not is_covered.any():
            return BiasCalibration(USUAL_COLUMN_BIAS, held_out)
        has_terms = np.concatenate([np.full(len(rows), bool(m.missing)) for m, rows in terms])
        rows = has_terms & (is_covered | (pairs < 0))
        log_totals, pairs = log_totals[rows], np.where(is_covered, new_combinations, -1)[rows]
    ratio = np.mean([math.log(fold.fitted.spec.unseen_ratio(world)) for fold in folds])
    # The last two terms are those of `Calibration.moved`.
    shift = balanced_log_odds(log_totals, pairs) + ratio - math.log(spec.unseen_ratio(world))
    return BiasCalibration(float(calibration.temperature * shift), held_out)


def image_weights(
    new_pairs: Int[np.ndarray, " images"], unseen_share: float
) -> Float[np.ndarray, " images"]:
    """They sum to 1, and the unseen images' to the share, if there are images of both kinds.

    `new_pairs` numbers each image's unseen pair, and is -1 for a seen one. An unseen pair weighs
    the root of its count: the next ones will be others, so one large pair must not decide.
    """
    _, pairs, counts = np.unique(new_pairs, return_inverse=True, return_counts=True)
    is_seen = new_pairs < 0
    weights = np.where(is_seen, 1, counts[pairs] ** -0.5)
    for images, share in ((is_seen, 1 - unseen_share), (~is_seen, unseen_share)):
        weights[images] *= share / (weights[images].sum() or 1)
    return weights / weights.sum()


def calibrate_text(fold: Fold, calibration: Calibration, texts: PairTexts) -> TextMix | None:
    """Returns how much the text tower should count beside the model, once it has new words."""
    predictor = Predictor(fold.fitted, calibration, "listed")
    listed, (attributes, objects) = predictor.pairs, have_photos(fold.fitted.spec.task)
    _, features, labels, _ = fold.at_most(max(_MOST_FITTED_SCORES // len(listed), 256))
    kept = attributes[listed[:, 0]] & objects[listed[:, 1]]
    truth = rows_of(labels, listed[kept])
    if not (rows := truth >= 0).any():
        return None
    scores = np.concatenate(list(fold.fitted.score_chunks(features, listed)))
    head = (scores + predictor.bias * predictor.is_unseen)[:, kept] / calibration.temperature
    new_pairs = np.where(fold.fitted.spec.is_unseen(labels), rows_of(labels, listed), -1)
    weights = image_weights(new_pairs, predictor.unseen_share or 0.5)
    inputs = head, texts.logits(features)[:, kept], truth, weights
    return fit_text_mix(listed[kept], *(array[rows] for array in inputs))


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


def fit_temperature(
    scores: Float[np.ndarray, "images pairs"],
    columns: Int[np.ndarray, " images"],
    is_unseen: Bool[np.ndarray, "*rows pairs"],
    weights: Float[np.ndarray, " images"],
) -> float:
    """Each image counts among the pairs of its own side, so that no bias matters."""
    true_scores = scores[np.arange(len(scores)), columns]
    usable = true_scores > -np.inf
    is_unseen = np.broadcast_to(is_unseen, scores.shape)[usable]
    scores, columns, weights = scores[usable], columns[usable], weights[usable]
    is_alike = is_unseen == np.take_along_axis(is_unseen, columns[:, None], axis=1)
    is_rival = is_alike & (scores > -np.inf)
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


def balanced_log_odds(
    log_masses: Float[np.ndarray, "images 2"], new_pairs: Int[np.ndarray, " images"]
) -> float:
    """The shift at which the unseen side's mean probability is these images' share, less that
    share's log-odds. It has a limit as the share nears 0 or 1, so one kind of image is enough."""
    usable = np.isfinite(log_masses).all(axis=1)
    if not usable.any():
        return 0.0
    odds, new_pairs = log_masses[usable, 1] - log_masses[usable, 0], new_pairs[usable]
    share = float(np.clip(np.mean(new_pairs >= 0), _NEARLY_NONE, 1 - _NEARLY_NONE))
    weights = image_weights(new_pairs, share)
    reach = float(np.abs(odds).max()) - log_odds(_NEARLY_NONE / 2)
    shift = _root(lambda shift: weights @ expit(odds + shift) - share, -reach, reach)
    return shift - log_odds(share)


def _root(rising: Callable[[float], float], low: float, high: float) -> float:
    """Returns where the function is zero, or else the nearer end of the range."""
    if rising(low) >= 0:
        return low
    return high if rising(high) <= 0 else brentq(rising, low, high, xtol=1e-4)


def implied_prior(
    fitted: TrainedModel, features: Float[np.ndarray, "images size"], temperature: float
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
