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
    """Returns the user's name for each label, or else the label with spaces between its words."""
    given = {fold(label): name for label, name in names}
    # A point or a hyphen in a number stays.
    gaps = re.compile(r"_+|(?<!\d)[.-]+|[.-]+(?!\d)")
    return {x: given.get(fold(x)) or " ".join(gaps.sub(" ", x).split()) or x for x in labels}


class Prompter:
    """Embeds labels with the text tower, which it loads when it is first asked.

    Each vector is as long as the model's scale, so its product with a unit feature is a logit.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        names: Sequence[Sequence[str]],
        load: Callable[[], TextEncoder],
    ) -> None:
        self._vocabulary, self._columns = vocabulary, vocabulary.columns
        self._names, self._load = names, load
        self._column_of = {fold(column.name): n for n, column in enumerate(self._columns)}
        if vocabulary.is_pairs:
            self._column_of = {name: n for n, name in enumerate(PAIR_COLUMNS)} | self._column_of

    def pairs(
        self, templates: Sequence[str], pairs: Int[np.ndarray, "pairs 2"]
    ) -> Float[np.ndarray, "pairs size"]:
        """Returns the vector of each pair's sentences."""
        attributes, objects = self._columns
        rows = [{0: attributes.words(a), 1: objects.words(o)} for a, o in pairs.tolist()]
        return self._embed(templates, rows)

    def classifier(self, templates: Sequence[str]) -> Float[np.ndarray, "*labels size"]:
        """Returns a vector for each attribute and object; or else for each column's cells."""
        if self._vocabulary.is_pairs:
            vectors = self.pairs(templates, self._vocabulary.all_pairs())
            return vectors.reshape(len(self._vocabulary.attributes), -1, vectors.shape[1])
        return np.concatenate(
            [
                self._embed(templates, [{index: column.words(n)} for n in range(len(column.cells))])
                for index, column in enumerate(self._columns)
            ]
        )

    def name_tokens(self) -> Float[np.ndarray, "words width"]:
        """Returns the mean of each name's tokens, for the attributes and then the objects."""
        names = (self._plain[value] for column in self._columns for value in column.values)
        return np.stack([self.encoder.mean_token(name, after="a") for name in names])

    def context(self, text: str) -> Float[np.ndarray, "words width"]:
        """Returns the mean token of each word of a text, which a pair's two names will follow."""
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
        """Returns each row's mean over the templates. All rows have values of the same columns."""
        fields = {template: self._fields(template) for template in templates}
        chosen = [t for t, named in fields.items() if named == set(rows[0])]
        chosen = chosen or [t for t, named in fields.items() if named == {None}]
        if not chosen:
            wanted = " and ".join(f"{{{self._columns[index].name}}}" for index in rows[0])
            raise InputError(f"No template has {shown(wanted)} and no other column, or else {{}}.")
        texts = [self._fill(template, row) for row in rows for template in chosen]
        encoder = self.encoder
        vectors = encoder(texts).reshape(len(rows), len(chosen), -1).mean(axis=1)
        return encoder.scale * vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    @functools.cached_property
    def encoder(self) -> TextEncoder:
        return self._load()

    def _fields(self, template: str) -> set[int | None]:
        """Returns the indices of the columns that the template names. None stands for `{}`."""
        names = set(map(fold, _FIELD.findall(template)))
        if not names or (names != {""} and names - self._column_of.keys()):
            raise InputError(
                f"The template '{shown(template)}' must have either {{}} or columns in braces. "
                f"The columns are: {name_some((shown(c.name) for c in self._columns), 20)}."
            )
        return set(map(self._column_of.get, names))

    def _fill(self, template: str, row: Mapping[int, list[str]]) -> str:
        words = {index: " and ".join(map(self._plain.__getitem__, row[index])) for index in row}
        by_field = {name: words.get(index, "") for name, index in self._column_of.items()}
        by_field[""] = " ".join(words.values())
        return _FIELD.sub(lambda field: by_field[fold(field[1])], template)
