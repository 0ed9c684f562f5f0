"""The rehearsal's costs, as Markdown."""

import json
import math
from collections.abc import Mapping, Sequence

from benchmarks.rehearsal.steps import Step
from feature_extraction.common.cores import usable_cores
from hidc_tce_jax.reporting.tables import as_markdown

_HEADER = ["Method", "Set-up", "Epoch", "Validation", "Ending", "Open world", "Peak, GB"]
_HEADER += ["Epochs", "Preset, hours"]


def describe(dataset: str, pixels: int, methods: Sequence[str], steps: Mapping[str, Step]) -> str:
    others = [["Step", "Seconds", "Peak, GB"]]
    for name, step in steps.items():
        if not name.startswith(("train-", "evaluate-")):
            seconds = step.fault or _number(step.seconds) + (", resumed" if step.is_resumed else "")
            others.append([name, seconds, f"{step.gigabytes:.1f}"])
    return (
        f"A rehearsal of {dataset} on drawn pictures of {pixels or 224} pixels. Times are CPU "
        f"seconds, summed over the cores, of which there were {usable_cores()}. "
        "One marked ≈ is scaled from the first test images.\n\n"
        f"{as_markdown([_HEADER, *(_row(method, steps) for method in methods)])}\n"
        + as_markdown(others)
    )


def _row(method: str, steps: Mapping[str, Step]) -> list[str]:
    training, evaluation = steps[f"train-{method}"], steps.get(f"evaluate-{method}")
    if training.fault:
        return [method, training.fault, *[""] * len(_HEADER[2:])]
    times = json.loads(training.printed)
    validations = math.ceil(times["epochs"] / times["validate_every"])
    total = times["set_up"] + times["epochs"] * times["epoch"] + times["ending"]
    total += validations * times["validation"]
    mark, open_world = "≈", f"≈{_number(times['open_world'])}"
    if evaluation:
        mark, open_world = "", evaluation.fault or _number(evaluation.seconds)
    return [
        method,
        *(_number(times[part]) for part in ("set_up", "epoch", "validation")),
        mark + _number(times["ending"]),
        open_world,
        f"{max(step.gigabytes for step in (training, evaluation) if step):.1f}",
        str(times["epochs"]),
        f"{total / 3600:.2f}",
    ]


def _number(seconds: float) -> str:
    return f"{seconds:.1f}" if seconds < 10 else f"{seconds:,.0f}"
