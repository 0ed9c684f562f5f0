"""A predictor's numbers as what `predict` returns, and what it says about them."""

import logging
from typing import Any, TypeAlias

import numpy as np
from jaxtyping import Float

from feature_extraction.store import Features
from hidc_tce_jax.evaluation.deployed import TARGETS
from hidc_tce_jax.scoring.accepting import Threshold
from hidc_tce_jax.scoring.predictor import Predictor, accepted

Probabilities: TypeAlias = Float[np.ndarray, "images classes"]

_LOG = logging.getLogger(__name__)


def explain(predictor: Predictor) -> None:
    """Says where the bias comes from, and what the probabilities are worth."""
    if not predictor.is_calibrated:
        _LOG.warning("The probabilities are not calibrated: this model has no held-out images.")
    if predictor.adapts:
        _LOG.info("Transductive: each answer depends on the other images given with it.")
    if predictor.given_bias is not None:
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


def explain_thresholds(thresholds: list[Threshold], precision: float) -> None:
    for target, threshold in zip(TARGETS, thresholds, strict=True):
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
            answers.append({"image": name, "predictions": predictions})
        if thresholds:
            best, is_familiar = (
                predictor.answers([scores]),
                predictor.calibration.is_familiar(found.features[rows]),
            )
            marks = accepted(best, thresholds, is_familiar)
            for answer, *rest in zip(
                answers[rows], *(x.tolist() for x in (is_familiar, marks, best[2])), strict=True
            ):
                answer |= _verdict(answer["predictions"], *rest)
    if not any(answer["predictions"] for answer in answers):
        _LOG.warning("The model rules out every one of these candidates.")
    return answers


def _verdict(
    predictions: list[dict[str, Any]], is_familiar: bool, marks: list[bool], chances: list[float]
) -> dict[str, Any]:
    columns = {
        column: [
            {"value": best[column], "probability": chances[n], "accepted": marks[n]}
            for best in predictions[:1]
        ]
        for n, column in enumerate(TARGETS[1:], start=1)
    }
    return {"accepted": marks[0] and bool(predictions), "familiar": is_familiar, "columns": columns}
