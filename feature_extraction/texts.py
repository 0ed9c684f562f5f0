"""Texts as vectors beside an image-text backbone's features."""

import functools
import logging
import math
import string
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from feature_extraction.backbones.families import FAMILIES, family_of
from feature_extraction.backbones.transformer_weights import TOKEN_TABLE
from feature_extraction.common.compiling import jit_for_backend
from feature_extraction.common.errors import InputError, first_line, shown
from feature_extraction.common.hub import IMAGE_TEXT_WEIGHTS
from feature_extraction.common.progress import progress_bar
from feature_extraction.common.tokenizing import start_tokenizer
from feature_extraction.soft_prompts import PromptReader
from feature_extraction.weights import WeightsFile

_LOG = logging.getLogger(__name__)
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_BATCH, _FEWEST_FOR_A_BAR = 8, 100


class TextEncoder:
    """The tower is loaded at the first text, and the image tower never."""

    def __init__(self, weights: WeightsFile) -> None:
        self._weights, self._tensors = weights, weights.read()
        self._family = FAMILIES[family_of(self._tensors, weights.name)]
        if not (self._family.text_tower and {TOKEN_TABLE, "logit_scale"} <= self._tensors.keys()):
            raise InputError(
                f"{weights.name} has no text tower. Use an image-text backbone, such as "
                f"{IMAGE_TEXT_WEIGHTS}."
            )
        # A cosine times this is a logit.
        self.scale = math.exp(self._tensors["logit_scale"].item())
        if not (path := weights.beside("tokenizer.json")):
            raise InputError(f"There is no tokenizer.json beside {weights.name}.")
        self._opening = start_tokenizer(str(path))

    @functools.cached_property
    def _tower(self) -> tuple[Any, Any, int]:
        assert self._family.text_tower
        tower = self._family.text_tower(self._weights, self._tensors)
        return *nnx.split(tower), tower.positions.shape[1]

    @property
    def size(self) -> int:
        return nnx.merge(*self._tower[:2]).config.projection

    @functools.cached_property
    def _tokenizer(self) -> Any:
        try:
            return self._opening.result()
        except ValueError as error:
            name = self._weights.name
            raise InputError(f"{name}'s tokenizer cannot be read: {first_line(error)}.") from error

    def tokenize(
        self, texts: Sequence[str]
    ) -> tuple[Int[np.ndarray, "texts length"], Int[np.ndarray, " texts"]]:
        """In lower case, as the towers were trained; with the place of each end token."""
        *_, length = self._tower
        rows, ends = [], []
        for text in texts:
            *ids, end = self._tokenizer.encode(self._cleaned(text)).ids
            if len(ids) >= length:
                _LOG.warning("Only the first %d tokens are read of: %s", length, shown(text))
            ends.append(min(len(ids), length - 1))
            rows.append([*ids[: length - 1], end, *[self._padding(end)] * length][:length])
        return np.array(rows), np.array(ends)

    def _cleaned(self, text: str) -> str:
        text = text.lower().encode(errors="replace").decode()
        # The first SigLIP was trained without punctuation, but its tokenizer.json keeps "/<>".
        is_first_siglip = self._tokenizer.encode("").ids == [self._tokenizer.token_to_id("</s>")]
        return text.translate(_NO_PUNCTUATION) if is_first_siglip else text

    def _padding(self, end: int) -> int:
        # SigLIP 2 has a token for it, as its first. SigLIP has one too, but pads with its end.
        return 0 if self._tokenizer.token_to_id("<eos>") == end else end

    def _table(self, ids: Sequence[int]) -> Float[np.ndarray, "ids width"]:
        return self._tensors[TOKEN_TABLE][list(ids)].astype(np.float32)

    def mean_token(self, text: str, after: str) -> Float[np.ndarray, " width"]:
        """Of the text's tokens where it follows another, since a space may belong to a token."""
        before, both = (
            self._tokenizer.encode(self._cleaned(one)).ids
            for one in (after, f"{after} {text}".strip())
        )
        if not (own := both[len(before) - 1 : -1]):
            raise InputError(f"{self._weights.name} has no token for '{shown(text)}'.")
        return self._table(own).mean(axis=0)

    def check_room(self, words: int) -> None:
        if words > (room := self._tower[2] - len(self._tokenizer.encode("").ids)):
            raise InputError(f"A prompt has {words} words, and {self._weights.name} reads {room}.")

    def reader(self) -> PromptReader:
        (graph, state, _), (ids, ends) = self._tower, self.tokenize([""])
        start, end = np.split(self._table(ids[0].tolist()), ends)
        return PromptReader(graph, state, *jax.device_put((start, end, np.float32(self.scale))))

    def __call__(self, texts: Sequence[str]) -> Float[np.ndarray, "texts size"]:
        """Of unit length."""
        (graph, state, _), (ids, ends), parts = self._tower, self.tokenize(texts), []
        tokens, places = np.unique(ids, return_inverse=True)
        table = self._table(tokens.tolist())
        size = _BATCH if len(texts) > 1 else 1
        with progress_bar(len(texts), 0, "text", hidden=len(texts) < _FEWEST_FOR_A_BAR) as bar:
            for start in range(0, len(texts), size):
                rows = np.arange(start, start + size) % len(texts)
                found = _encode(graph, state, table[places[rows]], ends[rows])
                parts.append(np.asarray(found)[: len(texts) - start])
                bar.update(len(parts[-1]))
        vectors = np.concatenate(parts)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@jit_for_backend(large_products=True, static_argnames="graph")
def _encode(
    graph: Any,
    state: Any,
    embeddings: Float[Array, "texts length width"],
    ends: Int[Array, " texts"],
) -> Float[Array, "texts size"]:
    with jax.default_matmul_precision("highest"):
        return nnx.merge(graph, state)(embeddings, ends)
