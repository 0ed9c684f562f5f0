r"""LabelEmbed: Elhoseiny et al., ICCV 2013, as Misra et al., CVPR 2017, adapt it.

    python -m hidc_tce_jax.main --config=configs/labelembed.py:ut_zappos \
        --config.data.root=ut-zap50k

docs/methods.md has the evidence for the presets, and each departure from the paper.
"""

from typing import Any

from hidc_tce_jax.methods.labelembed import LabelEmbedSettings
from hidc_tce_jax.presets import Changes, for_mit_states, for_own_data, make_config

_PUBLISHED: Changes = {
    "optimizer.kind": "sgd",
    "optimizer.learning_rate": 0.01,
    "optimizer.weight_decay": 5e-5,
    "train.epochs": 1000,
}
_PRESETS: dict[str, Changes] = for_mit_states({"train.epochs": 800})
_TUNED: dict[str, Changes] = {
    "ut_zappos": {"train.epochs": 300},
    # Chosen on held-out training pairs. A longer run comes to name seen pairs alone.
    "ut_zappos_old": {
        "model.negatives": "root_frequency",
        "model.frequency_root": 1.0,
        "train.epochs": 20,
    },
    **for_own_data(
        {"optimizer.kind": "adam", "optimizer.learning_rate": 3e-4, "train.epochs": 100}
    ),
}


def get_config(preset: str = "") -> Any:
    return make_config(
        preset,
        method="labelembed",
        model=LabelEmbedSettings(),
        common=_PUBLISHED,
        presets=_PRESETS,
        tuned=_TUNED,
    )
