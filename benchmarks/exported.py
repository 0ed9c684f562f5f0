"""Counts the photos on which an export decides otherwise than `predict`.

python -m benchmarks.exported RUN FOLDER=COUNT... --precision=0.9

The photos are drawn at random from each folder. Both formats get them from the server of
docs/exporting.md.
"""

import argparse
import contextlib
import pathlib
import random
import re
import shutil
import tempfile
import types
from typing import Any

import jax
import numpy as np

from benchmarks.timing import print_table
from feature_extraction.common.progress import hide_progress
from hidc_tce_jax import Model, export_model

_PAGE = pathlib.Path(__file__).parents[1] / "docs/exporting.md"
_BATCH, _FORMATS = 50, ("onnx", "stablehlo")


def as_served(answer: dict[str, Any]) -> dict[str, Any]:
    """Returns one of `predict`'s answers in the server's form."""
    if "predictions" in answer:
        best = answer["predictions"][0]
        values = dict(zip(answer["columns"], (best["attribute"], best["object"]), strict=True))
        answer = answer | {"combination": best | {"values": values}}
    columns = answer["columns"].items()
    return answer | {"columns": {k: next(x for x in v if "accepted" in x) for k, v in columns}}


def decisions(answer: dict[str, Any]) -> list[object]:
    best, columns = answer["combination"], answer["columns"].values()
    by_column = [(column["value"], column["accepted"]) for column in columns]
    return [best["values"], best["seen"], answer["familiar"], answer["accepted"], by_column]


def probabilities(answer: dict[str, Any]) -> list[float]:
    return [x["probability"] for x in (answer["combination"], *answer["columns"].values())]


def served(workdir: str, photos: list[pathlib.Path], precision: float, kind: str) -> list[Any]:
    server: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as scratch:
        for ending in {"onnx", kind}:  # The server starts from an ONNX file in any case.
            export_model(workdir, f"{scratch}/model.{ending}", precision=precision)
        shutil.copy(photos[0], f"{scratch}/photo.jpg")
        with contextlib.chdir(scratch), contextlib.redirect_stdout(None):
            exec(re.findall(r"(?s)```python\n(.*?)```", _PAGE.read_text("utf-8"))[0], server)
        if kind == "stablehlo":
            content = pathlib.Path(scratch, "model.stablehlo").read_bytes()
            call = jax.jit(jax.export.deserialize(bytearray(content)).call)
            server["session"] = types.SimpleNamespace(run=lambda _, named: call(*named.values()))
    batches = (photos[start : start + _BATCH] for start in range(0, len(photos), _BATCH))
    return [answer for batch in batches for answer in server["predict"](batch)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workdir")
    parser.add_argument("folders", nargs="+", metavar="FOLDER=COUNT")
    parser.add_argument("--precision", type=float, default=0.9)
    parser.add_argument("--formats", nargs="+", choices=_FORMATS, default=_FORMATS)
    options, photos = parser.parse_args(), []
    hide_progress()
    for folder, _, count in (text.rpartition("=") for text in options.folders):
        files = sorted(pathlib.Path(folder).absolute().rglob("*.[jp][pn]g"))
        photos += random.Random(0).sample(files, int(count))
    predicted = Model.load(options.workdir).predict(photos, precision=options.precision)
    wanted, rows = list(map(as_served, predicted)), []
    for kind in options.formats:
        found = served(options.workdir, photos, options.precision, kind)
        pairs = list(zip(found, wanted, strict=True))
        gaps = [np.subtract(probabilities(a), probabilities(b)) for a, b in pairs]
        rows.append(
            {
                "Format": kind,
                "Photos": len(found),
                "Unfamiliar": sum(not a["familiar"] for a in found),
                "Accepted": sum(a["accepted"] for a in found),
                "Cells accepted": sum(c["accepted"] for a in found for c in a["columns"].values()),
                "Unseen": sum(not a["combination"]["seen"] for a in found),
                "Other decisions": sum(decisions(a) != decisions(b) for a, b in pairs),
                "Largest gap": f"{np.abs(gaps).max():.1g}",
            }
        )
    print_table("An export beside predict", rows)


if __name__ == "__main__":
    main()
