"""A logistic regression for each column, on the recommended features: the baseline to beat.

    hidc-tce train labels.csv --config=linear --workdir=baseline

docs/methods.md describes it.
"""

from typing import Any

from hidc_tce_jax.presets import RECOMMENDED_FEATURES, Changes, make_config
from hidc_tce_jax.regression import RegressionSettings

# The regressions are fitted before the first epoch, which only scores them.
_COMMON: Changes = {**RECOMMENDED_FEATURES, "train.epochs": 1}


def get_config(preset: str = "") -> Any:
    return make_config(preset, method="linear", model=RegressionSettings(), common=_COMMON)
