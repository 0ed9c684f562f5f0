"""What each method costs on made-up features: its fit, an epoch, and the open world.

A few steps and a few images are timed, and scaled up to the benchmark's size.
"""

import argparse
import ast
import resource
import time
from collections.abc import Callable

import jax
import numpy as np

from benchmarks.cases import Case
from benchmarks.problems import SIZES, TEST_IMAGES
from benchmarks.timing import print_table
from hidc_tce_jax.evaluation.candidates import Candidates
from hidc_tce_jax.evaluation.summary import rows_per_chunk
from hidc_tce_jax.methods import method_of
from hidc_tce_jax.methods.contract import Examples


def cpu_seconds(work: Callable[[], object], calls: int = 2) -> float:
    """Returns the CPU time of the last call. The first compiles."""
    for _ in range(calls):
        start = time.process_time()
        work()
    return time.process_time() - start


def fit(name: str, options: argparse.Namespace) -> float:
    case = Case(name, changes=options.changes)
    task, rows = case.problem.task, case.problem.seen_rows
    # An SVM's work depends on how well the classes part, so each word shifts the features.
    # Like a ResNet's, they are not negative.
    a, o = task.seen_pairs[rows].T
    features = case.problem.features.copy()
    features[:, : task.word_size] += 0.3 * (task.attribute_vectors[a] + task.object_vectors[o])
    examples = Examples(features.clip(0), a, o, rows)
    method, settings = method_of(case.settings, task)
    return cpu_seconds(lambda: method.fit(settings, task, examples), calls=1)


def epoch(name: str, options: argparse.Namespace) -> float:
    batch = Case(name, images=1, changes=options.changes).settings.train.batch_size
    every = -(-SIZES[name.partition(":")[2]].images // batch)
    steps = min(options.steps, every)
    return (
        cpu_seconds(Case(name, images=steps * batch, changes=options.changes).epochs())
        * every
        / steps
    )


def open_world(name: str, options: argparse.Namespace) -> float:
    case = Case(name, images=options.images, changes=options.changes)
    task = case.problem.task
    pairs = np.indices((task.num_attributes, task.num_objects), np.int32).reshape(2, -1).T
    features = case.problem.features[: rows_per_chunk(options.images, len(pairs))]
    inputs = features, pairs[np.zeros(len(features), int)], Candidates(pairs, (len(pairs), 0, 0, 0))
    # The pairs are embedded once, however many images there are.
    once = cpu_seconds(lambda: jax.block_until_ready(case.model.embed_pairs(case.weights, pairs)))
    seconds = cpu_seconds(lambda: case.model.summarise(case.weights, *inputs, k=1))
    return once + max(seconds - once, 0) * TEST_IMAGES[name.partition(":")[2]] / len(features)


def main() -> None:
    parts = {part.__name__: part for part in (fit, epoch, open_world)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", metavar="METHOD:DATA", help=f"DATA is in {list(SIZES)}")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--steps", type=int, default=4, help="that are timed")
    parser.add_argument("--images", type=int, default=64, help="that are scored")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="config keys")
    options = parser.parse_args()
    options.changes = {k: ast.literal_eval(v) for k, v in (x.split("=") for x in options.set)}
    rows = [
        {"Case": name} | {p: f"{parts[p](name, options):.3g}" for p in options.parts}
        for name in options.cases
    ]
    print_table("CPU seconds", rows)
    print(f"\nPeak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB")


if __name__ == "__main__":
    main()
