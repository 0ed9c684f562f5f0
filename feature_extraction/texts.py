"""Encodes texts as vectors that can be compared with an image-text backbone's features."""

import functools
import logging
import math
import string
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from feature_extraction.backbones.families import FAMILIES, family_of
from feature_extraction.backbones.transformer import TextTransformer
from feature_extraction.backbones.transformer_settings import read_network
from feature_extraction.backbones.transformer_weights import TOKEN_TABLE, convert_text
from feature_extraction.common.compilation import jit_for_backend
from feature_extraction.common.errors import InputError, first_line, shown
from feature_extraction.common.hub import IMAGE_TEXT_WEIGHTS
from feature_extraction.common.progress import progress_bar
from feature_extraction.common.tokenizer import start_tokenizer
from feature_extraction.soft_prompts import PromptReader
from feature_extraction.weights import WeightsFile

_LOG = logging.getLogger(__name__)
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_BATCH_SIZE, _MIN_TEXTS_FOR_A_BAR = 8, 100


class TextEncoder:
    """A backbone's tokenizer and text tower. The tower is loaded when it is first needed."""

    def __init__(self, weights: WeightsFile) -> None:
        self._weights, self._tensors = weights, weights.read()
        family = FAMILIES[family_of(self._tensors, weights.name)]
        has_tensors = TOKEN_TABLE in self._tensors and "logit_scale" in self._tensors
        if not (family.variant and family.has_text_tower and has_tensors):
            raise InputError(
                f"{weights.name} has no text tower. Use an image-text backbone, such as "
                f"{IMAGE_TEXT_WEIGHTS}."
            )
        self._variant = family.variant
        # A cosine times this is a logit.
        self.scale = math.exp(self._tensors["logit_scale"].item())
        if not (path := weights.beside("tokenizer.json")):
            raise InputError(f"There is no tokenizer.json beside {weights.name}.")
        self._future_tokenizer = start_tokenizer(str(path))

    def __call__(self, texts: Sequence[str]) -> Float[np.ndarray, "texts size"]:
        """Returns a vector of unit length for each text."""
        ids, ends = self.tokenize(texts)
        batch_size, batches = _BATCH_SIZE if len(texts) > 1 else 1, []
        with progress_bar(len(texts), 0, "text", hidden=len(texts) < _MIN_TEXTS_FOR_A_BAR) as bar:
            for start in range(0, len(texts), batch_size):
                rows = np.arange(start, start + batch_size) % len(texts)
                padded = _encode(self.tower, self._embeddings(ids[rows]), ends[rows])
                batches.append(np.asarray(padded)[: len(texts) - start])
                bar.update(len(batches[-1]))
        vectors = np.concatenate(batches)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    @property
    def size(self) -> int:
        return self.tower.config.projection

    def tokenize(
        self, texts: Sequence[str]
    ) -> tuple[Int[np.ndarray, "texts length"], Int[np.ndarray, " texts"]]:
        """Returns the padded token ids, and the position of each text's end token."""
        length, rows, ends = self.tower.length, [], []
        for text in texts:
            *ids, end = self._token_ids(text)
            if len(ids) >= length:
                _LOG.warning("Only the first %d tokens are read of: %s", length, shown(text))
                ids = ids[: length - 1]
            # SigLIP 2 pads with its first token. The others pad with their end token.
            padding = 0 if self._tokenizer.token_to_id("<eos>") == end else end
            rows.append([*ids, end] + [padding] * (length - 1 - len(ids)))
            ends.append(len(ids))
        return np.array(rows), np.array(ends)

    def mean_token(self, text: str, after: str) -> Float[np.ndarray, " width"]:
        """Returns the mean embedding of the text's tokens where it follows the text `after`.

        The context matters, since a space may belong to a token.
        """
        start = len(self._token_ids(after)) - 1
        if not (ids := self._token_ids(f"{after} {text}".strip())[start:-1]):
            raise InputError(f"{self._weights.name} has no token for '{shown(text)}'.")
        return self._embeddings(np.array(ids)).mean(axis=0)

    def check_room(self, words: int) -> None:
        """Refuses a soft prompt of more words than the tower reads."""
        if words > (room := self.tower.length - len(self._token_ids(""))):
            raise InputError(f"A prompt has {words} words, and {self._weights.name} reads {room}.")

    def reader(self) -> PromptReader:
        ids, ends = self.tokenize([""])
        start, end = np.split(self._embeddings(ids[0]), ends)
        return PromptReader(self.tower, *jax.device_put((start, end, np.float32(self.scale))))

    @functools.cached_property
    def tower(self) -> TextTransformer:
        network = read_network(self._variant, self._weights, "text_config")
        return convert_text(self._variant, self._tensors, network, self._weights.name)

    @functools.cached_property
    def _tokenizer(self) -> Any:
        try:
            return self._future_tokenizer.result()
        except ValueError as error:
            name = self._weights.name
            raise InputError(f"{name}'s tokenizer cannot be read: {first_line(error)}.") from error

    def _token_ids(self, text: str) -> list[int]:
        text = text.lower().encode(errors="replace").decode()  # The towers learnt lower case.
        # The first SigLIP was trained without punctuation, but its tokenizer.json keeps "/<>".
        if self._tokenizer.encode("").ids == [self._tokenizer.token_to_id("</s>")]:
            text = text.translate(_NO_PUNCTUATION)
        return self._tokenizer.encode(text).ids

    def _embeddings(self, ids: Int[np.ndarray, "*tokens"]) -> Float[np.ndarray, "*tokens width"]:
        return self._tensors[TOKEN_TABLE][ids].astype(np.float32)


@jit_for_backend(large_products=True)
def _encode(
    tower: TextTransformer,
    embeddings: Float[Array, "texts length width"],
    ends: Int[Array, " texts"],
) -> Float[Array, "texts size"]:
    with jax.default_matmul_precision("highest"):
        return tower(embeddings, ends)
