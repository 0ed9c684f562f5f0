"""A saved model: `model.json`, and `weights.safetensors`. See docs/reference.md."""

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np
import safetensors.numpy
from etils import epath

from feature_extraction.common.errors import InputError, first_line
from feature_extraction.common.folders import write_whole
from hidc_tce_jax.arrays import below
from hidc_tce_jax.formats import MODEL_FORMAT
from hidc_tce_jax.migrations import lift_model
from hidc_tce_jax.scoring.calibration import Calibration
from hidc_tce_jax.scoring.fitted import BestEpoch, Fitted
from hidc_tce_jax.scoring.scorer import Scorer, by_name, from_names
from hidc_tce_jax.scoring.spec import SPEC_ARRAYS, ModelSpec

COPY_PREFIX = "backbone-"  # Of a backbone's weights that lie in the model's folder.
_WEIGHTS = "weights.safetensors"


class SavedModel(NamedTuple):
    fitted: Fitted
    calibration: Calibration
    is_refit: bool = False


def write_model(
    folder: epath.Path, model: SavedModel, copies: Mapping[str, epath.Path] | None = None
) -> None:
    """`copies` are further files for the folder, by their names there."""
    fitted = model.fitted
    inputs = {name: getattr(fitted.spec, name) for name in SPEC_ARRAYS}
    others = {"inputs": inputs, "calibration": model.calibration.to_arrays(), "tuned": fitted.tuned}
    arrays = by_name(fitted.weights) | by_name(others)
    content = safetensors.numpy.save({k: np.array(v, order="C") for k, v in arrays.items()})
    manifest = fitted.spec.to_json() | dataclasses.asdict(fitted.best)
    manifest |= {"is_refit": model.is_refit, "weights_sha256": hashlib.sha256(content).hexdigest()}
    with MODEL_FORMAT.claim(folder):
        # A new folder is marked first. In an old one, a full disk leaves the old model whole.
        if not MODEL_FORMAT.is_at(folder):
            MODEL_FORMAT.write(folder, manifest)
        for name, path in (copies or {}).items():
            write_whole(folder / name, path.read_bytes())
        write_whole(folder / _WEIGHTS, content)
        MODEL_FORMAT.write(folder, manifest)
    (folder / ".lock").unlink(missing_ok=True)


def read_model(folder: epath.Path) -> SavedModel:
    manifest, path = MODEL_FORMAT.read(folder), folder / _WEIGHTS
    content = path.read_bytes() if path.exists() else b""
    if hashlib.sha256(content).hexdigest() != manifest.get("weights_sha256"):
        raise InputError(f"{path} is missing, damaged or another model's. Copy or save it again.")
    try:
        manifest, arrays = lift_model(manifest, safetensors.numpy.load(content))
        for recipe in filter(None, (part["recipe"] for part in manifest["parts"])):
            if recipe["weights"].startswith(COPY_PREFIX) and "/" not in recipe["weights"]:
                recipe["weights"] = str(folder / recipe["weights"])
        spec = ModelSpec.from_json(manifest, below(arrays, "inputs"))
        scorer = Scorer.create(spec.settings, spec.task)
        weights = jax.device_put(from_names(scorer.abstract_weights(), arrays))
        best = BestEpoch(*(manifest[field.name] for field in dataclasses.fields(BestEpoch)))
        return SavedModel(
            Fitted(spec, scorer, weights, best, below(arrays, "tuned") or None),
            Calibration.from_arrays(below(arrays, "calibration")),
            manifest.get("is_refit", False),
        )
    except InputError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{folder} does not fit its model.json: {first_line(error)}.") from error
