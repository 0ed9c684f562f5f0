"""An exhibit as a table for people, the same numbers for programs, and perhaps a plot."""

import dataclasses
import statistics
from collections.abc import Sequence

from hidc_tce_jax.reporting import plots
from hidc_tce_jax.reporting.tables import Cell
from hidc_tce_jax.reproduction.blocks import Block, Entry
from hidc_tce_jax.reproduction.exhibits import DATASETS, METRICS, TCE_TABLE3, Exhibit

Record = dict[str, Cell]


@dataclasses.dataclass(frozen=True)
class Part:
    """One table, all from one block."""

    block: Block
    rows: list[list[str]]  # The first is the header.
    records: list[Record]  # For the CSV file.
    remark: str = ""
    plot: bytes = b""
    subject: str = ""  # Where a section's parts have several.

    @property
    def caption(self) -> str:
        return ". ".join(filter(None, [self.subject, self.block.caption]))


@dataclasses.dataclass(frozen=True)
class Section:
    name: str
    title: str
    note: str
    parts: list[Part]
    folder: str = "tables"


def exhibit_section(exhibit: Exhibit, blocks: Sequence[Block]) -> Section:
    draw, folder = (_figure, "figures") if exhibit.axis else (_table, "tables")
    return Section(exhibit.name, exhibit.title, exhibit.note, list(map(draw, blocks)), folder)


def mean_of(values: Sequence[float]) -> float | None:
    return round(statistics.fmean(values), 4) if values else None


def mean_and_deviation(values: Sequence[float]) -> str:
    spread = f"±{statistics.stdev(values):.1f}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):.1f}{spread}" if values else ""


def seed_list(seeds: Sequence[int]) -> str:
    is_run = len(seeds) > 1 and list(seeds) == list(range(seeds[0], seeds[-1] + 1))
    return f"{seeds[0]}-{seeds[-1]}" if is_run else ", ".join(map(str, seeds))


def about_data(block: Block) -> Record:
    """The columns that end each line of a CSV file."""
    return {
        "dataset": DATASETS[block.dataset],
        "split": block.exhibit.split,
        "split_note": block.split_note,
        "scored_on": block.exhibit.scored,
        "weights": block.weights,
        "word_vectors": block.word_vectors,
        "data": block.data_id,
    }


def _measured(entry: Entry, metric: str) -> Record:
    values = entry.figures.get(metric, ())
    return {
        "metric": metric,
        "state": entry.state,
        "measured_mean": mean_of(values),
        "measured_std": round(statistics.stdev(values), 4) if len(values) > 1 else None,
        # Not "0-2", which a spreadsheet may take for a date.
        "seeds": " ".join(map(str, entry.seeds)),
    }


def _table(block: Block) -> Part:
    metrics = block.exhibit.metrics
    rows = [["Model", "Figures", *(METRICS[metric] for metric in metrics), "Seeds"]]
    records = []
    for row in block.exhibit.rows:
        entry, lines = block.entry(row.choice), []
        source, printed = row.printed.get(block.dataset, ("", {}))
        if row.choice:
            values = (mean_and_deviation(entry.figures.get(metric, ())) for metric in metrics)
            lines.append([entry.state, *values, seed_list(entry.seeds)])
        if printed:
            lines.append([f"published ({source})", *(printed.get(m, "") for m in metrics), ""])
        rows += [["" if number else row.label, *line] for number, line in enumerate(lines)]
        records += [
            {
                "model": row.label,
                **_measured(entry, metric),
                "published": float(printed[metric]) if metric in printed else None,
                "published_in": source if metric in printed else "",
                **about_data(block),
            }
            for metric in metrics
        ]
    return Part(block, rows, records, idle_constraint(block))


def _figure(block: Block) -> Part:
    exhibit = block.exhibit
    has_rvc = any(row.choice and row.choice.method == "tce" for row in exhibit.rows)
    names = [METRICS[metric] for metric in exhibit.metrics]
    if has_rvc:
        names.append("RVC active, % of steps")
    rows, records = [[exhibit.axis.capitalize(), "Figures", *names, "Seed"]], []
    for row in exhibit.rows:
        entry = block.entry(row.choice)
        values = [mean_and_deviation(entry.figures.get(metric, ())) for metric in exhibit.metrics]
        active: Record = {}
        if has_rvc:
            active["rvc_active"] = entry.rvc_active[0] if entry.rvc_active else None
            values.append("".join(f"{100 * share:.3g}" for share in entry.rvc_active))
        rows.append([row.label, entry.state, *values, seed_list(entry.seeds)])
        records += [
            {exhibit.axis: row.label, **_measured(entry, metric), **active, **about_data(block)}
            for metric in exhibit.metrics
        ]
    return Part(block, rows, records, idle_constraint(block), _plot(block))


def idle_constraint(block: Block) -> str:
    """A sentence for TCE's ablations, if the term was switched on and yet always zero."""
    exhibit = block.exhibit
    if not exhibit.axis and exhibit != TCE_TABLE3:
        return ""
    rows = exhibit.rows if exhibit.axis else exhibit.rows[-2:]  # The others have no such term.
    entries = {row.label: block.entry(row.choice) for row in rows}
    idle = [
        label
        for label, entry in entries.items()
        if entry.state == "measured" and entry.rvc_active and not any(entry.rvc_active)
    ]
    if not idle:
        return ""
    where = f"at {exhibit.axis}" if exhibit.axis else "in rows" if len(idle) > 1 else "in row"
    named = ", ".join(label.split()[0] for label in idle)
    return (
        f"The ratio variance constraint never acted {where} {named}: the variance stayed "
        "within the margin at every step, so the term had no part in those figures."
    )


def _plot(block: Block) -> bytes:
    """Points are evenly spaced, as their values include 0 and "all". Missing ones leave a gap."""
    exhibit = block.exhibit
    entries = [block.entry(row.choice) for row in exhibit.rows]
    if all(entry.state != "measured" for entry in entries):
        return b""
    scored = "validation" if exhibit.scored == "val" else "test"
    with plots.new_plot(exhibit.axis, f"measured {scored} accuracy, %") as axes:
        for number, metric in enumerate(exhibit.metrics):
            values = [(entry.current(metric) or [float("nan")])[0] for entry in entries]
            axes.plot(values, marker="os^"[number], markersize=4, **plots.line_style(number))
        axes.set_xticks(range(len(entries)), [row.label for row in exhibit.rows])
        axes.set_xlim(-0.3, len(entries) - 0.7)
        names = [METRICS[metric] for metric in exhibit.metrics]
        axes.figure.legend(axes.lines, names, loc="outside upper center", ncols=len(names))
        return plots.as_svg(axes)
