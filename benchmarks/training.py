"""An epoch of the project beside four in PyTorch: plain and factored, eager and compiled."""

import argparse
import importlib
import itertools
import os
import tempfile
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.problems import SIZES, Problem, make_problem
from benchmarks.pytorch import DEVICE
from benchmarks.pytorch.training import Baseline, Loop, loss_and_gradient_norm
from benchmarks.timing import alternate, print_table
from hidc_tce_jax import load_config
from hidc_tce_jax.methods import check_settings, method_of
from hidc_tce_jax.methods.contract import Batch
from hidc_tce_jax.scoring.scorer import Scorer, Weights
from hidc_tce_jax.settings import RunSettings
from hidc_tce_jax.training.trainer import TrainData, Trainer

CASES = (
    "hidc:ut_zappos",
    "hidc:mit_states",
    "tce:ut_zappos",
    "tce:mit_states",
    "attr_as_op:ut_zappos",
    "attr_as_op:mit_states",
)
# The PyTorch baselines have one form of each model: the papers' widths, and one drawn negative.
_MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "hidc": ("mit_states", {"model.cls_weight": 1.0}),
    "tce": (
        "custom,paper",
        {
            "model.image_activation": "relu",
            "model.translation_activation": "none",
            "model.reconstruction": "mean_square",
        },
    ),
}
_OURS = "this project"
_TOLERANCE = 1e-4


def product_peak(size: int) -> float:
    """Returns the most float32 FLOP/s that either framework reaches on square matrices."""
    ours, theirs = jnp.ones((size, size)), torch.ones(size, size, device=DEVICE)
    contenders: dict[str, Callable[[], object]] = {
        "jax": lambda: jnp.matmul(ours, ours, precision="highest").block_until_ready(),
        "torch": lambda: (theirs @ theirs)[0, 0].item(),
    }
    return 2 * size**3 / min(min(timing.rounds) for timing in alternate(contenders, 10).values())


class Case:
    def __init__(self, name: str, seeds: int = 1) -> None:
        method, preset = name.split(":")
        model, changes = _MODELS.get(method, (preset, {}))
        config = load_config(f"configs/{method}.py:{model}", {"num_seeds": seeds, **changes})
        self.settings: RunSettings = check_settings(config)
        self.problem: Problem = make_problem(SIZES[preset])
        self.model = Scorer.create(self.settings, self.problem.task)
        self.weights: Weights = jax.jit(self.model.initial_weights)(jax.random.key(0))
        self._baselines = importlib.import_module(f"benchmarks.pytorch.{method}")

    def baseline(self, form: str) -> Baseline:
        model_settings = method_of(self.settings)[1]
        return getattr(self._baselines, form)(
            model_settings, self.problem.task, self.weights.params
        )

    def compare(self, form: str) -> tuple[float, float]:
        """Returns the larger relative error of loss and gradient norm, and an example's FLOPs."""
        task, size = self.problem.task, self.settings.train.batch_size
        rows = jnp.asarray(self.problem.seen_rows[:size])
        a, o = jnp.asarray(task.seen_pairs)[rows].T
        batch = Batch(jnp.asarray(self.problem.features[:size]), a, o, rows, jnp.ones(size, bool))
        draws = self.model.bind(self.weights).sampler(task)(jax.random.key(1), batch)

        def loss(params: Any) -> jax.Array:
            terms = self.model.bind(self.weights._replace(params=params)).loss(batch, draws).terms
            return jnp.stack([term.mean() for term in terms.values()]).sum()

        with jax.default_matmul_precision("highest"):
            value, gradients = jax.jit(jax.value_and_grad(loss))(self.weights.params)
        norm = np.sqrt(sum(np.sum(np.float64(g) ** 2) for g in jax.tree.leaves(gradients)))
        with FlopCounterMode(display=False) as counter:
            inputs = map(np.asarray, (*batch[:3], *draws))
            theirs = loss_and_gradient_norm(self.baseline(form), *inputs)
        error = float(np.abs(np.divide(theirs, [value, norm]) - 1).max())
        if not error < _TOLERANCE:
            raise SystemExit(f"The {form} baseline gives {theirs}, the project {value}, {norm}.")
        return error, counter.get_total_flops() / size

    def epochs(self) -> Callable[[], None]:
        """Returns a function that trains one more epoch, as the training command does."""
        trainer, seeds = Trainer.create(self.model, self.settings), jnp.array(self.settings.seeds)
        data = TrainData(jnp.asarray(self.problem.features), jnp.asarray(self.problem.seen_rows))
        states, numbers = [trainer.start(seeds, {})], itertools.count()

        def epoch() -> None:
            first, count = jnp.int32(next(numbers)), jnp.int32(1)
            state, done, _ = trainer.run_epochs(states.pop(), seeds, first, count, data)
            if done != 1:
                raise SystemExit("The project's loss became non-finite.")
            states.append(state)

        return epoch


def measure(name: str, rounds: int, seeds: int, peak: float) -> None:
    case = Case(name, seeds)
    checks = {form: case.compare(form) for form in ("Plain", "Factored")}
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
