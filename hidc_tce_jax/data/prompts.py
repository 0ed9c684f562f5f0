"""Labels as the sentences that an image-text model is asked about."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
from jaxtyping import Float, Int

from feature_extraction.common.errors import InputError, name_some, shown
from feature_extraction.texts import TextEncoder
from hidc_tce_jax.data.labels import PAIR_COLUMNS, Vocabulary
from hidc_tce_jax.data.names import fold

TEMPLATES = ("a photo of {}",)
_FIELD = re.compile(r"\{([^{}]*)}")


def plain_names(labels: Iterable[str], names: Iterable[Sequence[str]]) -> dict[str, str]:
    """The user's name for a label, or else the label with spaces between its words."""
    given = {fold(label): name for label, name in names}
    # A point or a hyphen in a number stays.
    gaps = re.compile(r"_+|(?<!\d)[.-]+|[.-]+(?!\d)")
    return {x: given.get(fold(x)) or " ".join(gaps.sub(" ", x).split()) or x for x in labels}


class Prompter:
    """Its vectors are as long as the model's scale, so a unit feature's product is a logit."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        names: Sequence[Sequence[str]],
        load: Callable[[], TextEncoder],
    ) -> None:
        self._columns, self._names, self._load = vocabulary.columns, names, load
        self._places = {fold(column.name): n for n, column in enumerate(self._columns)}
        if vocabulary.is_pairs:
            self._places = {name: n for n, name in enumerate(PAIR_COLUMNS)} | self._places

    def pairs(
        self, templates: Sequence[str], pairs: Int[np.ndarray, "pairs 2"]
    ) -> Float[np.ndarray, "pairs size"]:
        attributes, objects = self._columns
        rows = [{0: attributes.words(a), 1: objects.words(o)} for a, o in pairs.tolist()]
        return self._embed(templates, rows)

    def cells(self, templates: Sequence[str]) -> Float[np.ndarray, "cells size"]:
        """Each column is asked about alone."""
        return np.concatenate(
            [
                self._embed(templates, [{place: column.words(n)} for n in range(len(column.cells))])
                for place, column in enumerate(self._columns)
            ]
        )

    def name_tokens(self) -> Float[np.ndarray, "words width"]:
        """For each attribute, then each object, the mean of its name's tokens."""
        names = (self._plain[value] for column in self._columns for value in column.values)
        return np.stack([self.encoder.mean_token(name, after="a") for name in names])

    def context(self, text: str) -> Float[np.ndarray, "words width"]:
        """The same for each word of a text, which a pair's two names will follow."""
        if not (words := text.split()):
            raise InputError("config.model.context needs a word, as in 'a photo of'.")
        self.encoder.check_room(len(words) + 2)
        means = (self.encoder.mean_token(x, " ".join(words[:n])) for n, x in enumerate(words))
        return np.stack(list(means))

    @functools.cached_property
    def _plain(self) -> dict[str, str]:
        labels = [value for column in self._columns for value in column.values]
        if unknown := {fold(label) for label, _ in self._names} - set(map(fold, labels)):
            raise InputError(f"A name is given for what is no label: {name_some(sorted(unknown))}.")
        return plain_names(labels, self._names)

    def _embed(
        self, templates: Sequence[str], rows: Sequence[Mapping[int, list[str]]]
    ) -> Float[np.ndarray, "rows size"]:
        """Each row has the values of the same columns. Its templates' vectors are averaged."""
        fields = {template: self._fields(template) for template in templates}
        chosen = [t for t, own in fields.items() if own == set(rows[0])]
        chosen = chosen or [t for t, own in fields.items() if own == {None}]
        if not chosen:
            wanted = " and ".join(f"{{{self._columns[place].name}}}" for place in rows[0])
            raise InputError(f"No template has {shown(wanted)} and no other column, or else {{}}.")
        texts = [self._fill(template, row) for row in rows for template in chosen]
        encoder = self.encoder
        vectors = encoder(texts).reshape(len(rows), len(chosen), -1).mean(axis=1)
        return encoder.scale * vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    @functools.cached_property
    def encoder(self) -> TextEncoder:
        return self._load()

    def _fields(self, template: str) -> set[int | None]:
        names = set(map(fold, _FIELD.findall(template)))
        if not names or (names != {""} and names - self._places.keys()):
            raise InputError(
                f"The template '{shown(template)}' must have either {{}} or columns in braces. "
                f"The columns are: {name_some((shown(one.name) for one in self._columns), 20)}."
            )
        return set(map(self._places.get, names))

    def _fill(self, template: str, row: Mapping[int, list[str]]) -> str:
        words = {place: " and ".join(map(self._plain.__getitem__, row[place])) for place in row}
        by_field = {name: words.get(place, "") for name, place in self._places.items()}
        by_field[""] = " ".join(words.values())
        return _FIELD.sub(lambda field: by_field[fold(field[1])], template)
