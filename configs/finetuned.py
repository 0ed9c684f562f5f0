r"""The recommended model on DINOv2-small, whose last four blocks are fine-tuned.

    python -m hidc_tce_jax.main --config=configs/finetuned.py:ut_zappos \
        --config.data.root=ut-zap50k

docs/finetuning.md has the settings, and docs/results.md the scores to expect.
"""

from typing import Any

from hidc_tce_jax.methods.recommended import RecommendedSettings
from hidc_tce_jax.presets import RECOMMENDED_FEATURES, Changes, make_config

_COMMON: Changes = {
    **RECOMMENDED_FEATURES,
    "data.default_weights": "facebook/dinov2-small",
    "data.resolutions": (140,),
    "data.dtype": "auto",
    "model.ensemble": True,
    "model.input_dropout": 0.375,
    "optimizer.kind": "adamw",
    "optimizer.learning_rate": 1.5e-3,
    "optimizer.weight_decay": 0.2,
    "optimizer.rate_decay": 0.88,
    "optimizer.warmup_epochs": 0.25,
    "optimizer.cosine": True,
    "optimizer.clip_norm": 1.0,
    "finetune.rates": "blocks.8-11=1e-4,last_norm=1e-4",
    "finetune.frozen_epochs": 6,
    "finetune.patch_dropout": 0.5,
    "train.batch_size": 32,
    "train.fewest_steps": 24,
    "train.epochs": 10,
    "train.keep": "last",
    "train.validate_every": 10,  # The last epoch is kept, so validating others would only cost.
    "train.checkpoint_seconds": 120.0,
}
_VARIANTS: dict[str, Changes] = {
    "resnet18": {
        "data.default_weights": "microsoft/resnet-18",
        "data.resolutions": (128, 224),  # The second stays frozen, and gives another view.
        "finetune.rates": "stages.2-3=4e-4",
        "finetune.batch_norm": True,
        "finetune.patch_dropout": 0.0,
        "train.batch_size": 64,  # A CPU then trains on 50% more images a second.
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
