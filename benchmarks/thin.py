"""Writes a benchmark's natural split as a table, with a fraction of each pair's training images.

python -m benchmarks.thin --data=ut-zap50k --output=tenth.csv [--share=0.1]

The validation and test images all stay. The paths start from the benchmark's folder of images.
"""

import collections
import csv
import math

import numpy as np
from absl import flags

from feature_extraction.common.command import run_command
from feature_extraction.common.folders import as_path
from hidc_tce_jax.data.readers.benchmark import read_benchmark


def write_table(data: str, output: str, fraction: float) -> None:
    images, random = collections.defaultdict(list), np.random.RandomState(0)
    for row in read_benchmark(as_path(data), "natural").rows:
        images[*row.labels, row.split].append(row.image)
    with open(output, "x", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(["image", "attribute", "object", "split"])
        for labels, files in images.items():
            kept = math.ceil(fraction * len(files)) if labels[-1] == "train" else None
            table.writerows([name, *labels] for name in random.permutation(files)[:kept])


if __name__ == "__main__":
    _DATA = flags.DEFINE_string("data", None, "The benchmark folder.", required=True)
    _OUTPUT = flags.DEFINE_string("output", None, "A new CSV file.", required=True)
    _SHARE = flags.DEFINE_float("share", 0.1, "Rounded up, so that every pair stays.", 0, 1)
    run_command(lambda: write_table(_DATA.value, _OUTPUT.value, _SHARE.value))
