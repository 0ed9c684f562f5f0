"""Default training and default answers on a random fifth of a table, beside logistic regressions.

python -m benchmarks.deployment DATA --features=STORE [--group_column=NAME] [--strangers=STORE]
"""

import argparse
import csv
import pathlib
import tempfile
from statistics import fmean

import numpy as np
from jaxtyping import Float, Int
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, GroupShuffleSplit
from sklearn.preprocessing import StandardScaler

from benchmarks.timing import print_table
from feature_extraction import load_features
from feature_extraction.common.progress import hide_progress
from hidc_tce_jax import Model
from hidc_tce_jax.data.dataset import Dataset, load_dataset
from hidc_tce_jax.evaluation.deployed import reliability
from hidc_tce_jax.model.opening import open_model
from hidc_tce_jax.scoring.predictor import accepted
from hidc_tce_jax.settings import DataSettings

_STRENGTHS = {"C": [0.001, 0.003, 0.01, 0.03, 0.1, 0.3]}


def regress(
    features: Float[np.ndarray, "n size"],
    labels: Int[np.ndarray, " n"],
    groups: list[str],
    new: Float[np.ndarray, "m size"],
) -> Int[np.ndarray, " m"]:
    """C is chosen on a fifth of the groups, and then every row is fitted."""
    scaler = StandardScaler().fit(features)
    fifth = GroupShuffleSplit(1, test_size=0.2, random_state=0)
    search = GridSearchCV(LogisticRegression(max_iter=500, tol=1e-3), _STRENGTHS, cv=fifth)
    search.fit(scaler.transform(features), labels, groups=groups)
    return search.predict(scaler.transform(new))


def measure(
    options: argparse.Namespace, dataset: Dataset, seed: int, scratch: pathlib.Path
) -> dict[str, float]:
    files, words = dataset.labels.files(), dataset.labels.vocabulary
    features = np.concatenate(list(dataset.features.values()))
    labels = np.concatenate([split.labels for split in dataset.labels.splits.values()])
    names = [(words.attributes[a], words.objects[o]) for a, o in labels]
    groups = [dataset.groups.get(file, file) for file in files]
    kept, new = next(
        GroupShuffleSplit(1, test_size=0.2, random_state=seed).split(files, None, groups)
    )
    with open(scratch / "table.csv", "w", newline="", encoding="utf-8") as file:
        rows = ((files[row], *names[row], groups[row]) for row in kept)
        csv.writer(file).writerows([("image", "attribute", "object", "group"), *rows])
    changes = {"data.images": dataset.images, "data.features": options.features, "seed": seed}
    changes |= {"data.group_column": "group", "data.split_seed": seed}
    Model("recommended", changes).fit(scratch / "table.csv", workdir=scratch / "run")

    # What `predict` does, from the stored features on.
    predictor = open_model(scratch / "run").predictor("listed", None, None)
    known = predictor.fitted.spec.vocabulary
    answers = predictor.answers(predictor.score_chunks(features[new]))
    said = [(known.attributes[a], known.objects[o]) for a, o in answers.pairs]
    right = (np.array(said) == np.array(names)[new]).all(axis=1)
    thresholds = predictor.thresholds(options.precision)
    marks = accepted(answers, thresholds, predictor.calibration.is_familiar(features[new]))[:, 0]
    theirs = [
        regress(features[kept], column[kept], [groups[row] for row in kept], features[new])
        for column in labels.T
    ]
    figures = {
        "Right": right.mean(),
        "Regressions": (np.transpose(theirs) == labels[new]).all(axis=1).mean(),
        "ECE": reliability(answers.probabilities[:, 0], right).error,
        "Expected": thresholds[0].coverage,
        "Accepted": marks.mean(),
        "Precision": right[marks].mean() if marks.any() else np.nan,
    }
    if options.strangers:
        others = load_features(options.strangers, array="all")
        strangers = others.features[[options.matching in name for name in others.files]]
        answers = predictor.answers(predictor.score_chunks(strangers))
        for name, is_familiar in {
            "Strangers accepted": predictor.calibration.is_familiar(strangers),
            "By probability alone": np.ones(len(strangers), bool),
        }.items():
            figures[name] = accepted(answers, thresholds, is_familiar).any(axis=1).mean()
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--features", required=True)
    parser.add_argument("--group_column", default="")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--precision", type=float, default=0.95)
    parser.add_argument("--strangers", help="a store of something else; any accepted part counts")
    parser.add_argument("--matching", default="", help="only strangers with this in their path")
    options = parser.parse_args()
    hide_progress()
    data = {
        "root": options.data,
        "features": options.features,
        "group_column": options.group_column,
    }
    dataset, rows = load_dataset(DataSettings(**data, arrays="all"), False), {}
    for seed in options.seeds:
        with tempfile.TemporaryDirectory() as scratch:
            rows[seed] = measure(options, dataset, seed, pathlib.Path(scratch))
    rows["mean"] = {key: fmean(row[key] for row in rows.values()) for key in rows[seed]}
    print_table(
        f"Pairs, in percent, with a wanted precision of {options.precision}",
        [
            {"Seed": name} | {k: f"{100 * v:.1f}" for k, v in row.items()}
            for name, row in rows.items()
        ],
    )


if __name__ == "__main__":
    main()
