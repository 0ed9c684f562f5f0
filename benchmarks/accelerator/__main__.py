"""Times one GPU or TPU, beside PyTorch and the device's peak. It needs no network or data."""

import argparse
import importlib.metadata
import importlib.util
import json
import math
import os
import pathlib
import signal
import sys
import tempfile
from collections.abc import Mapping, Sequence
from time import monotonic
from typing import Any

from benchmarks.accelerator.inputs import FULL, QUICK, Inputs
from benchmarks.accelerator.isolation import PROCESSES, Outcome, call_isolated
from benchmarks.accelerator.rows import OURS, THEIRS, Cell, Row, all_rows
from benchmarks.accelerator.table import make_records, print_records

_SECONDS_TO_START, _SECONDS_TO_END = 60, 20
_QUICK_TITLE = "With --quick the networks and the data are tiny, so these figures mean nothing."


def measure(
    rows: Sequence[Row], inputs: Inputs, options: argparse.Namespace, deadline: float
) -> list[Outcome]:
    """Runs the cells in turn, and writes the JSON again after each, so that a kill loses little."""

    def call(
        function: str, *arguments: object, seconds: float = _SECONDS_TO_START, xla_flags: str = ""
    ) -> Outcome:
        flags = {"XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} {xla_flags}".strip()}
        return call_isolated(function, arguments, flags, min(seconds, deadline - monotonic()))

    def require(function: str, *arguments: object) -> Any:
        if (outcome := call(function, *arguments)).status != "ok":
            sys.exit(f"error: The benchmark could not start: {outcome.note}.")
        return outcome.value

    machine = require(f"{OURS}:machine")
    print(*machine["description"], f"Driver: {machine['driver'] or 'none'}", sep="\n", flush=True)
    if machine["platform"] == "cpu" and not options.quick:
        sys.exit("error: JAX found no GPU or TPU. Install the extra cuda or tpu, or add --quick.")
    require("benchmarks.accelerator.inputs:write_inputs", inputs)
    why_no_pytorch = "PyTorch is not installed"
    if importlib.util.find_spec("torch"):
        _, platform, why_no_pytorch = call(f"{THEIRS}:platform")
        if platform and platform != machine["platform"]:
            why_no_pytorch = f"PyTorch runs on the {platform}, and JAX on the {machine['platform']}"

    names = {cell: f"{r.name}: {column}" for r in rows[::-1] for column, cell in r.cells.items()}
    outcomes = {
        cell: Outcome("stopped", note="it was not reached")
        for row in rows
        for cell in row.cells.values()
    }
    for cell in outcomes:
        if reason := _why_skipped(cell, machine, why_no_pytorch):
            outcomes[cell] = Outcome("skipped", note=reason)
        else:
            began, function = monotonic(), f"{cell.module}:{cell.function}"
            outcomes[cell] = outcome = call(
                function, inputs, *cell.arguments, seconds=cell.seconds, xla_flags=cell.xla_flags
            )
            elapsed = monotonic() - began
            print(f"{names[cell]}: {outcome.status}, in {elapsed:.0f} s", file=sys.stderr)
        records = make_records(rows, outcomes)
        report = {"machine": machine, "quick": options.quick, "rows": records}
        options.output.write_text(json.dumps(report, indent=1) + "\n")
    print_records(_QUICK_TITLE if options.quick else machine["card"], records)
    return list(outcomes.values())


def _why_skipped(cell: Cell, machine: Mapping[str, Any], why_no_pytorch: str) -> str:
    if cell.module == THEIRS and why_no_pytorch:
        return why_no_pytorch
    if cell.needs_gpu and machine["platform"] != "gpu":
        return "it needs a GPU"
    return machine["why_no_bfloat16"] if cell.in_bfloat16 else ""


def _prepare_processes(scratch: pathlib.Path, is_quick: bool) -> None:
    """Sets up what the cells inherit, so it must come before the first one."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # The running cell is then killed too.
    PROCESSES.set_forkserver_preload([OURS])
    # PyTorch takes one card, so the project gets that one alone.
    card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    os.environ["CUDA_VISIBLE_DEVICES"] = "" if os.environ.get("JAX_PLATFORMS") == "cpu" else card
    os.environ |= {"XDG_CACHE_HOME": str(scratch / "cache"), "HF_HUB_OFFLINE": "1"}
    # A cell need not compile what an earlier one has, but nothing comes from an earlier command.
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(scratch / "compiled")
    if is_quick:  # Nearly all of its time is compiling.
        os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
        if importlib.metadata.version("jaxlib").startswith("0.10."):  # Others may lack it.
            os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")


def main() -> None:
    began = monotonic()
    parser = argparse.ArgumentParser("python -m benchmarks.accelerator", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny work, which a CPU can do")
    parser.add_argument("--rows", nargs="+", default=[""], help="those with one of these words")
    parser.add_argument("--seconds", type=float, default=480, help="for all; default: %(default)s")
    parser.add_argument(
        "--output", type=pathlib.Path, default="runs/accelerator.json", help="default: %(default)s"
    )
    options, every = parser.parse_args(), all_rows()
    for word in options.rows:
        if not any(word.lower() in row.name.lower() for row in every):
            parser.error(f"No row has {word!r}. They are: {'; '.join(row.name for row in every)}.")
    if not _SECONDS_TO_END < options.seconds < math.inf:
        parser.error(f"--seconds must be above the {_SECONDS_TO_END} that are kept for ending.")
    try:
        options.output.parent.mkdir(parents=True, exist_ok=True)
        options.output.open("a").close()
    except OSError as error:
        parser.error(f"{options.output} cannot be written: {error.strerror}.")
    words = ["matrix product", *map(str.lower, options.rows)]  # Every row needs the peaks.
    rows = [row for row in every if any(word in row.name.lower() for word in words)]

    with tempfile.TemporaryDirectory() as scratch:
        inputs = Inputs(pathlib.Path(scratch), QUICK if options.quick else FULL)
        _prepare_processes(inputs.folder, options.quick)
        outcomes = measure(rows, inputs, options, began + options.seconds - _SECONDS_TO_END)
    print(f"It took {monotonic() - began:.0f} s, and wrote {options.output}.")
    sys.exit(any(outcome.status in ("failed", "stopped") for outcome in outcomes))


if __name__ == "__main__":
    main()
