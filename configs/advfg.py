r"""AdvFG: Wei et al., ICCV 2019. A reconstruction.

    python -m hidc_tce_jax.main --config=configs/advfg.py:ut_zappos \
        --config.data.root=ut-zap50k

docs/methods.md has the evidence for the presets, and each departure from the paper.
"""

from typing import Any

from hidc_tce_jax.methods.advfg import AdvFGSettings
from hidc_tce_jax.presets import Changes, for_own_data, make_config, word_rates

_FASTER: Changes = {
    "data.standardize": True,
    "optimizer.learning_rate": 3e-4,
    "model.aux_weight": 0.1,
    "train.epochs": 150,
}
# AttrAsOp's optimiser: the paper's own settings are not known to us.
_COMMON: Changes = {
    "optimizer.learning_rate": 1e-4,
    "optimizer.weight_decay": 5e-5,
    "train.epochs": 1000,
}
# Chosen on held-out training pairs, and for the natural split on its validation set too.
_UT_ZAPPOS: Changes = {
    "data.standardize": True,
    "model.negatives": "seen",
    "model.activation": "none",
    "model.adversarial_weight": 0.001,
    "optimizer.learning_rate": 3e-4,
    "optimizer.group_rates.image_encoder": 1e-3,
    **word_rates(0.1),
    "optimizer.weight_decay": 0.0,
    "optimizer.rate_decay": 0.85,
    "train.epochs": 12,
}
_TUNED: dict[str, Changes] = {
    "ut_zappos": {
        **_UT_ZAPPOS,
        "model.margin": 1.0,
        "model.semi_positive_weight": 0.1,
        "model.aux_weight": 0.03,
    },
    "ut_zappos_old": {**_UT_ZAPPOS, "model.semi_positive_weight": 1.0, "model.aux_weight": 0.3},
    # This is untried. Without these two, few unseen pairs are named in UT-Zappos's Open.
    "mit_states_old": {"model.negatives": "seen", "model.semi_positive_weight": 1.0},
    **for_own_data(_FASTER),
}


def get_config(preset: str = "") -> Any:
    return make_config(preset, method="advfg", model=AdvFGSettings(), common=_COMMON, tuned=_TUNED)
