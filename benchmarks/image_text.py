"""An image-text model beside Transformers: zero-shot answers, and the speed of extraction.

python -m benchmarks.image_text DATA [--count=256] [--resolution=0]
"""

import argparse
import os
import random
import tempfile

import numpy as np
import torch
import transformers
from PIL import Image

from benchmarks.pytorch.backbones import reference_texts
from benchmarks.timing import alternate, print_table
from feature_extraction.common.hub import IMAGE_TEXT_WEIGHTS
from feature_extraction.common.progress import hide_progress
from hidc_tce_jax import Model
from hidc_tce_jax.data.sources import read_labels
from hidc_tce_jax.settings import DataSettings

_BATCH = 16


def measure(options: argparse.Namespace) -> None:
    audited, weights, side = (
        read_labels(DataSettings(root=options.data), []),
        options.weights,
        options.resolution,
    )
    rows, words = random.Random(0).sample(audited.rows, options.count), audited.labels.vocabulary
    paths, said = [str(audited.images / row.image) for row in rows], {}
    vocabulary = {"attribute": words.attributes, "object": words.objects}
    model = Model(
        "zero_shot", {"data.weights": weights, "data.resolution": side}, vocabulary=vocabulary
    )
    pairs = model.classes_
    _, prompts = reference_texts(weights, [f"a photo of {a} {o}" for a, o in pairs])
    tower = transformers.AutoModel.from_pretrained(weights).eval()
    processor = transformers.AutoImageProcessor.from_pretrained(weights, backend="pil")
    size = {"size": {"height": side, "width": side}} if side else {}

    def ours() -> None:
        said["this project"] = model.predict_proba(paths).argmax(axis=1)

    @torch.inference_mode()
    def theirs() -> None:
        parts = []
        for start in range(0, len(paths), _BATCH):
            pictures = [Image.open(path).convert("RGB") for path in paths[start : start + _BATCH]]
            pixels = processor(pictures, return_tensors="pt", **size)["pixel_values"]
            outputs = tower.get_image_features(pixels, interpolate_pos_encoding=bool(side))
            parts.append(outputs.pooler_output.numpy())
        said["Transformers"] = (np.concatenate(parts) @ prompts.T).argmax(axis=1)

    timings = alternate({"this project": ours, "Transformers": theirs}, options.rounds)
    truth = [pairs.index(row.labels) for row in rows]
    print_table(
        f"Zero-shot naming of {len(rows)} images, from their files",
        [
            {
                "Contender": name,
                "Right, %": f"{100 * np.mean(said[name] == truth):.1f}",
                "Unlike Transformers": int((said[name] != said["Transformers"]).sum()),
                "Images a second": f"{len(rows) / timing.median:.1f}",
            }
            for name, timing in timings.items()
        ],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--weights", default=IMAGE_TEXT_WEIGHTS)
    parser.add_argument("--count", type=int, default=256)
    parser.add_argument("--resolution", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=1)
    hide_progress()
    # Hugging Face found its own cache when it was imported.
    with tempfile.TemporaryDirectory() as cache:
        os.environ["XDG_CACHE_HOME"] = cache  # So that no stored feature is reused.
        measure(parser.parse_args())


if __name__ == "__main__":
    main()
