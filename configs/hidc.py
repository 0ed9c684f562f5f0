"""HiDC: Yang et al., "Learning Unseen Concepts via Hierarchical Decomposition and Composition".

    python -m hidc_tce_jax.main --config=configs/hidc.py:ut_zappos_old --config.data.root=ut-zap50k

docs/results.md has the scores to expect, and docs/methods.md each departure from the paper.
A variant follows the preset after a comma, as in `hidc.py:ut_zappos_old,table2_row3`.
"""

from typing import Any

from hidc_tce_jax.methods.hidc import HiDCSettings
from hidc_tce_jax.presets import Changes, make_config

_COMMON = {
    "model.composition_activation": "relu",
    "model.anchor_activation": "relu",
    "model.negatives": "seen",
    "model.detach_anchor": True,
    "optimizer.learning_rate": 3e-4,
    "optimizer.weight_decay": 5e-5,
    "train.epochs": 100,
}
# With a validation set to choose the bias on, the paper's own free negatives do better.
_NATURAL = {"data.standardize": True, "model.negatives": "any"}
_PRESETS: dict[str, Changes] = {
    "demo": {"data.standardize": True, "train.epochs": 60, "train.batch_size": 64},
    "custom": {"data.standardize": True},
    "ut_zappos": _NATURAL,
    # HiDC's paper weighs all four losses alike; TCE's paper, on the natural split, does not.
    "mit_states": {**_NATURAL, "model.cls_weight": 1000.0},
}

# Chosen on held-out training pairs of UT-Zappos's old split.
_OLD_MODEL = {
    "data.standardize": True,
    "model.negatives": "root_frequency",
    "model.composition_activation": "leaky_relu",
    "model.anchor_activation": "none",
    "model.reconstruction": "mean_square",
}
_TUNED: dict[str, Changes] = {
    # Chosen on the natural validation set, and on held-out training pairs.
    "ut_zappos": {
        "model.composition_activation": "leaky_relu",  # A linear one would fix the margins.
        "model.negatives": "root_frequency",
        "model.frequency_root": 4.0,
        "model.unseen_odds": 0.3,
        "model.size": 128,
        "model.every_negative": True,
        "optimizer.learning_rate": 2e-3,
        "optimizer.rate_decay": 0.9,
        "train.epochs": 16,
    },
    # Like that, but with one negative among all pairs. It was checked on the apparel images.
    "custom": {
        "model.composition_activation": "leaky_relu",
        "model.negatives": "any",
        "model.size": 128,
        "optimizer.learning_rate": 2e-3,
        "optimizer.rate_decay": 0.94,
        "train.epochs": 40,
    },
    "ut_zappos_old": {
        **_OLD_MODEL,
        "model.every_negative": True,
        "optimizer.learning_rate": 1e-3,
        "optimizer.rate_decay": 0.8,
        "train.epochs": 10,
    },
    # This is untried. With 28,175 compositions, all negatives cost too much, so one is drawn.
    "mit_states_old": _OLD_MODEL,
}

_PAPER = {
    "data.standardize": False,
    "model.composition_activation": "none",
    "model.anchor_activation": "none",
    "model.negatives": "any",
    "model.every_negative": False,
    "model.reconstruction": "distance",
    "model.detach_anchor": False,
    "model.cls_weight": 1.0,
    "model.embedding_start": "linear",
    "optimizer.weight_decay": 0.0,
}
_FIXED_MARGINS = {"model.adaptive_margins": False}
_NO_RECONSTRUCTION = {"model.rec_weight": 0.0}
_NO_COMPOSITIONS = {
    **_FIXED_MARGINS,
    **_NO_RECONSTRUCTION,
    "model.comp_weight": 0.0,
    "model.score_with": "classifiers",
}


def _tce_rebuild(preset: str) -> Changes:
    """Returns HiDC as TCE's Appendix A.2.5 describes it."""
    by_data: Changes = {"optimizer.group_rates.attribute_embeddings": 5e-6}
    if preset.startswith("mit_states"):
        by_data = {"model.cls_weight": 1000.0}
    return {
        **_PAPER,
        **_FIXED_MARGINS,
        "model.subspace_activation": "relu",
        "model.composition_activation": "relu",
        "model.anchor_activation": "relu",
        "model.size": 300,
        "model.embedding_start": "normal",
        "optimizer.learning_rate": 1e-4,
        "optimizer.rate_decay": 1.0,
        "optimizer.weight_decay": 5e-5,
        "train.epochs": 100,
        **by_data,
    }


def _quintuplet(preset: str) -> Changes:
    """Where the full model draws unseen pairs nearer and pushes none away, so does its rival."""
    if not preset.endswith("_old"):
        return {**_FIXED_MARGINS, "model.composition_loss": "quintuplet"}
    loss = {"model.composition_loss": "seen_quintuplet", "model.quintuplet_pull": 1.0}
    return {**_FIXED_MARGINS, **loss}


_VARIANTS: dict[str, Any] = {
    "paper": _PAPER,
    "tce_rebuild": _tce_rebuild,
    "table2_row1": {**_NO_COMPOSITIONS, "model.conc_weight": 0.0},
    "table2_row2": _NO_COMPOSITIONS,
    "table2_row3": {**_FIXED_MARGINS, **_NO_RECONSTRUCTION},
    "table2_row4": _FIXED_MARGINS,
    "table2_row5": _NO_RECONSTRUCTION,
    "table2_row6": {},
    "table3_quintuplet": _quintuplet,
}


def get_config(preset: str = "") -> Any:
    return make_config(
        preset,
        method="hidc",
        model=HiDCSettings(),
        common=_COMMON,
        presets=_PRESETS,
        tuned=_TUNED,
        variants=_VARIANTS,
    )
