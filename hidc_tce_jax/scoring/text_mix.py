"""The text tower's scores for a model's pairs, and how much they count beside the trained head."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from feature_extraction.texts import TextEncoder
from hidc_tce_jax.data.image_features import text_part
from hidc_tce_jax.data.prompts import TEMPLATES, Prompter
from hidc_tce_jax.scoring.spec import ModelSpec

TextLoader = Callable[[int], TextEncoder]  # It gives the text tower of one of a model's sources.


class TextMix(NamedTuple):
    """How the two are mixed. By default the head alone decides among the known words."""

    text_temperature: float = 1.0
    text_share: float = 0.0
    temperature: float = 1.0  # It divides the mixed logits.


class PairTexts:
    """The listed pairs' prompts. Nothing is loaded before they are asked for."""

    def __init__(self, spec: ModelSpec, load: TextLoader) -> None:
        self._spec, self._load = spec, load

    @property
    def pairs(self) -> Int[np.ndarray, "pairs 2"]:
        return self._spec.task.listed_pairs

    @functools.cached_property
    def prompts(self) -> Float[np.ndarray, "pairs size"]:
        spec, source_index = self._spec, text_part(self._spec.sources)
        prompter = Prompter(
            spec.vocabulary, spec.settings.data.names, lambda: self._load(source_index)
        )
        return prompter.pairs(spec.settings.model.get("templates", TEMPLATES), self.pairs)

    @property
    def columns(self) -> slice:
        """Returns the columns of the features that a text can be compared with."""
        sources = self._spec.sources
        start = sum(source.size for source in sources[: text_part(sources)])
        return slice(start, start + self.prompts.shape[1])

    def logits(self, features: Float[np.ndarray, "n size"]) -> Float[np.ndarray, "n pairs"]:
        images = features[:, self.columns]
        return images / np.linalg.norm(images, axis=1, keepdims=True) @ self.prompts.T
