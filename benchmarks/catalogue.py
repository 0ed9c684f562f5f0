"""Default training and default answers on rows that the table lacked, beside logistic regressions.

python -m benchmarks.catalogue DATA --features=STORE [--hidden=0.2] [--config.data.KEY=VALUE ...]

A share of the first two columns' pairs is taken out of the table wholly, and so is a fifth of the
other groups. The rest gets `Model.fit`, and what was taken out gets `Model.evaluate`.
"""

import argparse
import csv
import pathlib
import sys
import tempfile
import time
from typing import Any

import numpy as np
from jaxtyping import Bool, Int
from sklearn.preprocessing import StandardScaler

from benchmarks.timing import print_table
from feature_extraction import load_features
from feature_extraction.common.command import split_overrides
from feature_extraction.common.progress import hide_progress
from hidc_tce_jax import Model, load_config
from hidc_tce_jax.arrays import softmax
from hidc_tce_jax.data.dataset import Dataset, load_dataset
from hidc_tce_jax.data.labels import BLANK, Column, kinds_of
from hidc_tce_jax.evaluation.answers import Answers
from hidc_tce_jax.evaluation.columns import column_metrics
from hidc_tce_jax.evaluation.results import in_percent
from hidc_tce_jax.methods import check_settings
from hidc_tce_jax.regression import fit_regressions

Rows = dict[str, Bool[np.ndarray, " rows"]]
Figures = dict[str, float]


def take_out(
    pairs: Int[np.ndarray, "rows 2"], groups: Int[np.ndarray, " rows"], share: float, seed: int
) -> Rows:
    """Returns the rows to `train` on, other `kept` rows of their pairs, and the `hidden` pairs'."""
    random = np.random.RandomState(seed)
    distinct, numbers = np.unique(pairs, axis=0, return_inverse=True)
    is_hidden, numbers = np.zeros(len(distinct), bool), numbers.ravel()
    for number in random.permutation(np.flatnonzero((distinct != BLANK).all(axis=1))):
        keeps_both_values = ((distinct[~is_hidden] == distinct[number]).sum(axis=0) > 1).all()
        is_hidden[number] = keeps_both_values and is_hidden.sum() < round(share * len(distinct))
    is_out = random.rand(groups.max() + 1) < 0.2
    is_out[groups[is_hidden[numbers]]] = True
    train, hidden = ~is_out[groups], is_hidden[numbers]
    return {"train": train, "kept": ~train & ~hidden, "hidden": hidden}


def write_tables(dataset: Dataset, rows: Rows, folder: pathlib.Path) -> None:
    files, labels = dataset.labels.files(), dataset.labels.ids().tolist()
    columns, groups = dataset.labels.vocabulary.columns, dataset.groups_of(files)
    for name, chosen in rows.items():
        with open(folder / f"{name}.csv", "w", newline="", encoding="utf-8") as file:
            table = csv.writer(file)
            table.writerow(["image", *(column.name for column in columns), "group"])
            for row in np.flatnonzero(chosen):
                cells = map(";".join, map(Column.words, columns, labels[row]))
                table.writerow([files[row], *cells, groups[row]])


def regress(dataset: Dataset, rows: Rows) -> dict[str, Any]:
    """Returns the figures of each column's likeliest cell, by the name of the rows."""
    columns, labels, train = (
        dataset.labels.vocabulary.columns,
        dataset.labels.ids(),
        rows["train"],
    )
    features = np.concatenate(list(dataset.features.values()))
    features = StandardScaler().fit(features[train]).transform(features)
    groups = np.array(dataset.groups_of(dataset.labels.files()))[train].tolist()
    sizes, results = [len(column.cells) for column in columns], {}
    fitted = fit_regressions(features[train], labels[train], sizes, groups)
    for name in [name for name in ("kept", "hidden") if rows[name].any()]:
        logits = features[rows[name]] @ fitted["kernel"] + fitted["offsets"]
        tables = [softmax(part)[0] for part in np.split(logits, np.cumsum(sizes)[:-1], axis=1)]
        cells = np.column_stack([table.argmax(axis=1) for table in tables])
        by_value = list(map(Column.by_value, columns, tables))
        values = np.column_stack([table.argmax(axis=1) for table in by_value])
        whole = np.prod([table.max(axis=1) for table in tables], axis=0)
        probabilities = np.column_stack([whole, *(table.max(axis=1) for table in by_value)])
        answers, truth = (
            Answers(cells, np.log(whole), values, cells, probabilities),
            labels[rows[name]],
        )
        kinds = kinds_of(truth, labels[train])
        results[name] = in_percent(column_metrics(columns, answers, truth, kinds))
    return results


