r"""PairAE (GenModel): Nan et al., AAAI 2019. A reconstruction.

    python -m hidc_tce_jax.main --config=configs/pairae.py:ut_zappos \
        --config.data.root=ut-zap50k

docs/methods.md has the evidence for the presets, and each departure from the paper.
"""

from typing import Any

from hidc_tce_jax.methods.pairae import PairAESettings
from hidc_tce_jax.presets import Changes, for_own_data, make_config, word_rates

# Not confirmed against the paper.
_COMMON: Changes = {
    "optimizer.learning_rate": 1e-4,
    "optimizer.rate_decay": 0.9,
    "optimizer.rate_decay_epochs": 2,
    "train.batch_size": 128,
    "train.epochs": 60,
}
_TUNED: dict[str, Changes] = {
    "ut_zappos": {
        "data.standardize": True,
        "model.size": 256,
        "model.dropout": 0.1,
        "model.margin": 2.0,
        "model.negatives": "root_frequency",
        "model.frequency_root": 4.0,
        "optimizer.learning_rate": 2e-3,
        "optimizer.group_rates.pair_encoder": 2e-4,
        **word_rates(2e-2),
        "optimizer.rate_decay": 0.83,
        "optimizer.rate_decay_epochs": 1,
        "train.batch_size": 512,
        "train.balance": 0.25,
        "train.epochs": 12,
    },
    **for_own_data({"optimizer.learning_rate": 3e-4, "optimizer.rate_decay": 1.0}),
}


def get_config(preset: str = "") -> Any:
    return make_config(
        preset, method="pairae", model=PairAESettings(), common=_COMMON, tuned=_TUNED
    )
