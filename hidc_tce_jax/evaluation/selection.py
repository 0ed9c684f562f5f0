"""Which validation metric picks a run's best epoch."""

from hidc_tce_jax.data.labels import LabelIds, Vocabulary, rows_of
from hidc_tce_jax.evaluation.columns import COLUMN_ACCURACY
from hidc_tce_jax.settings import TrainSettings


def selection_metric(
    wanted: str, vocabulary: Vocabulary, seen_pairs: LabelIds, labels: LabelIds
) -> str:
    """Returns `wanted`, unless that is the default AUC and the validation set cannot give it."""
    is_seen = rows_of(labels, seen_pairs) >= 0
    if wanted != TrainSettings.select_by:
        return wanted
    if not vocabulary.is_pairs:
        return COLUMN_ACCURACY
    if not is_seen.any():
        return "hidc.h_mean"
    return "standard.seen_at_zero_bias" if is_seen.all() else wanted
