"""Default training on the default split, beside a logistic regression for each column.

python -m benchmarks.catalogue DATA --features=STORE [--config.data.columns=A,B,C ...]
"""

import argparse
import sys
import tempfile
import time
from statistics import fmean
from typing import Any

import numpy as np
from jaxtyping import Float
from sklearn.linear_model import LogisticRegression

from benchmarks.timing import print_table
from feature_extraction.common.command import split_overrides
from feature_extraction.common.folders import as_path
from feature_extraction.common.progress import hide_progress
from hidc_tce_jax import evaluate_run, evaluate_scores, load_config
from hidc_tce_jax.data.dataset import Dataset
from hidc_tce_jax.data.labels import BLANK, distinct, kinds_of, rows_of
from hidc_tce_jax.evaluation.columns import Best, Combinations, column_figures
from hidc_tce_jax.evaluation.curves import harmonic_mean
from hidc_tce_jax.methods import check_settings
from hidc_tce_jax.scoring.spec import ModelSpec
from hidc_tce_jax.training.input_cache import InputCache
from hidc_tce_jax.training.refitting import train_and_refit

_STRENGTHS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0)

Figures = dict[str, float]


def regress(
    spec: ModelSpec, dataset: Dataset, place: int, split: str
) -> Float[np.ndarray, "n cells"]:
    """Each set of values is a class. C rises until two in a row are no better on validation."""
    features = {name: spec.scaled(values) for name, values in dataset.features.items()}
    train, val = (dataset.labels.splits[name].labels[:, place] for name in ("train", "val"))
    table = np.zeros((len(features[split]), len(spec.vocabulary.as_columns[place].cells)))
    model, scores = LogisticRegression(max_iter=500, tol=1e-3, warm_start=True), [-1.0]
    for strength in _STRENGTHS:
        model.set_params(C=strength).fit(features["train"][train != BLANK], train[train != BLANK])
        scores.append(np.mean(model.predict(features["val"]) == val))
        if scores[-1] > max(scores[:-1]):
            table[:, model.classes_] = model.predict_proba(features[split])
        elif np.argmax(scores) < len(scores) - 2:
            break
    return table


def of_columns(results: dict[str, Any]) -> Figures:
    each = {name: figures["accuracy"] for name, figures in results["columns"].items()}
    return each | {key: results["deployed"][key] for key in ("accuracy", "seen", "unseen")}


def of_pairs(results: dict[str, Any]) -> Figures:
    deployed = {key: results["deployed"][key] for key in ("seen", "unseen", "hm")}
    return {"auc": results["standard"]["auc"], **deployed}


def regressions(spec: ModelSpec, dataset: Dataset, split: str) -> Figures:
    columns, labels = spec.vocabulary.as_columns, dataset.labels.splits[split].labels
    tables = [regress(spec, dataset, place, split) for place in range(len(columns))]
    kinds = kinds_of(labels, spec.pairs["train"])
    if spec.vocabulary.columns:
        best = Best.of(columns, tables)
        whole = Combinations(best.cells, best.cell_probabilities.prod(axis=1), kinds["unseen"])
        return of_columns(column_figures(columns, best, whole, labels, kinds))

    def scores(pairs: np.ndarray) -> np.ndarray:
        return np.log(tables[0][:, pairs[:, 0]] * tables[1][:, pairs[:, 1]] + 1e-300)

    closed, listed = (
        distinct(np.vstack([spec.pairs["train"], spec.pairs[split]])),
        spec.task.listed_pairs,
    )
    matrix = {"scores": scores(closed), "labels": rows_of(labels, closed), "pairs": closed}
    results = evaluate_scores(matrix | {"seen": ~spec.is_unseen(closed)})
    right = (listed[scores(listed).argmax(axis=1)] == labels).all(axis=1)
    seen, unseen = (100 * right[kinds[kind]].mean() for kind in ("seen", "unseen"))
    deployed = {"seen": seen, "unseen": unseen, "hm": float(harmonic_mean(seen, unseen))}
    return of_pairs(results | {"deployed": deployed})


def measure(overrides: dict[str, Any], split: str) -> dict[str, Figures]:
    settings, inputs = check_settings(load_config("recommended", overrides)), InputCache()
    with tempfile.TemporaryDirectory() as scratch:
        start = time.perf_counter()
        train_and_refit(settings, as_path(scratch), inputs, None)
        print(f"Audit, training and refit: {time.perf_counter() - start:.0f} s", flush=True)
        ours = {"ours": None, "ours, at a half": 0.5}
        results = {k: evaluate_run(scratch, split=split, unseen_share=v) for k, v in ours.items()}
    dataset = inputs.dataset(settings)
    read = of_columns if dataset.labels.vocabulary.columns else of_pairs
    theirs = regressions(ModelSpec.plan(settings, dataset), dataset, split)
    return {name: read(found) for name, found in results.items()} | {"regressions": theirs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--features", required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--split", default="test")
    arguments, overrides = split_overrides(sys.argv[1:])
    options = parser.parse_args(arguments)
    hide_progress()
    given = {"data.root": options.data, "data.features": options.features, **overrides}
    found: dict[Any, dict[str, Figures]] = {
        seed: measure(given | {"seed": seed, "data.split_seed": seed}, options.split)
        for seed in options.seeds
    }
    found["mean"] = {
        name: {key: fmean(one[name][key] for one in found.values()) for key in figures}
        for name, figures in found[options.seeds[0]].items()
    }
    rows = [
        {"Seed": seed, "Model": name} | {key: f"{value:.1f}" for key, value in figures.items()}
        for seed, models in found.items()
        for name, figures in models.items()
    ]
    print_table(f"The {options.split} split, in percent", rows)


if __name__ == "__main__":
    main()
