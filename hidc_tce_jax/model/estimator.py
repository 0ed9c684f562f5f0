"""What scikit-learn asks of an estimator, without importing it."""

import copy
from collections.abc import Mapping
from typing import Any, Self

from feature_extraction.common.errors import InputError, suggest
from hidc_tce_jax.model.loaded_model import LoadedModel
from hidc_tce_jax.model.query import Words

_PARAMETERS = ("config", "overrides", "vocabulary", "output")
_TOP_KEYS = ("seed", "num_seeds")  # The settings whose keys have no dot.


class Estimator:
    config: Any
    overrides: dict[str, Any]
    vocabulary: Words | None
    output: str
    _state: LoadedModel | None

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Returns the constructor's arguments; if `deep`, also each override as train__epochs."""
        nested = {key.replace(".", "__"): value for key, value in self.overrides.items() if deep}
        return nested | {name: getattr(self, name) for name in _PARAMETERS}

    def set_params(self, **parameters: Any) -> Self:
        """Sets the constructor's arguments, and settings such as train__epochs or train.epochs."""
        keys = {name: name.replace("__", ".") for name in parameters if name not in _PARAMETERS}
        for key in keys.values():
            if "." not in key and key not in _TOP_KEYS:
                hint = suggest(key, [*_PARAMETERS, *_TOP_KEYS, "SECTION__KEY"])
                raise InputError(f"There is no parameter {key}. {hint}")
        if self.vocabulary is not None and parameters.keys() - {"output"}:
            self._state = None  # A zero-shot model follows from its parameters.
        vars(self).pop("_zero_shot_backbone", None)
        vars(self).update({name: parameters[name] for name in parameters.keys() - keys})
        overrides: Mapping[str, Any] = self.overrides or {}
        self.overrides = {**overrides, **{key: parameters[name] for name, key in keys.items()}}
        return self

    def __repr__(self) -> str:
        config = self.config if isinstance(self.config, str) else ...
        shown = [repr(config), *([repr(self.overrides)] if self.overrides else [])]
        return f"{type(self).__name__}({', '.join(shown).replace('Ellipsis', '...', 1)})"

    def __sklearn_clone__(self) -> Self:
        return type(self)(**copy.deepcopy(self.get_params(deep=False)))

    def __sklearn_is_fitted__(self) -> bool:
        return self._state is not None or self.vocabulary is not None

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import ClassifierTags, InputTags, Tags, TargetTags  # It is the caller.

        targets = TargetTags(required=True, multi_output=True)
        inputs = InputTags(one_d_array=True, string=True)
        return Tags("classifier", targets, classifier_tags=ClassifierTags(), input_tags=inputs)
