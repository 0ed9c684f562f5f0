"""TCE: Huang et al., "Translational Concept Embedding for Generalized Compositional Zero-shot
Learning".

    python -m hidc_tce_jax.main --config=configs/tce.py:ut_zappos --config.data.root=ut-zap50k

docs/results.md has the scores to expect, and docs/methods.md each departure from the paper.
A variant follows the preset after a comma, as in `tce.py:ut_zappos,table3_row2`.
"""

from typing import Any

from hidc_tce_jax.methods.tce import TCESettings
from hidc_tce_jax.presets import Changes, for_mit_states, for_own_data, make_config, word_rates

_COMMON = {
    "model.image_activation": "relu",
    "model.reconstruction": "mean_square",
    "optimizer.learning_rate": 3e-4,
    "train.epochs": 600,
}
_PRESETS: dict[str, Changes] = {
    "demo": {"train.batch_size": 64},
    **for_mit_states({"model.cls_weight": 1000.0}),
}
# Chosen on UT-Zappos's natural validation set, by the paper's main metric, the all-HM.
_BENCHMARKS: Changes = {
    "data.standardize": True,
    "model.negatives": "root_frequency",
    "model.frequency_root": 4.0,
    "model.every_negative": True,
    "model.concept_margin": 2.0,
    "model.rec_weight": 0.002,
    "model.op_weight": 0.1,
    "model.rvc_relative": True,
    "model.rvc_margin": 0.01,
    "model.rvc_weight": 0.1,
    "optimizer.learning_rate": 4e-3,
    "optimizer.rate_decay": 0.83,
    **word_rates(2e-2),
    "optimizer.group_rates.prototype": 2e-3,
    "optimizer.group_rates.translation_hidden": 2e-4,
    "optimizer.group_rates.translation_output": 2e-4,
    "train.balance": 0.25,
    "train.epochs": 12,
}
_UT_ZAPPOS = {**_BENCHMARKS, "model.cls_weight": 3.0}
# Untried on its images. On made-up features, its many pairs need more pull and a longer run.
_MIT_STATES = {
    **_BENCHMARKS,
    "model.concept_margin": 4.0,
    "model.rec_weight": 0.02,
    "optimizer.rate_decay": 0.91,
    "train.epochs": 24,
}
# Chosen on validation sets of the apparel images and of PACS.
_CUSTOM = {
    **_UT_ZAPPOS,
    "model.rec_weight": 0.1,
    "optimizer.rate_decay": 0.88,
    # Small data has too few steps for a slow translation to tell the attributes apart.
    "optimizer.group_rates.translation_hidden": 2e-3,
    "optimizer.group_rates.translation_output": 2e-3,
    "train.epochs": 24,
}
_TUNED: dict[str, Changes] = {
    "ut_zappos": {**_UT_ZAPPOS, "train.select_by": "tce.all_hm"},
    # The natural validation set overlaps the old test set, so tune again before publishing.
    "ut_zappos_old": _UT_ZAPPOS,
    **for_mit_states(_MIT_STATES),
    **for_own_data(_CUSTOM),
}


def _without(*terms: str) -> Changes:
    return {f"model.{term}_weight": 0.0 for term in terms}


_VARIANTS = {
    "paper": {
        "model.image_activation": "none",
        "model.translation_activation": "relu",
        "model.reconstruction": "distance",
        "optimizer.learning_rate": 1e-4,
        "optimizer.group_rates.attribute_embeddings": 1e-5,
        "train.epochs": 1200,
    },
    "table3_row1": _without("cls", "rec", "op", "rvc"),
    "table3_row2": _without("rec", "op", "rvc"),
    "table3_row3": _without("op", "rvc"),
    "table3_row4": _without("rvc"),
    "table3_row5": _without("cls"),
    "table3_row6": {},
}


def get_config(preset: str = "") -> Any:
    return make_config(
        preset,
        method="tce",
        model=TCESettings(),
        common=_COMMON,
        presets=_PRESETS,
        tuned=_TUNED,
        variants=_VARIANTS,
    )