def figures_of(results: dict[str, Any]) -> Figures:
    figures = {"seen rows": results["kept"]["deployed"]["seen"]}
    for name, result in results.items():
        figures[name] = result["deployed"]["accuracy"]
        figures |= {f"{name} {title}": c["accuracy"] for title, c in result["columns"].items()}
        figures[f"{name} ECE"] = result["deployed"]["ece"]
    accepted = [result["accepted"] for result in results.values() if "accepted" in result]
    # The second batch has as many images of hidden pairs as of kept ones.
    for name, count in (("kept", 1), ("half", 2)):
        if len(accepted) >= count:
            coverage = sum(part["coverage"] for part in accepted[:count])
            right = sum(part["coverage"] * (part["precision"] or 0) for part in accepted[:count])
            figures[f"{name} accepted"] = coverage / count
            figures[f"{name} precision"] = right / coverage if coverage else np.nan
    return figures


def measure(
    options: argparse.Namespace, dataset: Dataset, seed: int, folder: pathlib.Path
) -> dict[str, Figures]:
    groups = np.unique(dataset.groups_of(dataset.labels.files()), return_inverse=True)[1]
    rows = take_out(dataset.labels.ids()[:, :2], groups, options.hidden, seed)
    write_tables(dataset, rows, folder)
    overrides = {"data.images": dataset.images, "data.features": options.features}
    overrides |= {"seed": seed, "data.split_seed": seed}
    titles = list(dataset.labels.vocabulary.titles)
    start = time.perf_counter()
    model = Model(options.config, overrides).fit(
        folder / "train.csv", columns=titles, separator=";"
    )
    seconds = time.perf_counter() - start
    ours = figures_of(
        {
            name: model.evaluate(folder / f"{name}.csv", precision=options.precision)
            for name in ("kept", "hidden")
            if rows[name].any()
        }
    )
    if options.strangers:
        strangers = load_features(options.strangers, array="all").features
        ours["strangers familiar"] = 100 * model._loaded.predictor().is_familiar(strangers).mean()
    return {
        options.config: ours | {"seconds": seconds},
        "regressions": figures_of(regress(dataset, rows)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--features", required=True)
    parser.add_argument("--config", default="recommended")
    parser.add_argument("--hidden", type=float, default=0.2, help="the share of the pairs")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--precision", type=float, default=0.9)
    parser.add_argument("--strangers", help="a store of photos of something else")
    arguments, overrides = split_overrides(sys.argv[1:])
    options = parser.parse_args(arguments)
    hide_progress()
    overrides |= {"data.root": options.data, "data.features": options.features}
    dataset = load_dataset(check_settings(load_config("recommended", overrides)).data, False)
    by_seed = []
    for seed in options.seeds:
        with tempfile.TemporaryDirectory() as scratch:
            by_seed.append(measure(options, dataset, seed, pathlib.Path(scratch)))
    for name, first in by_seed[0].items():
        table = []
        for key in first:
            values = np.array([figures[name][key] for figures in by_seed], float)
            known = values[~np.isnan(values)]
            mean = f"{known.mean():.1f}" if len(known) else "none"
            table.append(
                {"Figure": key, "Mean": mean, "By seed": " ".join(f"{x:.1f}" for x in values)}
            )
        print_table(f"{name}, in percent", table)


if __name__ == "__main__":
    main()
