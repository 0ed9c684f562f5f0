"""Turns the cells' outcomes into records for JSON, and those into a table."""

from collections.abc import Mapping, Sequence
from typing import Any

from benchmarks.accelerator.isolation import Outcome
from benchmarks.accelerator.rows import Cell, Row
from benchmarks.timing import print_table

Record = dict[str, Any]
_COLUMNS = {"ours": "This project", "eager": "PyTorch, eager", "best": "PyTorch, best"}


def make_records(rows: Sequence[Row], outcomes: Mapping[Cell, Outcome]) -> list[Record]:
    """Returns a record for each row. A figure that lacks one of its measurements is None."""
    peaks: dict[str, float] = {}
    for cell, outcome in outcomes.items():
        if cell.function == "product" and outcome.status == "ok":
            dtype, speed = str(cell.arguments[0]), outcome.value
            peaks[dtype] = max(peaks.get(dtype, 0), speed.rate * speed.flops)
    return [
        _record(row, {column: outcomes[cell] for column, cell in row.cells.items()}, peaks)
        for row in rows
    ]


def _record(row: Row, outcomes: Mapping[str, Outcome], peaks: Mapping[str, float]) -> Record:
    record: Record = {"name": row.name, "unit": row.unit}
    speeds = {column: o.value for column, o in outcomes.items() if o.status == "ok"}
    for column, outcome in outcomes.items():
        record[column] = {"status": outcome.status, "note": outcome.note}
        if speed := speeds.get(column):
            rounds = speed.timing.rounds
            record[column] |= {
                "value": speed.timing.median if row.unit == "s" else speed.rate,
                "rounds": len(rounds),
                "round_seconds": [min(rounds), speed.timing.median, max(rounds)],
                "start_up_seconds": speed.timing.start_up,
            }
    ours, peak = speeds.get("ours"), peaks.get(row.dtype)
    for peer in ("eager", "best"):
        record[f"times_{peer}"] = ours.rate / speeds[peer].rate if ours and peer in speeds else None
    flops = max((speed.flops for speed in speeds.values()), default=0)
    record["share_of_peak"] = ours.rate * flops / peak if ours and flops and peak else None
    return record


def print_records(title: str, records: Sequence[Record]) -> None:
    """Prints the table, and below it why a cell has no figure."""
    notes: list[str] = []

    def figure(cell: Record | None) -> str:
        if not cell:
            return ""
        if cell["status"] == "ok":
            return f"{cell['value']:,.{0 if cell['value'] >= 100 else 1}f}"
        if cell["note"] not in notes:
            notes.append(cell["note"])
        return f"{cell['status']} [{notes.index(cell['note']) + 1}]"

    def ratio(value: float | None, form: str) -> str:
        return "" if value is None else format(value, form)

    lines = [
        {
            "Work": record["name"],
            "Unit": record["unit"],
            **{heading: figure(record.get(column)) for column, heading in _COLUMNS.items()},
            "Times eager": ratio(record["times_eager"], ".2f"),
            "Times best": ratio(record["times_best"], ".2f"),
            "Of the peak": ratio(record["share_of_peak"], ".1%"),
            "Start-up, s": ratio(record["ours"].get("start_up_seconds") or None, ".1f"),
        }
        for record in records
    ]
    print_table(title, lines)
    print("", *(f"[{number}] {note}" for number, note in enumerate(notes, start=1)), sep="\n")
