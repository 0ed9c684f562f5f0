r"""The config to pick for accuracy, on any data.

    python -m hidc_tce_jax.main --config=configs/recommended.py:ut_zappos \
        --config.data.root=ut-zap50k

docs/results.md has the scores to expect, and the evidence for each choice.
"""

from typing import Any

from hidc_tce_jax.methods.recommended import RecommendedSettings
from hidc_tce_jax.presets import RECOMMENDED_FEATURES, THREE_BACKBONES, Changes, make_config

_COMMON: Changes = {
    **RECOMMENDED_FEATURES,
    "data.dtype": "auto",
    "model.input_dropout": 0.375,
    "optimizer.kind": "adamw",
    "optimizer.weight_decay": 0.5,
    "optimizer.learning_rate": 3e-3,
    "optimizer.rate_decay": 0.88,
    "train.batch_size": 256,
    "train.fewest_steps": 24,
    "train.epochs": 24,
    "train.keep": "last",
}
_PRESETS: dict[str, Changes] = {"demo": {"train.batch_size": 64}}
_VARIANTS: dict[str, Changes] = {"accurate": THREE_BACKBONES}


def get_config(preset: str = "") -> Any:
    return make_config(
        preset,
        method="recommended",
        model=RecommendedSettings(),
        common=_COMMON,
        presets=_PRESETS,
        variants=_VARIANTS,
    )
