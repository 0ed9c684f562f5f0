"""The run folder, apart from checkpoints and logs: what was trained, and on what.

It holds the held-out features too, so a run can be evaluated alone. See docs/reference.md.
"""

from typing import NamedTuple

import numpy as np
from etils import epath
from jaxtyping import Float, Int

from feature_extraction.common.folders import read_arrays, write_arrays
from hidc_tce_jax.arrays import evenly
from hidc_tce_jax.data.dataset import Dataset, NewWordImages
from hidc_tce_jax.formats import RUN_FORMAT
from hidc_tce_jax.scoring.spec import SPEC_ARRAYS, ModelSpec

REFIT = "refit"  # The run folder, inside a run's, of the same model trained on every row.
_SAMPLE, _MOST_SAMPLED = "data/train_sample.npz", 4096
_NEW_WORDS = "data/new_words.npz"


def write_manifest(workdir: epath.Path, run: ModelSpec) -> None:
    RUN_FORMAT.write(workdir, run.to_json() | {"seeds": list(run.settings.seeds)})


def write_data(workdir: epath.Path, run: ModelSpec, dataset: Dataset) -> None:
    (workdir / "data").mkdir(exist_ok=True)
    write_arrays(workdir / "data/inputs.npz", {name: getattr(run, name) for name in SPEC_ARRAYS})
    for name, split in dataset.labels.splits.items():
        arrays = {"labels": split.labels, "files": split.files}
        held_out = {} if name == "train" else {"features": dataset.features[name]}
        write_arrays(workdir / f"data/{name}.npz", held_out | arrays)
    if dataset.new_words:
        write_arrays(workdir / _NEW_WORDS, dataset.new_words._asdict())


def write_sample(workdir: epath.Path, run: ModelSpec, dataset: Dataset) -> None:
    """Training images at even steps, pair by pair, for calibration. Not before version 4."""
    if not (workdir / _SAMPLE).exists():
        order = np.argsort(run.seen_rows(dataset), kind="stable")
        rows = order[evenly(len(order), _MOST_SAMPLED)]
        write_arrays(workdir / _SAMPLE, {"features": dataset.features["train"][rows]})


def read_sample(workdir: epath.Path) -> Float[np.ndarray, "images size"] | None:
    path = workdir / _SAMPLE
    return read_arrays(path, ["features"])["features"] if path.exists() else None


def read_run(workdir: epath.Path) -> ModelSpec:
    manifest = RUN_FORMAT.read(workdir)
    arrays = read_arrays(workdir / "data/inputs.npz", SPEC_ARRAYS)
    if "parts" not in manifest:  # Versions 1 and 2.
        size = len(arrays["feature_mean"])
        manifest["parts"] = [{"recipe": manifest["recipe"], "arrays": ["features"], "size": size}]
    return ModelSpec.from_json(manifest, arrays)


class HeldOut(NamedTuple):
    features: Float[np.ndarray, "images size"]  # As the backbone gave them.
    labels: Int[np.ndarray, "images columns"]
    files: list[str]


def read_held_out(workdir: epath.Path, split: str) -> HeldOut:
    features, labels, files = read_arrays(workdir / f"data/{split}.npz", HeldOut._fields).values()
    return HeldOut(features, labels, files.tolist())


def read_new_words(workdir: epath.Path) -> NewWordImages:
    return NewWordImages(**read_arrays(workdir / _NEW_WORDS, NewWordImages._fields))
