"""A saved model: `model.json`, and `weights.safetensors`. See docs/reference.md."""

import contextlib
import dataclasses
import hashlib
import os
import re
import shutil
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors.numpy
from etils import epath

from feature_extraction.common.errors import InputError
from feature_extraction.common.folders import is_remote, list_folder, whole_file, write_whole
from hidc_tce_jax.arrays import below
from hidc_tce_jax.formats import MODEL_FORMAT
from hidc_tce_jax.migrations import lift_model
from hidc_tce_jax.scoring.calibration import Calibration
from hidc_tce_jax.scoring.scorer import Scorer, by_name, from_names
from hidc_tce_jax.scoring.spec import SPEC_ARRAYS, ModelSpec
from hidc_tce_jax.scoring.trained_model import BestEpoch, TrainedModel
from hidc_tce_jax.settings import parse_settings

COPY_PREFIX = "backbone-"  # It starts the name of a backbone's weights in the model's folder.
WEIGHTS = "weights.safetensors"


class SavedModel(NamedTuple):
    trained: TrainedModel
    calibration: Calibration
    is_refit: bool = False


def write_model(
    folder: epath.Path, model: SavedModel, copies: Mapping[str, epath.Path] | None = None
) -> None:
    """Replaces an earlier model at one instant: that at which the manifest is written.

    `copies` are further files for the folder, by names that nothing different has there.
    """
    trained = model.trained
    inputs = {name: getattr(trained.spec, name) for name in SPEC_ARRAYS}
    others = {
        "inputs": inputs,
        "calibration": model.calibration.to_arrays(),
        "tuned": trained.tuned,
    }
    arrays = by_name(trained.weights) | by_name(others)
    content = safetensors.numpy.save({k: np.array(v, order="C") for k, v in arrays.items()})
    manifest = trained.spec.to_json() | dataclasses.asdict(trained.best)
    manifest |= {"is_refit": model.is_refit, "weights_sha256": hashlib.sha256(content).hexdigest()}
    staged = _staged(folder, manifest)
    with MODEL_FORMAT.claim(folder, waits=True):
        write_whole(staged, content)
        for name, path in (copies or {}).items():
            with path.open("rb") as source, whole_file(folder / name) as copy:
                shutil.copyfileobj(source, copy)
        MODEL_FORMAT.write(folder, manifest)
        if is_remote(folder):
            write_whole(folder / WEIGHTS, content)
        else:
            os.replace(staged, folder / WEIGHTS)
        for path in list_folder(folder):
            if re.fullmatch(MODEL_FORMAT.written_first, path.name):
                path.unlink()


def _staged(folder: epath.Path, manifest: Mapping[str, Any]) -> epath.Path:
    """Returns where new weights wait, so that the old ones stay until the manifest is replaced."""
    return folder / f"weights-{manifest.get('weights_sha256')!s:.8}.safetensors"


def _read_files(folder: epath.Path) -> tuple[dict[str, Any], bytes]:
    """Returns a manifest and the weights that belong to it, even while a save is under way."""
    tried = None
    while True:
        manifest = MODEL_FORMAT.read(folder)
        for path in (_staged(folder, manifest), folder / WEIGHTS):
            with contextlib.suppress(FileNotFoundError):
                content = path.read_bytes()
                if hashlib.sha256(content).hexdigest() == manifest.get("weights_sha256"):
                    return manifest, content
        # Another save may have finished since the manifest was read.
        state = manifest, None if is_remote(folder) else os.stat(folder).st_mtime_ns
        if state == tried:
            raise InputError(
                f"{folder / WEIGHTS} is missing, damaged or another model's. Copy or save it again."
            )
        tried = state


def read_model(folder: epath.Path) -> SavedModel:
    manifest, content = _read_files(folder)
    with MODEL_FORMAT.using(folder):
        manifest, arrays = lift_model(manifest, safetensors.numpy.load(content))
        for recipe in filter(None, (source["recipe"] for source in manifest["parts"])):
            if recipe["weights"].startswith(COPY_PREFIX) and "/" not in recipe["weights"]:
                recipe["weights"] = str(folder / recipe["weights"])
        spec = ModelSpec.from_json(manifest, below(arrays, "inputs"))
        scorer = Scorer.create(spec.settings, spec.task)
        weights = jax.device_put(from_names(scorer.abstract_weights(), arrays))
        fields = {field.name: manifest[field.name] for field in dataclasses.fields(BestEpoch)}
        best = parse_settings(BestEpoch, fields, "model")
        return SavedModel(
            TrainedModel(spec, scorer, weights, best, below(arrays, "tuned") or None),
            Calibration.from_arrays(below(arrays, "calibration")),
            manifest["is_refit"],
        )
