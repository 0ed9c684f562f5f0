"""TCE"""

from typing import Any

from hidc_tce_jax.methods.tce import TCESettings
from hidc_tce_jax.presets import make_config

_COMMON = {
    "model.reconstruction": "mean_square",
    "optimizer.learning_rate": 3e-4,
    "optimizer.group_rates.attribute_embeddings": 1e-5,
}


def get_config(preset: str = "") -> Any:
    return make_config(
        preset, method="tce", model=TCESettings(), common=_COMMON, presets={}, variants={}
    )
