"""The rehearsal's costs, as Markdown."""

import json
import math
from collections.abc import Mapping, Sequence

from benchmarks.rehearsal.steps import Step
from feature_extraction.common.cores import usable_cores
from hidc_tce_jax.reporting.tables import as_markdown

_PARTS = ("set_up", "epoch", "validation", "ending", "open_world")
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
        "One marked ≈ is scaled up from a sample, and was not run in full.\n\n"
        f"{as_markdown([_HEADER, *(_row(method, steps) for method in methods)])}\n"
        + as_markdown(others)
    )


def _row(method: str, steps: Mapping[str, Step]) -> list[str]:
    training, evaluation = steps[f"train-{method}"], steps.get(f"evaluate-{method}")
    if training.fault:
        return [method, training.fault, *[""] * len(_HEADER[2:])]
    printed = json.loads(training.printed)
    times, epochs = printed["scaled"] | printed["whole"], printed["epochs"]
    cells = {part: _number(times[part]) for part in _PARTS}
    cells |= {part: f"≈{cells[part]}" for part in _PARTS if part not in printed["whole"]}
    if evaluation:
        cells["open_world"] = evaluation.fault or _number(evaluation.seconds)
    total = times["set_up"] + epochs * times["epoch"] + times["ending"]
    total += math.ceil(epochs / printed["validate_every"]) * times["validation"]
    peak = max(step.gigabytes for step in (training, evaluation) if step)
    hours = f"{'' if 'ending' in printed['whole'] else '≈'}{total / 3600:.2f}"
    return [method, *cells.values(), f"{peak:.1f}", str(epochs), hours]


def _number(seconds: float) -> str:
    return f"{seconds:.1f}" if seconds < 10 else f"{seconds:,.0f}"
