r"""An image-text model's own answers, without training.

    python -m hidc_tce_jax.main --config=configs/zero_shot.py:ut_zappos \
        --config.data.root=ut-zap50k

docs/text.md says how to name labels, and how to predict without any data.
"""

from typing import Any

from hidc_tce_jax.methods.zero_shot import ZeroShotSettings
from hidc_tce_jax.presets import IMAGE_TEXT, Changes, make_config

# The prompts are embedded before the first epoch, which only scores them.
_COMMON: Changes = {**IMAGE_TEXT, "train.epochs": 1}


def get_config(preset: str = "") -> Any:
    return make_config(preset, method="zero_shot", model=ZeroShotSettings(), common=_COMMON)
