"""Opens a model, and writes it in the format that the output's name asks for."""

import pathlib
import shutil
import tempfile

from feature_extraction.common.errors import InputError
from feature_extraction.common.folders import PathLike, as_path, whole_file
from hidc_tce_jax.deployment import onnx
from hidc_tce_jax.deployment.heads import make_head
from hidc_tce_jax.deployment.pipeline import Pipeline
from hidc_tce_jax.deployment.stablehlo import write_stablehlo
from hidc_tce_jax.formats import MODEL_FORMAT
from hidc_tce_jax.model.loaded_model import CandidatesLike, LoadedModel, open_model
from hidc_tce_jax.model.predictions import checked_thresholds, explain
from hidc_tce_jax.model.query import Words
from hidc_tce_jax.model.saving import save_model

# Each format's writer, and what the name of its second file adds to that of the first.
_CONVERTERS = {".onnx": (onnx.write_onnx, ".data"), ".stablehlo": (write_stablehlo, ".json")}


def export_model(
    workdir: PathLike,
    output: PathLike,
    *,
    candidates: CandidatesLike | None = None,
    bias: float | None = None,
    unseen_share: float | None = None,
    precision: float | None = None,
    seed: int | None = None,
    weights: PathLike | None = None,
    refit: bool = True,
    words: Words | None = None,
) -> list[str]:
    """Writes a model with its backbone, so that it works offline, and returns the written paths.

    Args:
        workdir: A run folder or a saved model.
        output: A new file that ends in `.onnx` or `.stablehlo`, or a folder for a saved model.
        candidates: With `bias`, `unseen_share` and `precision`, as in `Model.predict`. A file
            fixes them.
        seed: With `weights` and `refit`, as in `Model.load`.
        words: New ones, as in `Model.with_words`.

    Example:
        >>> export_model("run", "model.stablehlo")
        ['.../model.stablehlo', '.../model.stablehlo.json']
    """

    def opened() -> LoadedModel:
        loaded = open_model(workdir, seed, weights, refit)
        return loaded.with_words(words) if words else loaded

    path = as_path(output)
    ending = path.suffix.lower()
    if ending not in _CONVERTERS:
        if ending[1:].isalpha() and not path.is_dir():
            raise InputError(
                f"There is no format {ending}. Name a file that ends in "
                f"{' or '.join(_CONVERTERS)}, or a folder without an ending."
            )
        if any(option is not None for option in (candidates, bias, unseen_share, precision)):
            raise InputError(
                "A saved model takes candidates, bias, unseen_share and precision when it "
                f"predicts. To fix them, name a file that ends in {' or '.join(_CONVERTERS)}."
            )
        MODEL_FORMAT.check_usable(path)
        loaded = opened()
        for backbone in loaded.backbones:
            backbone.encoder  # noqa: B018  It refuses weights that are unknown or do not fit.
        save_model(path, loaded, copies_hub_weights=True)
        return [str(path)]

    write, second_ending = _CONVERTERS[ending]
    paths = [path, path.with_name(path.name + second_ending)]
    if taken := [file for file in paths if file.exists()]:
        raise InputError(f"{taken[0]} exists. Remove it, or name a new file.")
    if ending == ".onnx":
        onnx.check_installed()
    loaded = opened()
    explain(predictor := loaded.predictor(candidates, bias, unseen_share))
    head = make_head(predictor, precision, checked_thresholds(predictor, precision))
    pipeline = Pipeline(loaded.trained.spec, loaded.backbones, head)
    with tempfile.TemporaryDirectory() as scratch:
        drafts = {file: pathlib.Path(scratch, file.name) for file in paths}
        write(pipeline, *drafts.values())
        paths = [file for file in paths if drafts[file].exists()]
        path.parent.mkdir(parents=True, exist_ok=True)
        # The model comes last, so that it is never there without its second file.
        for file in reversed(paths):
            with drafts[file].open("rb") as draft, whole_file(file, replaces=False) as copy:
                shutil.copyfileobj(draft, copy)
    return list(map(str, paths))
