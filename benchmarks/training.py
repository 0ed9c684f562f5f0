"""An epoch of the project beside four in PyTorch: plain and factored, eager and compiled."""

import argparse
import itertools
import os
import tempfile
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import pytorch
from benchmarks.cases import Case, product
from benchmarks.pytorch import DEVICE
from benchmarks.pytorch.training import Loop, loss_and_gradient_norm
from benchmarks.timing import alternate, print_table
from hidc_tce_jax.methods.contract import Batch

CASES = (
    "hidc:ut_zappos",
    "hidc:mit_states",
    "tce:ut_zappos",
    "tce:mit_states",
    "attr_as_op:ut_zappos",
    "attr_as_op:mit_states",
)
_OURS = "this project"
_TOLERANCE = 1e-4


def product_peak(size: int) -> float:
    """Returns the most float32 FLOP/s that either framework reaches on square matrices."""
    contenders = {"jax": product(size, "float32"), "torch": pytorch.product(size, "float32")}
    return 2 * size**3 / min(min(timing.rounds) for timing in alternate(contenders, 10).values())


def compare(case: Case, form: str) -> tuple[float, float]:
    """Returns the larger relative error of loss and gradient norm, and an example's FLOPs."""
    task, size = case.problem.task, case.settings.train.batch_size
    rows = jnp.asarray(case.problem.seen_rows[:size])
    a, o = jnp.asarray(task.seen_pairs)[rows].T
    batch = Batch(jnp.asarray(case.problem.features[:size]), a, o, rows, jnp.ones(size, bool))
    draws = case.model.bind(case.weights).sampler(task)(jax.random.key(1), batch)

    def loss(params: Any) -> jax.Array:
        terms = case.model.bind(case.weights._replace(params=params)).loss(batch, draws).terms
        return jnp.stack([term.mean() for term in terms.values()]).sum()

    with jax.default_matmul_precision("highest"):
        value, gradients = jax.jit(jax.value_and_grad(loss))(case.weights.params)
    norm = np.sqrt(sum(np.sum(np.float64(g) ** 2) for g in jax.tree.leaves(gradients)))
    with FlopCounterMode(display=False) as counter:
        inputs = map(np.asarray, (*batch[:3], *draws))
        theirs = loss_and_gradient_norm(case.baseline(form), *inputs)
    error = float(np.abs(np.divide(theirs, [value, norm]) - 1).max())
    if not error < _TOLERANCE:
        raise SystemExit(f"The {form} baseline gives {theirs}, the project {value}, {norm}.")
    return error, counter.get_total_flops() / size


def measure(name: str, rounds: int, seeds: int, peak: float) -> None:
    case = Case(name, seeds)
    checks = {form: compare(case, form) for form in ("Plain", "Factored")}
    contenders = {_OURS: case.epochs()}
    operations = {_OURS: checks["Factored"][1]}
    torch.compiler.reset()
    for form, mode in itertools.product(checks, ("eager", "torch.compile")):
        label, model = f"{form.lower()}, {mode}", case.baseline(form)
        contenders[label] = Loop(model, case.settings, case.problem, is_compiled=mode != "eager")
        operations[label] = checks[form][1]
    timings, images = alternate(contenders, rounds), len(case.problem.features)
    each = {label: t.median / (seeds if label == _OURS else 1) for label, t in timings.items()}
    print_table(
        f"{name}: loss and gradient norm agree within {max(e for e, _ in checks.values()):.0e}",
        [
            {
                "Contender": label,
                "Epoch, s": timing,
                "Time a seed, relative": f"{each[label] / each[_OURS]:.2f}",
                "Compiling, s": f"{timing.start_up:.1f}",
                "GFLOP an epoch": f"{operations[label] * images / 1e9:.1f}",
                "Share of peak": f"{operations[label] * images / each[label] / peak:.0%}",
            }
            for label, timing in timings.items()
        ],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--rounds", type=int, help="default: 5, but 3 for AttrAsOp")
    parser.add_argument("--seeds", type=int, default=1, help="that the project trains at once")
    options = parser.parse_args()
    if (DEVICE.type == "cuda") != (jax.default_backend() == "gpu"):
        print(f"Not like for like: JAX runs on {jax.default_backend()}, PyTorch on {DEVICE}.")
    peak = product_peak(2560 if DEVICE.type == "cpu" else 8192)
    print(f"\nMatrix-product peak: {peak / 1e9:.0f} GFLOP/s")
    with tempfile.TemporaryDirectory() as empty:  # Both sides compile from nothing.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = empty
        jax.config.update("jax_enable_compilation_cache", False)
        for name in options.cases:
            rounds = options.rounds or (3 if name.startswith("attr_as_op") else 5)
            measure(name, rounds, options.seeds, peak)


if __name__ == "__main__":
    main()
