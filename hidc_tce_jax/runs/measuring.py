"""Scores a held-out split of pairs exactly as `predict` would answer it."""

import dataclasses

import numpy as np

from hidc_tce_jax.evaluation.answers import Answers
from hidc_tce_jax.evaluation.curves import BiasThresholds, exact_curve
from hidc_tce_jax.evaluation.deployed import accepted_protocol, deployed_protocol
from hidc_tce_jax.evaluation.protocols import Metric, Protocol
from hidc_tce_jax.runs.folder import HeldOut
from hidc_tce_jax.scoring.predictor import Predictor


def deployed_protocols(
    predictor: Predictor, held: HeldOut, precision: float | None, adapt: bool
) -> dict[str, Protocol]:
    is_seen = ~predictor.fitted.spec.is_unseen(held.labels)
    candidates = "listed" if predictor.world == "listed" else "open_world"

    def protocol(answers: Answers) -> Protocol:
        right, chance = answers.right(predictor.columns, held.labels), 1 / len(predictor.pairs)
        return deployed_protocol(answers.probabilities[:, 0], right, is_seen, candidates, chance)

    parts = [
        (*each.answers(), *each.best_by_side()) for each in predictor.posteriors(held.features)
    ]
    *fields, best_pairs, log_masses = map(np.concatenate, zip(*parts, strict=True))
    answers = Answers(*fields)
    protocols = {"deployed": protocol(answers)}
    if precision is not None:
        thresholds = predictor.thresholds(precision)
        protocols["accepted"] = accepted_protocol(
            predictor.accepted(held.features, answers.probabilities, thresholds),
            answers.right(predictor.columns, held.labels),
            is_seen,
            thresholds[0].expected_coverage(~is_seen),
            candidates,
        )
    if adapt:
        adapting = dataclasses.replace(predictor, adapts=True)
        protocols["transductive"] = protocol(adapting.answers(held.features))

    true_side = np.arange(len(is_seen)), (~is_seen).astype(int)
    is_first = (best_pairs[true_side] == held.labels).all(axis=1)
    with np.errstate(invalid="ignore"):
        gaps = np.where(is_first, log_masses[:, 0, 0] - log_masses[:, 1, 1], np.nan)
    best = float(exact_curve(BiasThresholds(gaps, is_seen)).hm.max())
    return protocols | {"best_bias": {"hm": Metric(best, candidates)}}
