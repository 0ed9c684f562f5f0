"""Changes some labels at random, and counts them among as many of the first suspects.

python -m benchmarks.suspects DATA --features=STORE
"""

import argparse
import csv
import random
import tempfile

from benchmarks.timing import print_table
from feature_extraction.common.progress import hide_progress
from hidc_tce_jax.data.sources import read_labels
from hidc_tce_jax.reporting.review import review_labels
from hidc_tce_jax.settings import DataSettings


def measure(data: str, features: str, fraction: float, seed: int) -> float:
    """Returns the fraction of the changed rows that is found. Each has one wrong value."""
    audited, draw = read_labels(DataSettings(root=data), []), random.Random(seed)
    columns = audited.labels.vocabulary.columns
    rows = {row.image: list(row.labels) for row in audited.rows}
    changed = draw.sample(sorted(rows), round(fraction * len(rows)))
    for image in changed:
        column = draw.randrange(2)
        others = [value for value in columns[column].values if value != rows[image][column]]
        rows[image][column] = draw.choice(others)
    with tempfile.NamedTemporaryFile("w", suffix=".csv", newline="", encoding="utf-8") as file:
        table = ((image, *labels) for image, labels in rows.items())
        csv.writer(file).writerows([("image", "attribute", "object"), *table])
        file.flush()
        given = {"data.root": file.name, "data.images": audited.images, "data.features": features}
        suspects = review_labels(given, "", "")["suspects"]
    first = list(dict.fromkeys(suspect["image"] for suspect in suspects))[: len(changed)]
    return len(set(first) & set(changed)) / len(changed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--features", required=True)
    parser.add_argument("--share", type=float, default=0.05)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    hide_progress()
    recalls = {s: measure(options.data, options.features, options.share, s) for s in options.seeds}
    rows = [{"Seed": seed, "Changed": f"{100 * recall:.1f}"} for seed, recall in recalls.items()]
    print_table("Changed rows among the first suspects, in percent", rows)


if __name__ == "__main__":
    main()
