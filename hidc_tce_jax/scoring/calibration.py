"""A model's calibration: what held-out images say of its scores. See docs/predicting.md."""

import math
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from hidc_tce_jax.scoring.held_out import HeldOutAnswers, SeenUnseenStats
from hidc_tce_jax.scoring.outliers import OutlierDetector
from hidc_tce_jax.scoring.scorer import by_name
from hidc_tce_jax.scoring.spec import ModelSpec
from hidc_tce_jax.scoring.text_mix import TextMix

WORLDS = ("listed", "all")
# A model of a user's data expects this fraction of the images to show an unseen pair. It costs
# about a point on the seen pairs, and gains tens of points on the others.
_USUAL_UNSEEN_SHARE = 0.2
# Where few pairs are missing, the fraction is less: on average an unseen pair is expected at most
# this many times as often as a seen one.
_MOST_FAVOURED = 3
# The balanced bias of a model of many columns, where none can be fitted. It is about what the five
# columns of UT-Zappos's catalogue get.
USUAL_COLUMN_BIAS = 2.5


class BiasCalibration(NamedTuple):
    """The calibration for one of the `WORLDS` of candidates."""

    balanced_bias: float  # The right bias when half of the images show an unseen pair.
    held_out: HeldOutAnswers | None = None


class Calibration(NamedTuple):
    """Any part may be missing. A model without held-out images has only the defaults."""

    temperature: float = 1.0
    column_temperatures: Float[np.ndarray, " columns"] | None = None  # Of a model of many columns.
    worlds: Mapping[str, BiasCalibration] = types.MappingProxyType({})
    familiarity: OutlierDetector | None = None
    # The pair frequencies that the scores imply. Those of seen and of unseen pairs each sum to 1.
    prior: Float[np.ndarray, "attributes objects"] | None = None
    text_mix: TextMix | None = None

    @property
    def has_held_out(self) -> bool:
        return any(world.held_out for world in self.worlds.values())

    def moved(self, source: ModelSpec, target: ModelSpec) -> "Calibration":
        """Returns it for a model that was trained in the same way, but has seen other pairs."""
        worlds = {}
        for name, world in self.worlds.items():
            shift = self.temperature * target.log_odds_from(source, name)
            worlds[name] = world._replace(balanced_bias=world.balanced_bias + shift)
        return self._replace(worlds=worlds)

    def to_arrays(self) -> dict[str, np.ndarray]:
        named = by_name(self._replace(worlds=dict(self.worlds)))
        return {name: np.array(value, order="C") for name, value in named.items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "Calibration":
        def read_fields(kind: Any, name: str, **known: Any) -> Any:
            keys = {field: f"{name}.{field}" for field in kind._fields if field not in known}
            if not arrays.keys() & keys.values():
                return None
            return kind(**{field: arrays[key] for field, key in keys.items()}, **known)

        for name, array in arrays.items():
            is_temperature = "temperature" in name
            if (is_temperature or name.endswith(("bias", "share"))) and not (
                array.dtype.kind in "fi"
                and np.isfinite(array).all()
                and (not is_temperature or (array > 0).all())
            ):
                wanted = "a number above 0" if is_temperature else "a finite number"
                raise ValueError(f"its {name} must be {wanted}, not {array.tolist()!r}")
        worlds = {}
        for name in WORLDS:
            if (bias := arrays.get(f"worlds.{name}.balanced_bias")) is not None:
                judged = read_fields(SeenUnseenStats, f"worlds.{name}.held_out.judged")
                held_out = read_fields(HeldOutAnswers, f"worlds.{name}.held_out", judged=judged)
                worlds[name] = BiasCalibration(float(bias), held_out)
        mix = read_fields(TextMix, "text_mix")
        return cls(
            float(arrays["temperature"]),
            arrays.get("column_temperatures"),
            worlds,
            read_fields(OutlierDetector, "familiarity"),
            arrays.get("prior"),
            mix and TextMix(*map(float, mix)),
        )


def default_unseen_share(spec: ModelSpec, world: str) -> float:
    """Returns the fraction of the images that is expected to show an unseen pair."""
    if spec.is_benchmark:
        return 0.5  # Its figures weigh seen and unseen images alike.
    odds = _MOST_FAVOURED * spec.unseen_ratio(world)
    return min(_USUAL_UNSEEN_SHARE, odds / (1 + odds))


def log_odds(probability: float) -> float:
    return math.log(probability / (1 - probability))
