"""A UT-Zappos run's AUC on all test images, and on those whose product is not in training.

A photo is named PRODUCT.COLOUR.jpg, and one product may be in several splits.
"""

import argparse
import posixpath

import numpy as np

from benchmarks.timing import print_table
from feature_extraction.common.folders import read_arrays
from hidc_tce_jax.evaluation.candidates import Candidates
from hidc_tce_jax.evaluation.protocols import closed_world_protocols, open_world_protocols
from hidc_tce_jax.runs.run import Run


def product(file: str) -> str:
    return posixpath.basename(file).partition(".")[0]


def measure(workdir: str) -> list[dict[str, object]]:
    run = Run.open(workdir)
    spec, files = run.spec, read_arrays(run.folder / "data/train.npz", ["files"])["files"]
    is_new = ~np.isin(list(map(product, run.held_out("test").files)), list(map(product, files)))
    candidates = Candidates.for_split(spec.vocabulary, spec.pairs, "test", open_world=True)
    table: list[dict[str, object]] = []
    for name, rows in {"all": np.ones_like(is_new), "new products": is_new}.items():
        areas = []
        for seed_index, fitted in enumerate(run.seeds):
            features, labels, _ = run.held_out("test", seed_index)
            inputs = spec.scaled(features[rows]), labels[rows], candidates, 1
            summary = fitted.scorer.summarise(fitted.weights, *inputs)
            metrics = closed_world_protocols(summary, None) | open_world_protocols(summary, None)
            areas.append([100 * metrics[f"{w}standard"]["auc"].value for w in ("", "open_world.")])
        closed, opened = (" ".join(f"{x:.1f}" for x in aucs) for aucs in zip(*areas, strict=True))
        table.append({"Images": f"{name}, {rows.sum()}", "AUC by seed": closed, "Open": opened})
    return table


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workdirs", nargs="+")
    for folder in parser.parse_args().workdirs:
        print_table(folder, measure(folder))
