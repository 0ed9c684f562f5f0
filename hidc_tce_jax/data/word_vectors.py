"""One vector for each label, from a text file of word vectors, a token table or a text tower."""

import collections
import contextlib
import itertools
import logging
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import safetensors
from etils import epath
from jaxtyping import Float

from feature_extraction.backbones.transformer_weights import TOKEN_TABLE
from feature_extraction.common.errors import InputError, first_line, name_some
from feature_extraction.common.folders import BinaryFile, as_path
from feature_extraction.common.hub import hub_file, is_hub_name, repository_of, revision_of
from feature_extraction.common.tokenizer import open_tokenizer
from feature_extraction.texts import TextEncoder
from feature_extraction.weights import find_weights
from hidc_tce_jax.data.prompts import plain_names
from hidc_tce_jax.data.readers.text_files import ZIP_MARK, guess_encoding, open_unpacked, read_lines

_LOG = logging.getLogger(__name__)
_GLOVE_REPOSITORY, _GLOVE_ARCHIVE = "stanfordnlp/glove", "glove.6B.zip"
GLOVE_NAMES = {"glove": "glove.6B.300d.txt"} | {
    f"glove.6B.{size}d": f"glove.6B.{size}d.txt" for size in (50, 100, 200, 300)
}
_TOKEN_TABLES = ("word_embeddings.weight", "wte.weight", "shared.weight", "embed_tokens.weight")
_MODEL_FILES = ("model.safetensors", "tokenizer.json")
_BYTES_TO_GUESS_FROM = 2**17  # The file may have gigabytes.
_HINT = "Word vectors are a GloVe or word2vec text file, glove.6B.300d, or a text model."


def load_word_vectors(
    source: str,
    labels: Sequence[str],
    aliases: Mapping[str, str],
    names: Sequence[Sequence[str]] = (),
) -> Float[np.ndarray, "labels size"]:
    """Returns each label's vector from a text file, a GloVe name, or a model's folder or name."""
    path = as_path(source)
    if source and path.exists() and not path.is_dir():
        return _from_text(path, None, labels, aliases)
    if source in GLOVE_NAMES:
        archive = epath.Path(hub_file(_GLOVE_REPOSITORY, [_GLOVE_ARCHIVE], _HINT))
        return _from_text(archive, GLOVE_NAMES[source], labels, aliases)
    if source and all((path / name).exists() for name in _MODEL_FILES):
        model_file, tokenizer_file = (str(path / name) for name in _MODEL_FILES)
    elif is_hub_name(source) and not path.exists():
        model_file = hub_file(source, ["model.safetensors"], _HINT)
        same_revision = f"{repository_of(source)}@{revision_of(model_file)}"
        tokenizer_file = hub_file(same_revision, ["tokenizer.json"], _HINT)
    else:
        raise InputError(f"There are no word vectors at {source!r}. {_HINT}")
    # An image-text model has a text tower. A damaged file is named further down.
    with (
        contextlib.suppress(safetensors.SafetensorError),
        safetensors.safe_open(model_file, "numpy") as file,
    ):
        if TOKEN_TABLE in file.keys():  # noqa: SIM118
            plain = plain_names(labels, names)
            return TextEncoder(find_weights(source))([plain[label] for label in labels])
    return _from_token_table(source, model_file, tokenizer_file, labels)


def _words_of(label: str) -> list[str]:
    return [word for word in re.split(r"[\s._/-]+", label) if word]


