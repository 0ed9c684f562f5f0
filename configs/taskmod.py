r"""TaskMod (TMN): Purushwalkam et al., "Task-Driven Modular Networks", ICCV 2019.

    python -m hidc_tce_jax.main --config=configs/taskmod.py:ut_zappos \
        --config.data.root=ut-zap50k

docs/methods.md has the evidence for the presets, and each departure from the paper.
"""

from typing import Any

from hidc_tce_jax.methods.taskmod import TaskModSettings
from hidc_tce_jax.presets import Changes, for_own_data, make_config, word_rates

# The settings for MIT-States: none are published for UT-Zappos.
_PUBLISHED: Changes = {
    "optimizer.learning_rate": 1e-3,
    "optimizer.group_rates.gate": 0.01,
    "optimizer.weight_decay": 5e-5,
    "train.batch_size": 256,
    "train.epochs": 6,
}
_TUNED: dict[str, Changes] = {
    "ut_zappos": {
        "data.standardize": True,
        "model.negatives": "all",
        **word_rates(2e-2),
        "optimizer.rate_decay": 0.75,
        "train.epochs": 3,  # Unseen pairs score best after about two.
    },
    **for_own_data({"train.epochs": 30}),
}


def get_config(preset: str = "") -> Any:
    return make_config(
        preset, method="taskmod", model=TaskModSettings(), common=_PUBLISHED, tuned=_TUNED
    )
