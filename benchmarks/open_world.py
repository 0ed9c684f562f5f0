"""Evaluates a run against every pair of the vocabulary, beside the bare score product."""

import argparse
import pathlib
import tempfile

import jax
import jax.numpy as jnp

from benchmarks import commands
from benchmarks.problems import SIZES, TEST_IMAGES, write_benchmark
from benchmarks.timing import alternate, print_table
from hidc_tce_jax import evaluate_run
from hidc_tce_jax.methods.tce import TCESettings

# Evaluation also scores the validation set, for the bias. It is kept small to keep that out.
_VALIDATION_IMAGES = 100


def bare_product(images: int, pairs: int, rows: int) -> None:
    """Images times pairs at TCE's size, `rows` at a time, with nothing done to the result."""
    left, right = jnp.ones((rows, TCESettings.size)), jnp.ones((TCESettings.size, pairs))
    scores = jnp.empty((rows, pairs))
    for _ in range(round(images / rows)):
        scores = _product(left, right, scores).block_until_ready()


@jax.jit(donate_argnums=2, keep_unused=True)
def _product(left: jax.Array, right: jax.Array, buffer: jax.Array) -> jax.Array:
    """Writes into `buffer`: fresh memory would cost the product a page fault for each page."""
    return jnp.matmul(left, right, precision="highest")


def measure(scratch: pathlib.Path, method: str, name: str, rounds: int) -> dict[str, object]:
    size, images = SIZES[name], TEST_IMAGES[name]
    pairs, workdir = size.attributes * size.objects, scratch / name / "run"
    small = size._replace(images=size.seen_pairs)
    keys = write_benchmark(scratch / name / "data", small, _VALIDATION_IMAGES, images)
    cache = scratch / "cache"
    commands.train(cache, f"configs/{method}.py:mit_states", workdir, {**keys, "train.epochs": 1})
    cost = commands.run(cache, "hidc_tce_jax.evaluate", f"--workdir={workdir}")
    row: dict[str, object] = {
        "Images x pairs": f"{images:,} x {pairs:,}",
        "Command, s": f"{cost.seconds:.1f}",
        "Peak memory, GB": f"{cost.gigabytes:.2f}",
    }
    if method != "tce":
        return row
    contenders = {
        "evaluate_run": lambda: evaluate_run(workdir),
        "product": lambda: bare_product(images, pairs, images // 13),
    }
    ours, bare = alternate(contenders, rounds).values()
    ratio = f"{ours.median / bare.median:.2f}"
    return row | {"evaluate_run, s": ours, "Bare product, s": bare, "Ratio": ratio}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--method", default="tce", help="only TCE is compared with the product")
    parser.add_argument("--sizes", nargs="+", choices=TEST_IMAGES, default=["mit_states", "c_gqa"])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        rows = [
            measure(pathlib.Path(scratch), options.method, name, options.rounds)
            for name in options.sizes
        ]
    print_table(f"Open-world evaluation of {options.method}", rows)


if __name__ == "__main__":
    main()
