r"""CSP: Nayak, Yu and Bach, "Learning to Compose Soft Prompts", ICLR 2023.

    python -m hidc_tce_jax.main --config=configs/csp.py:ut_zappos \
        --config.data.root=ut-zap50k

docs/methods.md has the evidence for the presets, and each departure from the paper.
"""

from typing import Any

from hidc_tce_jax.methods.csp import CSPSettings
from hidc_tce_jax.presets import SOFT_PROMPTS, in_large_steps, make_config


def get_config(preset: str = "") -> Any:
    return make_config(
        preset,
        method="csp",
        model=CSPSettings(),
        common=SOFT_PROMPTS,
        tuned=in_large_steps({"model.dropout": 0.1}),
    )
