r"""AdvFG: Wei et al., ICCV 2019. A reconstruction.

    python -m hidc_tce_jax.main --config=configs/advfg.py:ut_zappos \
        --config.data.root=ut-zap50k

docs/baselines.md has the score to expect, and each departure from the paper.
"""

from typing import Any

from hidc_tce_jax.methods.advfg import AdvFGSettings
from hidc_tce_jax.presets import Changes, for_own_data, make_config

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
_TUNED: dict[str, Changes] = {"ut_zappos": _FASTER, **for_own_data(_FASTER)}


def get_config(preset: str = "") -> Any:
    return make_config(preset, method="advfg", model=AdvFGSettings(), common=_COMMON, tuned=_TUNED)
