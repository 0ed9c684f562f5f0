r"""CoOp: Zhou et al., "Learning to Prompt for Vision-Language Models", IJCV 2022.

    python -m hidc_tce_jax.main --config=configs/coop.py:ut_zappos \
        --config.data.root=ut-zap50k

docs/methods.md has the evidence for the presets, and each departure from the paper.
"""

from typing import Any

from hidc_tce_jax.methods._soft_prompts import PromptSettings
from hidc_tce_jax.presets import SOFT_PROMPTS, in_large_steps, make_config


def get_config(preset: str = "") -> Any:
    return make_config(
        preset,
        method="coop",
        model=PromptSettings(),
        common=SOFT_PROMPTS,
        tuned=in_large_steps({}),
    )
