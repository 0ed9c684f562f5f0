r"""Prompts and adapters: the base model of Yan and Feng, "TOMCAT", NeurIPS 2025.

    python -m hidc_tce_jax.main --config=configs/prompts_adapters.py:ut_zappos \
        --config.data.root=ut-zap50k

It wants an accelerator. docs/methods.md has each departure from the paper.
"""

from typing import Any

from hidc_tce_jax.methods.csp import CSPSettings
from hidc_tce_jax.presets import ADAPTERS, make_config


def get_config(preset: str = "") -> Any:
    common = {**ADAPTERS, "train.epochs": 20}
    return make_config(preset, method="prompts_adapters", model=CSPSettings(), common=common)
