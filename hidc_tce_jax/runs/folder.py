"""The run folder, apart from checkpoints and logs: what was trained, and on what.

It holds the held-out features too, so a run can be evaluated alone. See docs/reference.md.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np
from etils import epath
from jaxtyping import Float, Int

from feature_extraction.common.folders import list_folder, read_arrays, write_arrays
from feature_extraction.tuning import Arrays
from hidc_tce_jax.arrays import evenly
from hidc_tce_jax.data.dataset import Dataset, NewWordImages
from hidc_tce_jax.formats import RUN_FORMAT
from hidc_tce_jax.scoring.spec import SPEC_ARRAYS, ModelSpec

REFIT = "refit"  # The run folder, inside a run's, of the same model trained on every row.
_SAMPLE, _MOST_SAMPLED = "data/train_sample.npz", 4096
_NEW_WORDS, _TUNED = "data/new_words.npz", "data/tuned"


def write_manifest(workdir: epath.Path, run: ModelSpec, tuned: Arrays | None = None) -> None:
    """`tuned` has the backbone's arrays that learn, with a first axis of seeds."""
    shapes = {path: array.shape for path, array in (tuned or {}).items()}
    RUN_FORMAT.write(workdir, run.to_json() | {"seeds": list(run.settings.seeds), "tuned": shapes})


def read_tuned_shapes(workdir: epath.Path) -> Arrays | None:
    shapes = RUN_FORMAT.read(workdir).get("tuned", {})
    return {path: np.broadcast_to(np.float32(0), shape) for path, shape in shapes.items()} or None


def write_data(workdir: epath.Path, run: ModelSpec, dataset: Dataset) -> None:
    (workdir / "data").mkdir(exist_ok=True)
    write_arrays(workdir / "data/inputs.npz", {name: getattr(run, name) for name in SPEC_ARRAYS})
    for name, split in dataset.labels.splits.items():
        arrays = {"labels": split.labels, "files": split.files}
        held_out = {} if name == "train" else {"features": dataset.features[name]}
        write_arrays(workdir / f"data/{name}.npz", held_out | arrays)
    if dataset.new_words:
        write_arrays(workdir / _NEW_WORDS, dataset.new_words._asdict())


def sample_rows(seen_rows: Int[np.ndarray, " images"]) -> Int[np.ndarray, " sampled"]:
    """Training images at even steps, pair by pair, for calibration."""
    return np.argsort(seen_rows, kind="stable")[evenly(len(seen_rows), _MOST_SAMPLED)]


def write_sample(workdir: epath.Path, run: ModelSpec, dataset: Dataset) -> None:
    """Not before version 4."""
    if not (workdir / _SAMPLE).exists():
        rows = sample_rows(run.seen_rows(dataset))
        write_arrays(workdir / _SAMPLE, {"features": dataset.features["train"][rows]})


def read_sample(workdir: epath.Path, tuned: str = "") -> Float[np.ndarray, "images size"] | None:
    """`tuned` is the digest of a fine-tuned backbone."""
    if tuned:
        return _read_tuned(workdir, tuned, "train")
    path = workdir / _SAMPLE
    return read_arrays(path, ["features"])["features"] if path.exists() else None


def write_tuned(workdir: epath.Path, digest: str, by_split: Callable[[], Arrays]) -> None:
    """The held-out splits' features and the sample's, as a fine-tuned backbone gives them."""
    if not (path := workdir / _TUNED / f"{digest}.npz").exists():
        path.parent.mkdir(exist_ok=True)
        write_arrays(path, by_split())


def remove_other_tuned(workdir: epath.Path, digests: Collection[str]) -> None:
    for path in list_folder(workdir / _TUNED):
        if path.stem not in digests:
            path.unlink()


def _read_tuned(workdir: epath.Path, digest: str, split: str) -> Float[np.ndarray, "images size"]:
    return read_arrays(workdir / _TUNED / f"{digest}.npz", [split])[split]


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


def read_held_out(workdir: epath.Path, split: str, tuned: str = "") -> HeldOut:
    features, labels, files = read_arrays(workdir / f"data/{split}.npz", HeldOut._fields).values()
    return HeldOut(
        _read_tuned(workdir, tuned, split) if tuned else features, labels, files.tolist()
    )


def read_new_words(workdir: epath.Path) -> NewWordImages:
    return NewWordImages(**read_arrays(workdir / _NEW_WORDS, NewWordImages._fields))
