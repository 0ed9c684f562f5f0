r"""CSP: Nayak, Yu and Bach, "Learning to Compose Soft Prompts", ICLR 2023.

    python -m hidc_tce_jax.main --config=configs/csp.py:ut_zappos \
        --config.data.root=ut-zap50k

docs/methods.md has the evidence for the presets, and each departure from the paper.
"""

from typing import Any

from hidc_tce_jax.methods.csp import CSPSettings
from hidc_tce_jax.presets import IMAGE_TEXT, Changes, for_every_preset, make_config

_PUBLISHED: Changes = {
    **IMAGE_TEXT,
    "optimizer.learning_rate": 5e-5,
    "optimizer.weight_decay": 1e-5,
    "train.batch_size": 128,
    "train.epochs": 20,
}
# The text tower is nearly all of a step's cost, whatever the batch. So there are few, large steps.
_TUNED: Changes = {
    "model.dropout": 0.1,
    "optimizer.learning_rate": 0.05,
    "optimizer.rate_decay": 0.8,
    "train.batch_size": 2048,
    "train.epochs": 8,
    "train.validate_every": 2,
}
_SMALL_DATA: Changes = {**_TUNED, "train.batch_size": 512}


def get_config(preset: str = "") -> Any:
    return make_config(
        preset,
        method="csp",
        model=CSPSettings(),
        common=_PUBLISHED,
        tuned=for_every_preset(_TUNED) | {"custom": _SMALL_DATA, "demo": _SMALL_DATA},
    )
