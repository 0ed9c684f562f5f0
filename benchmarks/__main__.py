"""Runs every benchmark, or the named ones, and prints Markdown tables.

python -m benchmarks [training] [extraction] [finetuning] [first_answer] [open_world] [scaling]
    [search] [compiling] [input_pipeline]

Each also runs by itself, with options: python -m benchmarks.training --help
python -m benchmarks.rehearsal, which needs lists of real names, runs only by itself.
"""

import importlib.util
import subprocess
import sys

_NEED_TORCH = ("training", "extraction", "finetuning", "first_answer")
_ALL = (*_NEED_TORCH, "open_world", "scaling", "search", "compiling", "input_pipeline")


def main(names: list[str]) -> None:
    if not set(names) <= set(_ALL):
        sys.exit(__doc__)
    if set(names) & set(_NEED_TORCH) and not importlib.util.find_spec("torch"):
        sys.exit("The comparison needs PyTorch: pip install '.[benchmark]'")
    # A process each, so that none holds another's memory or threads.
    for module in ("hidc_tce_jax.checking.machine", *(f"benchmarks.{name}" for name in names)):
        if status := subprocess.call([sys.executable, "-m", module]):
            sys.exit(status)


if __name__ == "__main__":
    main(sys.argv[1:] or list(_ALL))
