"""A saved model: `model.json`, and `weights.safetensors`. See docs/reference.md."""

import dataclasses
import hashlib
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from etils import epath

from feature_extraction.common.errors import InputError, first_line
from feature_extraction.common.folders import FolderFormat, write_whole
from feature_extraction.common.hub import is_hub_name
from hidc_tce_jax.data.image_features import FeatureSource, find_text_part
from hidc_tce_jax.data.word_vectors import GLOVE_NAMES
from hidc_tce_jax.model.backbone import Backbone
from hidc_tce_jax.scoring.calibration import WORLDS, Calibration, World
from hidc_tce_jax.scoring.column_calibration import ColumnCalibration
from hidc_tce_jax.scoring.familiarity import Familiarity
from hidc_tce_jax.scoring.fitted import BestEpoch, Fitted
from hidc_tce_jax.scoring.scorer import Scorer, by_name, from_names
from hidc_tce_jax.scoring.sides import Sides
from hidc_tce_jax.scoring.spec import SPEC_ARRAYS, ModelSpec
from hidc_tce_jax.scoring.text_mix import PairTexts, TextMix

_LOG = logging.getLogger(__name__)
MODEL_FORMAT = FolderFormat("saved model", "model.json", version=3)
_WEIGHTS = "weights.safetensors"
_CALIBRATION = "calibration"
_TEXT_FILES = ("config.json", "tokenizer.json")  # What a text tower needs beside its weights.


def write_model(
    folder: epath.Path,
    fitted: Fitted,
    backbones: Sequence[Backbone],
    calibration: Calibration,
    copies_hub_weights: bool = False,
) -> None:
    spec = fitted.spec
    arrays = by_name(fitted.weights) | {
        f"inputs.{name}": getattr(spec, name) for name in SPEC_ARRAYS
    }
    arrays |= by_name({_CALIBRATION: _calibration_arrays(calibration), "tuned": fitted.tuned})
    content = safetensors.numpy.save({k: np.array(v, order="C") for k, v in arrays.items()})
    parts, copies = _portable_parts(spec, backbones, copies_hub_weights)
    data: Any = {"root": "", "images": "", "features": "", "keep_split": ""}
    for key in ("weights", "word_vectors"):
        name = getattr(spec.settings.data, key)
        data[key] = name if is_hub_name(name) or name in GLOVE_NAMES else ""
    settings = dataclasses.replace(
        spec.settings, data=dataclasses.replace(spec.settings.data, **data)
    )
    manifest = dataclasses.replace(spec, settings=settings, parts=parts, images=None).to_json()
    manifest |= dataclasses.asdict(fitted.best) | {
        "bias": calibration.stored_bias("listed"),
        "open_world_bias": calibration.stored_bias("all"),
        "temperature": calibration.temperature,
    }
    if (part := find_text_part(spec.parts)) is not None:
        reader = backbones[part]
        try:
            manifest["text_mix"] = calibration.text_mix(PairTexts(spec, lambda _: reader.texts))
        except InputError as error:
            _LOG.warning("The model is saved without what new words need: %s", error)
        if reader.weights.path in copies.values():
            copies |= {name: path for name in _TEXT_FILES if (path := reader.weights.beside(name))}
    manifest["weights_sha256"] = hashlib.sha256(content).hexdigest()
    with MODEL_FORMAT.claim(folder):
        # A new folder is marked first. In an old one, a full disk leaves the old model whole.
        if not MODEL_FORMAT.is_at(folder):
            MODEL_FORMAT.write(folder, manifest)
        for name, path in copies.items():
            write_whole(folder / name, path.read_bytes())
        write_whole(folder / _WEIGHTS, content)
        MODEL_FORMAT.write(folder, manifest)
    (folder / ".lock").unlink(missing_ok=True)


def _portable_parts(
    spec: ModelSpec, backbones: Sequence[Backbone], copies_hub_weights: bool
) -> tuple[tuple[FeatureSource, ...], dict[str, epath.Path]]:
    """A backbone from the hub is named. One from a file is copied, so that the model can travel."""
    parts, copies = [], {}
    for part, backbone in zip(spec.parts, backbones, strict=True):
        recipe = backbone.recipe if backbone.name else None
        if recipe and (copies_hub_weights or not is_hub_name(recipe["weights"])):
            path = backbone.weights.path
            recipe = recipe | {"weights": f"backbone-{recipe['weights_sha256'][:8]}{path.suffix}"}
            copies[recipe["weights"]] = path
        parts.append(part._replace(recipe=recipe))
    return tuple(parts), copies


def read_model(folder: epath.Path) -> tuple[Fitted, Calibration]:
    manifest, path = MODEL_FORMAT.read(folder), folder / _WEIGHTS
    content = path.read_bytes() if path.exists() else b""
    if hashlib.sha256(content).hexdigest() != manifest.get("weights_sha256"):
        raise InputError(f"{path} is missing, damaged or another model's. Copy or save it again.")
    arrays = safetensors.numpy.load(content)
    try:
        for recipe in filter(None, (part["recipe"] for part in manifest["parts"])):
            if not is_hub_name(recipe["weights"]):
                recipe["weights"] = str(folder / recipe["weights"])
        spec = ModelSpec.from_json(
            manifest, {name: arrays[f"inputs.{name}"] for name in SPEC_ARRAYS}
        )
        scorer = Scorer.create(spec.settings, spec.task)
        weights = jax.device_put(from_names(scorer.abstract_weights(), arrays))
        best = BestEpoch(
            **{field.name: manifest[field.name] for field in dataclasses.fields(BestEpoch)}
        )
        tuned = {k.removeprefix("tuned."): v for k, v in arrays.items() if k.startswith("tuned.")}
        return Fitted(spec, scorer, weights, best, tuned or None), _read_calibration(
            manifest, arrays
        )
    except InputError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{folder} does not fit its model.json: {first_line(error)}.") from error


def _calibration_arrays(calibration: Calibration) -> dict[str, Any]:
    parts: dict[str, Any] = {"prior": calibration.prior(), "familiarity": calibration.familiarity()}
    parts |= {"columns": calibration.columns()}
    return parts | {name: calibration.world(name) for name in WORLDS}


def _read_calibration(manifest: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Calibration:
    """Version 1 has only the two biases."""

    def part(name: str, fields: Sequence[str]) -> list[Any]:
        return [arrays[f"{_CALIBRATION}.{name}.{field}"] for field in fields]

    if f"{_CALIBRATION}.columns.labels" in arrays:
        columns = ColumnCalibration(*part("columns", ColumnCalibration._fields))
        familiar = Familiarity(*part("familiarity", Familiarity._fields))
        return Calibration(familiarity=lambda: familiar, columns=lambda: columns)
    worlds, familiarity = {}, None
    if f"{_CALIBRATION}.listed.even_bias" in arrays:
        for name in WORLDS:
            bias, labels, is_seen = part(name, ("even_bias", "labels", "is_seen"))
            sides = Sides(*part(f"{name}.sides", Sides._fields))
            worlds[name] = World(bias.item(), sides, labels, is_seen)
        familiarity = Familiarity(*part("familiarity", Familiarity._fields))
    biases = {"listed": manifest["bias"], "all": manifest["open_world_bias"]}
    prior, temperature = arrays.get(f"{_CALIBRATION}.prior"), manifest.get("temperature", 1.0)
    mix = TextMix(*manifest["text_mix"]) if manifest.get("text_mix") else None
    return Calibration(
        temperature,
        worlds.get,
        biases.get,
        lambda: prior,
        lambda: familiarity,
        text_mix=lambda _: mix,
    )
