"""Finds a user's words among a model's columns and values, and explains those that it lacks."""

import difflib
import os
import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from jaxtyping import Int

from feature_extraction.common.errors import InputError, name_some, shown, suggest
from feature_extraction.common.folders import PathLike, as_path
from feature_extraction.common.lists import split_names
from hidc_tce_jax.data import limits
from hidc_tce_jax.data.labels import PAIR_COLUMNS, Column, NamedPair, Vocabulary
from hidc_tce_jax.data.names import fold, tidy, title_key
from hidc_tce_jax.data.readers.pair_lists import read_pairs
from hidc_tce_jax.scoring.spec import ModelSpec

# By column: its values, or each value with a plainer name.
Words = Mapping[str, str | Iterable[str] | Mapping[str, str]]

_MOST_SUGGESTED, _MOST_LISTED, _MOST_EXPLAINED = 5, 20, 10
_LEAST_LIKENESS = 0.7


def read_words(words: object) -> tuple[list[Column], tuple[tuple[str, str], ...]]:
    """Returns the columns, with their values in the given order, and the plainer names."""
    if not isinstance(words, Mapping) or not 0 < len(words) <= limits.COLUMNS:
        raise InputError(
            f'The vocabulary must have 1 to {limits.COLUMNS} columns, as in {{"colour": ["red"]}}.'
        )
    columns = []
    names: list[tuple[str, str]] = []
    for title, given in words.items():
        listed = split_names(given) if isinstance(given, str) else map(str, given)
        values = tuple({fold(value): tidy(value) for value in listed}.values())
        if not values or not all(values):
            raise InputError(f"The vocabulary has no value, or an empty one, for {shown(title)}.")
        columns.append(Column(title, values))
        names += [pair for pair in given.items() if pair[1]] if isinstance(given, Mapping) else ()
    return columns, tuple(names)


def read_candidates(
    vocabulary: Vocabulary, candidates: PathLike | Iterable[Sequence[str]]
) -> Int[np.ndarray, "pairs 2"]:
    """Returns the pairs of a file, or of a list of names."""
    if isinstance(candidates, str | os.PathLike):
        path = as_path(candidates)
        if not path.exists() or path.is_dir():
            raise InputError(
                f"The candidates must be listed, all or a file of pairs; there is no file {path}."
            )
        return find_pairs(vocabulary, sorted(read_pairs(path)), f"{path}: ")
    pairs = []
    for pair in candidates:
        if isinstance(pair, str) or len(pair) != 2:
            raise InputError(f"A candidate must be (attribute, object), not {pair!r}.")
        pairs.append((str(pair[0]), str(pair[1])))
    if not pairs:
        raise InputError("There are no candidates. Give at least one pair.")
    return find_pairs(vocabulary, pairs)


def read_column(spec: ModelSpec, column: str) -> int:
    """Returns the index of the column with this title. Pairs also go by their settings' names."""
    data, names = spec.settings.data, {title: n for n, title in enumerate(spec.vocabulary.titles)}
    if spec.vocabulary.is_pairs:
        aliases = {"attribute": 0, "object": 1, data.attribute_column: 0, data.object_column: 1}
        names = {name: index for name, index in aliases.items() if name} | names
    for key in (fold, title_key):
        if (index := {key(name): n for name, n in names.items()}.get(key(column))) is not None:
            return index
    raise InputError(f"There is no column '{shown(column)}'. {suggest(column, names)}")


def find_value(vocabulary: Vocabulary, column_index: int, word: str) -> int:
    """Returns the word's index among a column's values, whatever its case or spacing."""
    column = vocabulary.columns[column_index]
    for spell in (str, fold):
        if spell(word) in (values := list(map(spell, column.values))):
            return values.index(spell(word))
    known = {other.name: other.values for other in vocabulary.columns}
    raise InputError(_explain(column.name, word, known))


def read_pair(vocabulary: Vocabulary, query: str | Sequence[str]) -> Int[np.ndarray, "1 2"]:
    if not isinstance(query, str):
        return read_candidates(vocabulary, [query])
    words = query.split()
    cuts = [(" ".join(words[:at]), " ".join(words[at:])) for at in range(1, len(words))]
    attributes, objects = set(map(fold, vocabulary.attributes)), set(map(fold, vocabulary.objects))
    known = [(fold(a) in attributes) + (fold(o) in objects) for a, o in cuts]
    if not cuts or known.count(2) > 1:
        raise InputError(
            f"The query '{shown(query)}' is not one attribute and then one object. Give them "
            f"apart, or name a column, as in {vocabulary.titles[1]}={shown(vocabulary.objects[0])}."
        )
    return find_pairs(vocabulary, [cuts[known.index(max(known))]])


def find_pairs(
    vocabulary: Vocabulary, pairs: Sequence[NamedPair], source: str = ""
) -> Int[np.ndarray, "pairs 2"]:
    """Returns the distinct pairs, whatever their case or spacing. One error names all unknowns."""
    known = {"attribute": vocabulary.attributes, "object": vocabulary.objects}
    columns, unknown = [], []
    for (kind, names), words in zip(known.items(), zip(*pairs, strict=True), strict=True):
        # Two labels may differ only in case, so the exact spelling comes first.
        exact = {name: index for index, name in enumerate(names)}
        folded = {fold(name): index for name, index in exact.items()}
        indices = {w: exact.get(w, folded.get(fold(w), -1)) for w in dict.fromkeys(words)}
        unknown += [(kind, word) for word, index in indices.items() if index < 0]
        columns.append([indices[word] for word in words])
    if unknown:
        lines = [source + _explain(kind, word, known) for kind, word in unknown[:_MOST_EXPLAINED]]
        if rest := [shown(word) for _, word in unknown[_MOST_EXPLAINED:]]:
            lines.append(f"Also unknown: {name_some(rest, _MOST_LISTED)}.")
        raise InputError("\n".join(lines))
    return np.unique(np.array(columns, np.int32).T, axis=0)


def _explain(kind: str, word: str, known: dict[str, tuple[str, ...]]) -> str:
    start = f"The model knows no {kind} '{shown(word)}'."
    for other in known:
        if other != kind and fold(word) in map(fold, known[other]):
            plural = f"{other}s" if other in PAIR_COLUMNS else f"values of {other}"
            start += f" That is one of its {plural}."
    if near := nearest(word, known[kind]):
        return f"{start} Nearest: {', '.join(map(shown, near))}."
    return f"{start} It knows {name_some(map(shown, known[kind]), _MOST_LISTED)}."


def nearest(word: str, names: Sequence[str]) -> list[str]:
    """Returns the names that are spelt like the word, wholly or in parts; the likest first."""
    wanted = _parts(shown(word))

    def ratio(first: str, second: str) -> float:
        return difflib.SequenceMatcher(None, first, second).ratio()

    def likeness(name: str) -> tuple[float, float]:
        parts = _parts(name)
        whole = ratio(" ".join(wanted), " ".join(parts))
        # Containment is for compounds, and for scripts that have no spaces.
        is_inside = (len(word) > 2 or not word.isascii()) and fold(word) in fold(name)
        by_part = np.mean([max(ratio(piece, part) for part in parts) for piece in wanted])
        return max(whole, float(by_part), _LEAST_LIKENESS * is_inside), whole

    scores = {name: likeness(name) for name in names}
    near = (name for name in names if scores[name][0] >= _LEAST_LIKENESS)
    return sorted(near, key=scores.__getitem__, reverse=True)[:_MOST_SUGGESTED]


def _parts(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", fold(name)) or [name]
