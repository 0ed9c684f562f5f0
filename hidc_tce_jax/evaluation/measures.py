"""The metrics that get an interval, each as a function of the images that are kept."""

import numpy as np
from jaxtyping import Bool

from hidc_tce_jax.evaluation.columns import Kinds
from hidc_tce_jax.evaluation.curves import (
    BiasThresholds,
    exact_curve,
    find_bias_thresholds,
    harmonic_mean,
)
from hidc_tce_jax.evaluation.intervals import Measure
from hidc_tce_jax.evaluation.protocols import fraction_of, hidc_protocol
from hidc_tce_jax.evaluation.summary import Summary


def deployed_measures(right: Bool[np.ndarray, " images"], kinds: Kinds) -> dict[str, Measure]:
    def accuracy(kind: str, kept: Bool[np.ndarray, " images"]) -> float:
        return 100 * fraction_of(right[kept & kinds[kind]])

    def hm(kept: Bool[np.ndarray, " images"]) -> float:
        return float(harmonic_mean(accuracy("seen", kept), accuracy("unseen", kept)))

    return {"deployed.hm": hm, "deployed.unseen": lambda kept: accuracy("unseen", kept)}


def protocol_measures(summary: Summary) -> dict[str, Measure]:
    thresholds = find_bias_thresholds(summary, "closed_world")

    def auc(kept: Bool[np.ndarray, " images"]) -> float:
        """Returns the exact curve's, since the standard twenty biases jump when images leave."""
        rest = BiasThresholds(thresholds.points[kept], thresholds.is_seen[kept])
        return 100 * exact_curve(rest).auc

    def h_mean(kept: Bool[np.ndarray, " images"]) -> float:
        return 100 * hidc_protocol(summary, kept & ~summary.is_seen)["h_mean"].value

    return {"standard.auc": auc, "hidc.h_mean": h_mean}
