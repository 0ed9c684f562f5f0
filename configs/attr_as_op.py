r"""AttrAsOp: Nagarajan and Grauman, "Attributes as Operators", ECCV 2018.

    python -m hidc_tce_jax.main --config=configs/attr_as_op.py:ut_zappos \
        --config.data.root=ut-zap50k

docs/methods.md has the evidence for the presets, and each departure from the paper.
"""

from typing import Any

from hidc_tce_jax.methods.attr_as_op import AttrAsOpSettings
from hidc_tce_jax.presets import Changes, for_mit_states, for_own_data, make_config

_FASTER: Changes = {
    "data.standardize": True,
    "optimizer.learning_rate": 1e-3,
    "optimizer.group_rates.operators": 1e-4,
    "train.epochs": 100,
}
_PUBLISHED: Changes = {
    "optimizer.learning_rate": 1e-4,
    "optimizer.weight_decay": 5e-5,
    "train.epochs": 1000,
    "optimizer.group_rates.operators": 1e-5,
}
_PRESETS: dict[str, Changes] = for_mit_states(
    {"model.aux_weight": 1000.0, "model.inverse_weight": 1.0, "train.epochs": 800}
)
_TUNED: dict[str, Changes] = {"ut_zappos": _FASTER, **for_own_data(_FASTER)}


def get_config(preset: str = "") -> Any:
    return make_config(
        preset,
        method="attr_as_op",
        model=AttrAsOpSettings(),
        common=_PUBLISHED,
        presets=_PRESETS,
        tuned=_TUNED,
    )