def _from_text(
    path: epath.Path, member: str | None, labels: Sequence[str], aliases: Mapping[str, str]
) -> Float[np.ndarray, "labels size"]:
    def spellings(label: str) -> list[str]:
        # The alias comes before the lower-cased label: GloVe may know "nubuck", but the field's
        # vector for Nubuck is that of "leather".
        alias = aliases.get(label, label)
        return [label, alias, alias.lower(), label.lower(), "_".join(label.lower().split())]

    def words(label: str) -> list[str]:
        return _words_of(aliases.get(label, label))

    wanted = {spelling for label in labels for spelling in spellings(label)}
    wanted |= {form for label in labels for word in words(label) for form in (word, word.lower())}
    try:
        with _open_vectors(path, member) as file:
            encoding = guess_encoding(file.read(_BYTES_TO_GUESS_FROM))
            file.seek(0)
            table = _read_vectors(path, read_lines(file, encoding), wanted)
    except (EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is damaged: {first_line(error)}.") from error

    vectors, unknown = [], []
    for label in labels:
        keys = [spelling for spelling in spellings(label) if spelling in table][:1]
        if not keys:
            known = [word for word in words(label) if word in table or word.lower() in table]
            keys = [word if word in table else word.lower() for word in known]
            if 0 < len(known) < len(words(label)):
                _LOG.warning("The vector of %s comes from %s alone.", label, ", ".join(known))
        if keys:
            vectors.append(np.mean([table[key] for key in keys], axis=0))
        else:
            unknown.append(label)
    if unknown:
        raise InputError(
            f"{path} has no vector for {name_some(unknown, 10)}. Name a word for each in "
            "data.aliases, or use a text model such as sentence-transformers/all-MiniLM-L6-v2."
        )
    return np.stack(vectors)


@contextlib.contextmanager
def _open_vectors(path: epath.Path, member: str | None) -> Iterator[BinaryFile]:
    with open_unpacked(path) as file:
        is_zip = file.read(4) == ZIP_MARK
        file.seek(0)
        if not is_zip:
            yield file
            return
        with zipfile.ZipFile(file) as archive:
            names = archive.namelist()
            member = member or (names[0] if len(names) == 1 else GLOVE_NAMES["glove"])
            if member not in names:
                raise InputError(f"{path} holds {name_some(names)}. Unpack the one to use.")
            with archive.open(member) as packed:
                yield packed


def _read_vectors(
    path: epath.Path, lines: Iterable[tuple[int, str]], wanted: set[str]
) -> dict[str, Float[np.ndarray, " size"]]:
    """Returns the wanted words' vectors. It keeps no other line, so the file may be huge."""
    first_words = {key.split()[0] for key in wanted if key.strip()}
    table: dict[str, np.ndarray] = {}
    size = 0
    for number, line in lines:
        if not size:
            if re.fullmatch(r"\d+\s+\d+", line):  # word2vec starts with the count and the size.
                continue
            size = len(list(itertools.takewhile(_is_number, line.split()[:0:-1])))
            if size < 2:
                raise InputError(
                    f"{path}, line {number}: expected a word and then numbers with spaces between "
                    "them. A binary word2vec file must be saved as text first."
                )
        if line.split(maxsplit=1)[0] not in first_words:
            continue
        fields = line.split()
        key, numbers = " ".join(fields[:-size]), fields[-size:]
        # Some files have entries with spaces, such as "at name@example.com".
        if key and key not in wanted and not _is_number(fields[1]):
            continue
        if key not in wanted or not all(map(_is_number, numbers)):
            raise InputError(f"{path}, line {number}: expected a word and {size} finite numbers.")
        table.setdefault(key, np.array(numbers, np.float32))
    if not size:
        raise InputError(f"{path} is empty. {_HINT}")
    return table


def _is_number(text: str) -> bool:
    try:
        return abs(float(text)) < float(np.finfo(np.float32).max)
    except ValueError:
        return False


def _from_token_table(
    source: str, model_file: str, tokenizer_file: str, labels: Sequence[str]
) -> Float[np.ndarray, "labels size"]:
    """Returns the mean input embedding of each label's tokens. The model itself is not run."""
    try:
        tokenizer = open_tokenizer(tokenizer_file)
        with safetensors.safe_open(model_file, framework="numpy") as tensors:
            names = [name for name in tensors.keys() if name.endswith(_TOKEN_TABLES)]  # noqa: SIM118
            table = tensors.get_tensor(names[0]) if names else None
    except (ValueError, TypeError, safetensors.SafetensorError) as error:
        raise InputError(f"The model {source} cannot be read: {first_line(error)}.") from error
    if table is None:
        raise InputError(f"{source} has no token table. {_HINT}")
    tokens = {}
    for label in labels:
        text = " ".join(_words_of(label)) or label
        tokens[label] = tuple(tokenizer.encode(text, add_special_tokens=False).ids)
    if empty := [repr(label) for label, ids in tokens.items() if not ids]:
        raise InputError(f"{source} has no token for {name_some(empty)}. Rename these labels.")
    unknown = set(map(tokenizer.token_to_id, ("[UNK]", "<unk>")))
    if strange := [label for label, ids in tokens.items() if unknown & set(ids)]:
        _LOG.warning("%s does not know the letters of: %s", source, name_some(strange, 10))
    counts = collections.Counter(tokens.values())
    if alike := [label for label, ids in tokens.items() if counts[ids] > 1]:
        _LOG.warning("%s cannot tell some of these labels apart: %s", source, name_some(alike, 10))
    return np.stack([table[list(tokens[label])].astype(np.float32).mean(0) for label in labels])
