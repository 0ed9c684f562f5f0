r"""SymNet: Li et al., "Symmetry and Group in Attribute-Object Compositions", CVPR 2020.

    python -m hidc_tce_jax.main --config=configs/symnet.py:ut_zappos \
        --config.data.root=ut-zap50k

docs/methods.md has the evidence for the presets, and each departure from the paper.
"""

from typing import Any

from hidc_tce_jax.methods.symnet import SymNetSettings
from hidc_tce_jax.presets import Changes, for_own_data, make_config

_MIT_STATES: Changes = {
    "model.attribute_inputs": "word_vectors",
    "model.transform_size": 768,
    "optimizer.group_rates.object_scorer": 3e-3,
}
_PUBLISHED: Changes = {
    "optimizer.kind": "sgd",
    "optimizer.momentum": 0.0,
    "optimizer.learning_rate": 1e-3,
    "optimizer.group_rates.object_scorer": 1e-3,
    "train.epochs": 290,
}
_PRESETS: dict[str, Changes] = {
    "ut_zappos_old": {
        "optimizer.learning_rate": 1e-4,
        "train.epochs": 600,
        "model.object_weight": 0.5,
        "model.triplet_weight": 0.5,
        "model.symmetry_weight": 0.01,
        "model.axiom_weight": 0.03,
        "model.margin": 0.5,
        "model.transform_size": 768,
        "train.batch_size": 256,
    },
    "mit_states": {
        **_MIT_STATES,
        "optimizer.learning_rate": 3e-4,
        "train.epochs": 1000,
        "model.object_weight": 0.01,
        "model.triplet_weight": 1.0,
        "model.symmetry_weight": 0.02,
        "model.axiom_weight": 0.02,
        "model.margin": 0.3,
    },
    "mit_states_old": {
        **_MIT_STATES,
        "optimizer.learning_rate": 5e-4,
        "train.epochs": 320,
        "model.object_weight": 0.01,
        "model.triplet_weight": 0.03,
        "model.symmetry_weight": 0.05,
        "model.axiom_weight": 0.01,
        "model.margin": 0.5,
    },
}
# A step moves each image by every attribute. This keeps C-GQA's 413 in the memory of 115.
_PRESETS["cgqa"] = {**_PRESETS["mit_states"], "train.batch_size": 128}
_TUNED: dict[str, Changes] = {
    "ut_zappos": {"optimizer.kind": "adam", "model.move_scale": 0.03, "train.epochs": 8},
    **for_own_data({"optimizer.kind": "adam", "model.move_scale": 0.1, "train.epochs": 30}),
}


def get_config(preset: str = "") -> Any:
    return make_config(
        preset,
        method="symnet",
        model=SymNetSettings(),
        common=_PUBLISHED,
        presets=_PRESETS,
        tuned=_TUNED,
    )
