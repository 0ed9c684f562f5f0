"""What bfloat16 does to accuracy: the recommended model on a store of each dtype.

python -m benchmarks.dtype DATA FLOAT32_STORE BFLOAT16_STORE [--config.KEY=VALUE ...]

It prints each model's validation AUC, and for how many validation photos it gives the same best
pair from the features of both stores. Make them with `hidc-tce extract --view=whole --dtype=...`.
"""

import argparse
import sys
import tempfile

import numpy as np

from benchmarks.timing import print_table
from feature_extraction.common.command import split_overrides
from feature_extraction.common.progress import hide_progress
from hidc_tce_jax import load_config, train_and_evaluate
from hidc_tce_jax.runs.run import Run


def main() -> None:
    arguments, overrides = split_overrides(sys.argv)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("stores", nargs=2)
    parser.add_argument("--config", default="recommended:ut_zappos")
    options = parser.parse_args(arguments[1:])
    hide_progress()
    with tempfile.TemporaryDirectory() as scratch:
        runs, rows = [], []
        for number, store in enumerate(options.stores):
            changes = {"num_seeds": 5, "data.root": options.data, "data.features": store}
            config, workdir = (
                load_config(options.config, changes | overrides),
                f"{scratch}/{number}",
            )
            metrics = train_and_evaluate(config, workdir)
            assert metrics, "The data has no validation set."
            aucs = [seed["standard"]["auc"] for seed in metrics["seeds"]]
            runs.append(Run.open(workdir))
            rows.append({"Trained on": store, "Validation AUC": mean_and_range(aucs)})
        features = [run.held_out("val").features for run in runs]
        for run, row in zip(runs, rows, strict=True):
            same = []
            for predictor in map(run.predictor, range(len(run.seeds))):
                first, second = (predictor.answers(x).cells for x in features)
                same.append(100 * (first == second).all(axis=1).mean())
            row["Same best pair from both stores, %"] = mean_and_range(same)
    print_table(f"{len(features[0])} validation photos; the mean and range of the seeds", rows)


def mean_and_range(values: list[float]) -> str:
    return f"{np.mean(values):.2f} ({min(values):.2f} to {max(values):.2f})"


if __name__ == "__main__":
    main()
