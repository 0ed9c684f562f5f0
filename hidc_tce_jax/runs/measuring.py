"""Scores a held-out split exactly as `predict` would answer it."""

import dataclasses

import numpy as np

from hidc_tce_jax.evaluation.curves import Flips, exact_curve
from hidc_tce_jax.evaluation.deployed import accepted_protocol, deployed_protocol
from hidc_tce_jax.evaluation.protocols import Metric, Protocol
from hidc_tce_jax.runs.folder import HeldOut
from hidc_tce_jax.scoring.predictor import Predictor, accepted


def deployed_protocols(
    predictor: Predictor, held: HeldOut, precision: float | None, adapt: bool
) -> dict[str, Protocol]:
    is_seen, candidates = ~predictor.fitted.spec.is_unseen(held.labels), len(predictor.pairs)
    sides = predictor.sides(predictor.score_chunks(held.features))
    answers = sides.answers(predictor.bias, predictor.calibration.temperature)
    protocols = {"deployed": deployed_protocol(answers, held.labels, is_seen, candidates)}
    if precision is not None:
        thresholds = predictor.thresholds(precision)
        marks = accepted(answers, thresholds, predictor.calibration.is_familiar(held.features))
        right, expected = answers.right(held.labels), thresholds[0].coverage
        protocols["accepted"] = accepted_protocol(marks, right, is_seen, expected)
    if adapt:
        adapting = dataclasses.replace(predictor, adapts=True)
        adapted = adapting.answers(adapting.score_chunks(held.features))
        protocols["transductive"] = deployed_protocol(adapted, held.labels, is_seen, candidates)

    own_side = np.arange(len(is_seen)), (~is_seen).astype(int)
    is_first = (sides.pairs[own_side] == held.labels).all(axis=1)
    with np.errstate(invalid="ignore"):
        gaps = np.where(is_first, sides.scores[:, 0] - sides.scores[:, 1], np.nan)
    best = float(exact_curve(Flips(gaps, is_seen)).hm.max())
    return protocols | {"best_bias": {"hm": Metric(best, "listed")}}
