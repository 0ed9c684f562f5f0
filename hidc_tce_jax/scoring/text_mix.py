"""The text tower's opinion of a model's pairs, and how much it counts beside the trained head."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from feature_extraction.texts import TextEncoder
from hidc_tce_jax.data.image_features import text_part
from hidc_tce_jax.data.prompts import TEMPLATES, Prompter
from hidc_tce_jax.scoring.spec import ModelSpec

TextLoader = Callable[[int], TextEncoder]  # It gives the text tower of a part of the features.


class TextMix(NamedTuple):
    """By default the head alone decides among the known words."""

    text_temperature: float = 1.0
    text_share: float = 0.0
    temperature: float = 1.0  # Of the mix.


class PairTexts:
    """The listed pairs' prompts. Nothing is loaded before they are asked for."""

    def __init__(self, spec: ModelSpec, load: TextLoader) -> None:
        self._spec, self._load = spec, load

    @property
    def pairs(self) -> Int[np.ndarray, "pairs 2"]:
        return self._spec.task.listed_pairs

    @functools.cached_property
    def prompts(self) -> Float[np.ndarray, "pairs size"]:
        spec, part = self._spec, text_part(self._spec.parts)
        prompter = Prompter(spec.vocabulary, spec.settings.data.names, lambda: self._load(part))
        return prompter.pairs(spec.settings.model.get("templates", TEMPLATES), self.pairs)

    @property
    def columns(self) -> slice:
        """Of the features."""
        parts = self._spec.parts
        start = sum(part.size for part in parts[: text_part(parts)])
        return slice(start, start + self.prompts.shape[1])

    def logits(self, features: Float[np.ndarray, "n size"]) -> Float[np.ndarray, "n pairs"]:
        own = features[:, self.columns]
        return own / np.linalg.norm(own, axis=1, keepdims=True) @ self.prompts.T
