"""A predictor's numbers as what `predict` returns, and what it says about them."""

import logging
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from jaxtyping import Float

from feature_extraction.store import Features
from hidc_tce_jax.data.labels import PAIR_COLUMNS
from hidc_tce_jax.scoring.accepting import Threshold
from hidc_tce_jax.scoring.predictor import Predictor, accepted

Probabilities: TypeAlias = Float[np.ndarray, "images classes"]

UNCALIBRATED = "The probabilities are not calibrated: this model has no held-out images."
_LOG = logging.getLogger(__name__)


def explain(predictor: Predictor) -> None:
    """Says where the bias comes from, and what the probabilities are worth."""
    if predictor.fitted.spec.new_words:
        _LOG.info("No held-out image has the new words, so their probabilities are a guess.")
        return
    if not predictor.is_calibrated:
        _LOG.warning(UNCALIBRATED)
    if predictor.adapts:
        _LOG.info("Transductive: each answer depends on the other images given with it.")
    if predictor.given_bias is not None or predictor.is_unseen.all():
        return
    if not predictor.is_unseen.any():
        _LOG.info("Every candidate was seen in training. For other pairs, use --candidates=all.")
    elif predictor.chosen_bias is None:
        _LOG.warning(
            "No bias is added to unseen pairs: the run has no validation set that one could "
            "be chosen on. Set one with --bias."
        )
    else:
        share, world = predictor.unseen_share, " for all pairs" * (predictor.world == "all")
        why = f"for an --unseen_share of {share:.2g}" if share else f"chosen on validation{world}"
        _LOG.info("Bias on unseen pairs: %.4g, %s", predictor.bias, why)


def explain_thresholds(
    targets: Sequence[str], thresholds: list[Threshold], precision: float
) -> None:
    for target, threshold in zip(targets, thresholds, strict=True):
        if threshold.coverage:
            _LOG.info(
                "The %s is accepted from a probability of %.3f: expect %.0f%% of the images.",
                *(target, threshold.probability, 100 * threshold.coverage),
            )
        else:
            _LOG.warning(
                "No %s is accepted: the held-out images support a precision of %.3f at most, not "
                "%s. That takes a better model, or more images.",
                *(target, np.floor(1000 * threshold.most) / 1000, precision),
            )


def probability_matrix(
    predictor: Predictor, features: Float[np.ndarray, "images size"], column: int | None
) -> Probabilities:
    chunks = map(predictor.probabilities, predictor.score_chunks(features))
    if column is None:
        return np.concatenate(list(chunks))
    task, values = predictor.fitted.spec.task, predictor.pairs[:, column]
    count = (task.num_attributes, task.num_objects)[column]
    return np.array([np.bincount(values, row, count) for chunk in chunks for row in chunk])


def ranked_values(
    values: Sequence[str], probabilities: Float[np.ndarray, " values"], top_k: int
) -> list[dict[str, Any]]:
    best = np.argsort(-probabilities, kind="stable")[:top_k]
    return [
        {"value": values[n], "probability": min(float(probabilities[n]), 1.0)}
        for n in best
        if probabilities[n]
    ]


def describe(
    predictor: Predictor, found: Features, top_k: int, thresholds: list[Threshold] | None
) -> list[dict[str, Any]]:
    vocabulary = predictor.fitted.spec.vocabulary
    answers: list[dict[str, Any]] = []
    for scores in predictor.score_chunks(found.features):
        rows = slice(len(answers), len(answers) + len(scores))
        for name, own, probabilities in zip(
            found.files[rows], scores, predictor.probabilities(scores), strict=True
        ):
            predictions = [
                {
                    "attribute": vocabulary.attributes[predictor.pairs[column, 0]],
                    "object": vocabulary.objects[predictor.pairs[column, 1]],
                    "score": float(own[column] + predictor.bias * predictor.is_unseen[column]),
                    "seen": not predictor.is_unseen[column],
                    "probability": float(probabilities[column]),
                }
                for column in predictor.rank(own, top_k)
            ]
            columns = {
                one.name: ranked_values(one.values, np.bincount(ids, probabilities), top_k)
                for one, ids in zip(vocabulary.as_columns, predictor.pairs.T, strict=True)
            }
            answers.append({"image": name, "predictions": predictions, "columns": columns})
            # Whether named columns are pairs depends on their cells, so both kinds answer alike.
            for first in predictions[: bool(predictor.fitted.spec.settings.data.columns)]:
                values = dict(zip(columns, map(first.get, PAIR_COLUMNS), strict=True))
                about = {key: first[key] for key in ("probability", "seen")}
                answers[-1]["combination"] = {"values": values, **about}
        if thresholds:
            best, is_familiar = (
                predictor.answers([scores]),
                predictor.calibration.is_familiar(found.features[rows]),
            )
            marks = accepted(best, thresholds, is_familiar)
            for answer, *rest in zip(
                answers[rows], *(x.tolist() for x in (is_familiar, marks, best[2])), strict=True
            ):
                _add_verdict(answer, *rest)
    if not any(answer["predictions"] for answer in answers):
        _LOG.warning("The model rules out every one of these candidates.")
    return answers


def _add_verdict(
    answer: dict[str, Any], is_familiar: bool, marks: list[bool], chances: list[float]
) -> None:
    """In a column it is about the best pair's value, which is listed however it ranks."""
    for best in answer["predictions"][:1]:
        for n, (part, ranked) in enumerate(
            zip(PAIR_COLUMNS, answer["columns"].values(), strict=True), 1
        ):
            if best[part] not in [one["value"] for one in ranked]:
                ranked.append({"value": best[part], "probability": chances[n]})
            next(one for one in ranked if one["value"] == best[part])["accepted"] = marks[n]
    answer |= {"accepted": marks[0] and bool(answer["predictions"]), "familiar": is_familiar}
