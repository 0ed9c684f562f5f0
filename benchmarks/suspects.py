"""Changes some labels at random, and counts them among as many of the first suspects.

The baseline is a logistic regression for each column, cross-validated in five folds. It
orders the rows by the probability of their least likely label.

python -m benchmarks.suspects DATA --features=STORE
"""

import argparse
import csv
import dataclasses
import random
import tempfile

import numpy as np
from scipy.special import softmax

from benchmarks.timing import print_table
from feature_extraction.common.progress import hide_progress
from hidc_tce_jax.data.dataset import load_dataset
from hidc_tce_jax.data.folds import folds_of_groups
from hidc_tce_jax.data.image_features import open_features
from hidc_tce_jax.data.sources import read_labels
from hidc_tce_jax.regression import fit_regressions
from hidc_tce_jax.reporting.review import review_labels
from hidc_tce_jax.settings import DataSettings

_FOLDS = 5
# This C found the most on other seeds. One that is tuned for accuracy finds far fewer.
_COST = 0.003


def by_regression(settings: DataSettings, cost: float) -> list[str]:
    """Returns the images, with the most suspect first."""
    dataset = load_dataset(settings, with_word_vectors=False)
    files, labels, features = dataset.labels.files(), dataset.labels.ids(), dataset.all_features()
    features = (features - features.mean(axis=0)) / (features.std(axis=0) + 1e-6)
    sizes = [len(column.values) for column in dataset.labels.vocabulary.columns]
    groups, lowest = np.array(dataset.groups_of(files)), np.ones(len(files))
    for held in folds_of_groups(groups.tolist(), _FOLDS, 0) == np.arange(_FOLDS)[:, None]:
        fit = fit_regressions(features[~held], labels[~held], sizes, groups[~held].tolist(), cost)
        logits = np.split(features[held] @ fit["kernel"] + fit["offsets"], sizes[:1], axis=1)
        for table, given in zip(logits, labels[held].T, strict=True):
            of_labels = softmax(table, axis=1)[np.arange(len(given)), given]
            lowest[held] = np.minimum(lowest[held], of_labels)
    return [files[row] for row in np.argsort(lowest)]


def measure(data: str, features: str, fraction: float, cost: float, seed: int) -> dict[str, int]:
    """Returns how many of the changed rows each list has. Each row has one wrong value."""
    settings = DataSettings(root=data, features=features, arrays="all")
    audited, draw = read_labels(settings, open_features(settings)), random.Random(seed)
    columns = audited.labels.vocabulary.columns
    rows = {row.image: list(row.labels) for row in audited.rows}
    changed = draw.sample(sorted(rows), round(fraction * len(rows)))
    for image in changed:
        column = draw.randrange(2)
        others = [value for value in columns[column].values if value != rows[image][column]]
        rows[image][column] = draw.choice(others)
    with tempfile.NamedTemporaryFile("w", suffix=".csv", newline="", encoding="utf-8") as file:
        # With one split, no time goes into looking for near copies.
        table = ((image, *labels, "train") for image, labels in rows.items())
        csv.writer(file).writerows([("image", "attribute", "object", "split"), *table])
        file.flush()
        settings = dataclasses.replace(settings, root=file.name, images=str(audited.images))
        given = {f"data.{key}": getattr(settings, key) for key in ("root", "images", "features")}
        found = review_labels(given, "", "")
        theirs = by_regression(settings, cost)
    ours = list(dict.fromkeys(suspect["image"] for suspect in found["suspects"]))
    return {
        "Changed": len(changed),
        "Among our first": len(set(ours[: len(changed)]) & set(changed)),
        "Among the regression's first": len(set(theirs[: len(changed)]) & set(changed)),
        "Listed": len(ours),
        "Among those": len(set(ours) & set(changed)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--features", required=True)
    parser.add_argument("--share", type=float, default=0.03)
    parser.add_argument("--cost", type=float, default=_COST, help="The regression's C.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    hide_progress()
    task = options.data, options.features, options.share, options.cost
    rows = [{"Seed": seed} | measure(*task, seed) for seed in options.seeds]
    print_table("Changed rows among as many of the first suspects, and among all of them", rows)


if __name__ == "__main__":
    main()
