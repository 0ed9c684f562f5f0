"""Saves a model so that it can travel: without this machine's paths, and with its backbone."""

import dataclasses
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from typing import Any

from etils import epath

from feature_extraction.common.hub import is_hub_name
from hidc_tce_jax.data.image_features import find_text_part
from hidc_tce_jax.data.word_vectors import GLOVE_NAMES
from hidc_tce_jax.model.loaded_model import LoadedModel, open_model
from hidc_tce_jax.runs.saved_model import COPY_PREFIX, SavedModel, write_model

_TEXT_FILES = ("config.json", "tokenizer.json")  # What a text tower needs beside its weights.


def save_model(folder: epath.Path, model: LoadedModel, copies_hub_weights: bool = False) -> None:
    """Writes the model. A backbone from the hub is named, and one from a file is copied."""
    spec, sources, copies = model.trained.spec, [], {}
    for number, (source, backbone) in enumerate(zip(spec.sources, model.backbones, strict=True)):
        recipe = backbone.recipe if backbone.name else None
        if recipe and (copies_hub_weights or not is_hub_name(recipe["weights"])):
            weights = backbone.weights
            stem = COPY_PREFIX + recipe["weights_sha256"][:8]
            name = stem + (weights.path.suffix or ".weights")
            recipe, copies[name] = recipe | {"weights": name}, weights.path
            copies |= {f"{stem}.{shard}": path for shard, path in weights.shards.items()}
            if number == find_text_part(spec.sources):
                for file in _TEXT_FILES:
                    if path := weights.beside(file):
                        copies[_free_name(folder, stem, file, path)] = path
        sources.append(source._replace(recipe=recipe))
    data: Any = {"root": "", "images": "", "features": "", "keep_split": ""}
    for key in ("weights", "word_vectors"):
        name = getattr(spec.settings.data, key)
        data[key] = name if is_hub_name(name) or name in GLOVE_NAMES else ""
    settings = dataclasses.replace(
        spec.settings, data=dataclasses.replace(spec.settings.data, **data)
    )
    portable = dataclasses.replace(spec, settings=settings, sources=tuple(sources), images=None)
    trained = dataclasses.replace(model.trained, spec=portable)
    write_model(folder, SavedModel(trained, model.calibration), copies)


def as_files(model: LoadedModel) -> dict[str, bytes]:
    """Returns the saved model's files. A pickle holds these, so that later releases can open it."""
    with tempfile.TemporaryDirectory(prefix="hidc_tce_jax-") as scratch:
        save_model(folder := epath.Path(scratch), model)
        return {path.name: path.read_bytes() for path in folder.iterdir()}


def from_files(files: Mapping[str, bytes]) -> LoadedModel:
    folder = epath.Path(tempfile.mkdtemp(prefix="hidc_tce_jax-"))
    try:
        for name, content in files.items():
            (folder / name).write_bytes(content)
        model = open_model(folder)
    except BaseException:
        shutil.rmtree(folder)
        raise
    # A backbone reads its weights only when it is first needed.
    weakref.finalize(model.backbones[0], shutil.rmtree, folder, ignore_errors=True)
    return model


def _free_name(folder: epath.Path, stem: str, name: str, source: epath.Path) -> str:
    """Returns a name that overwrites no other file: that may be the user's, or the old model's."""
    is_taken = (folder / name).exists() and (folder / name).read_bytes() != source.read_bytes()
    return f"{stem}.{name}" if is_taken or (folder / f"{stem}.{name}").exists() else name
