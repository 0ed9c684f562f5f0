"""Measures how far each backbone's features are from PyTorch's, from the image files on.

pip install '.[parity]'
python -m benchmarks.parity --images=DIR [--weights=NAME,...]
"""

import pathlib
import tempfile

import numpy as np
from absl import flags

from benchmarks.pytorch.backbones import reference_features, reference_texts
from feature_extraction import extract_features, load_features
from feature_extraction.common.command import run_command
from feature_extraction.common.folders import as_path
from feature_extraction.image_folders import find_images
from feature_extraction.texts import TextEncoder
from feature_extraction.weights import find_weights

_DEFAULT_WEIGHTS = (
    "microsoft/resnet-18,microsoft/resnet-50,timm/resnet50.a1_in1k,"
    "facebook/dinov2-small,google/vit-base-patch16-224,"
    "google/siglip-base-patch16-224,google/siglip2-base-patch16-224"
)
_IMAGES = flags.DEFINE_string("images", None, "A folder of photos.", required=True)
_WEIGHTS = flags.DEFINE_list(
    "weights", _DEFAULT_WEIGHTS, "Hub names, or folders saved by Transformers."
)
_COUNT = flags.DEFINE_integer("count", 8, "How many photos, from all over the folder.", 1)
_RESOLUTION = flags.DEFINE_integer("resolution", 0, "For ResNets. SigLIP then differs by design.")
_TEXTS = ["A photo of suede Boots.", "", "1 3/4in héels,  rouge-é 靴 🙂", "many words " * 60]


def main() -> None:
    folder = as_path(_IMAGES.value)
    names = find_images(folder)
    names = names[:: max(len(names) // _COUNT.value, 1)][: _COUNT.value]
    print("| Weights | Largest relative error of an image's array | Of a text | Equal ids |")
    print("|---|---|---|---|")
    for weights in _WEIGHTS.value:
        paths = [pathlib.Path(folder, name) for name in names]
        expected = reference_features(weights, paths, _RESOLUTION.value)
        errors = []
        with tempfile.TemporaryDirectory() as store:
            extract_features(
                folder, store, weights=weights, files=names, resolution=_RESOLUTION.value
            )
            for array, wanted in expected.items():
                gaps = load_features(store, array=array).features - wanted
                errors.append(np.linalg.norm(gaps, axis=1) / np.linalg.norm(wanted, axis=1))
        texts = " | "
        if "logit_scale" in (weights_file := find_weights(weights)).read():
            encode, (ids, wanted) = TextEncoder(weights_file), reference_texts(weights, _TEXTS)
            error = np.linalg.norm(encode(_TEXTS) - wanted, axis=1).max()
            texts = f"{error:.1e} | {np.array_equal(encode.tokenize(_TEXTS)[0], ids)}"
        print(f"| {weights} | {np.max(errors):.1e} | {texts} |", flush=True)


if __name__ == "__main__":
    run_command(main)
