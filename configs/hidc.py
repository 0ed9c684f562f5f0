"""HiDC"""

from typing import Any

from hidc_tce_jax.methods.hidc import HiDCSettings
from hidc_tce_jax.presets import make_config

_COMMON = {
    "model.composition_activation": "relu",
    "model.anchor_activation": "relu",
    "model.negatives": "seen",
    "model.detach_anchor": True,
    "optimizer.learning_rate": 3e-4,
    "optimizer.weight_decay": 5e-5,
}


def get_config(preset: str = "") -> Any:
    return make_config(
        preset, method="hidc", model=HiDCSettings(), common=_COMMON, presets={}, variants={}
    )
