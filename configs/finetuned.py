r"""The recommended model, on ResNet-18 twice: fine-tuned at 128 pixels, and frozen at 224.

    python -m hidc_tce_jax.main --config=configs/finetuned.py:ut_zappos \
        --config.data.root=ut-zap50k

docs/finetuning.md has the settings, and docs/results.md the scores to expect.
"""

from typing import Any

from hidc_tce_jax.methods.recommended import RecommendedSettings
from hidc_tce_jax.presets import RECOMMENDED_FEATURES, THREE_BACKBONES, Changes, make_config

_COMMON: Changes = {
    **RECOMMENDED_FEATURES,
    "data.dtype": "auto",
    # The frozen copy gives a second view, and the average beats the tuned network alone.
    "data.resolutions": (128, 224),
    "model.ensemble": True,
    "optimizer.learning_rate": 2e-3,
    "optimizer.rate_decay": 0.8,
    # On validation this beat a rate of 3e-5, and three stages with augmentation.
    "finetune.rates": "stages.2-3=1.5e-4",
    "finetune.frozen_epochs": 4,
    "finetune.smooth_decay": 0.4,
    "train.batch_size": 64,
    "train.epochs": 7,
    "train.checkpoint_seconds": 120.0,
}
_VARIANTS: dict[str, Changes] = {
    "accurate": THREE_BACKBONES,
    "record": {
        **THREE_BACKBONES,
        "data.default_weights": THREE_BACKBONES["data.default_weights"] + ",microsoft/resnet-18",
        "data.resolutions": (*THREE_BACKBONES["data.resolutions"], 224),
    },
}


def get_config(preset: str = "") -> Any:
    return make_config(
        preset,
        method="recommended",
        model=RecommendedSettings(),
        common=_COMMON,
        variants=_VARIANTS,
    )
