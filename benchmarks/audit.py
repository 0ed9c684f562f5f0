"""The time and memory of `hidc-tce dataset` on made-up tables of ten label columns.

python -m benchmarks.audit
"""

import argparse
import csv
import pathlib
import tempfile

import numpy as np

from benchmarks.commands import run
from benchmarks.timing import print_table

_VALUES = (4, 8, 12, 16, 20, 30, 50, 100, 200, 500)


def write_table(folder: pathlib.Path, rows: int) -> None:
    """Nearly every combination is new. A tenth of the cells are blank, and some have two values."""
    random, files, columns = np.random.default_rng(0), [f"{n}.jpg" for n in range(rows)], []
    for size in _VALUES:
        first, second = random.integers(size, size=(2, rows)).astype(str)
        kind = random.random(rows)
        cells = np.where(
            (kind > 0.8) & (size <= 20), np.char.add(np.char.add(first, ";"), second), first
        )
        columns.append(np.where(kind < 0.1, "", cells).tolist())
    with open(folder / "table.csv", "w", newline="") as file:
        header = "image", "group", *(f"c{size}" for size in _VALUES)
        csv.writer(file).writerows(
            [header, *zip(files, np.arange(rows) // 2, *columns, strict=True)]
        )
    np.savez(folder / "features.npz", features=np.ones((rows, 1), np.float32), files=files)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[50_000, 125_000, 250_000, 500_000])
    costs = []
    for rows in parser.parse_args().rows:
        with tempfile.TemporaryDirectory() as folder:
            write_table(pathlib.Path(folder), rows)
            flags = "--separator=;", "--columns=" + ",".join(f"c{size}" for size in _VALUES)
            data = f"{folder}/table.csv", f"--features={folder}/features.npz"
            cost = run(pathlib.Path(folder), "hidc_tce_jax.dataset", *data, *flags)
        costs.append(
            {"Rows": rows, "Seconds": f"{cost.seconds:.1f}", "GB": f"{cost.gigabytes:.2f}"}
        )
    print_table("The audit and the split, with features in place of images", costs)


if __name__ == "__main__":
    main()
