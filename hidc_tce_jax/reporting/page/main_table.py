"""A comparison's one table, as the terminal, the page, Markdown and LaTeX all show it."""

import collections
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from feature_extraction.common.errors import name_some, shown
from hidc_tce_jax.evaluation.intervals import CONFIDENCE, Interval
from hidc_tce_jax.reporting import tables
from hidc_tce_jax.reporting.page.comparison import Comparison, count_range
from hidc_tce_jax.reporting.tables import MINUS, Bold

MARK = "Written by hidc-tce"  # It tells an earlier table from a file of the user's own.
_DEPLOYED = {"deployed.seen": "Seen", "deployed.unseen": "Unseen", "deployed.hm": "HM"}
_SWEPT = {
    "standard.best_seen": "Seen",
    "standard.best_unseen": "Unseen",
    "standard.best_hm": "HM",
    "standard.auc": "AUC",
}
_UNSEEN_ONLY = {"hidc.closed": "Closed", "hidc.open": "Open", "hidc.h_mean": "H-mean"}
_MOST_COLUMNS = 6  # Of more label columns, only the mean accuracy fits.
_MOST_NAMED = 6
_FOR_TERMINAL = str.maketrans({"±": "+-", MINUS: "-"})


class Column(NamedTuple):
    section: str
    title: str
    cells: list[str]  # One for each contender, and then perhaps chance.
    key: str = ""  # The metric's.
    is_gain: bool = False


class MainTable(NamedTuple):
    """The columns start with the names and the features, which are in no section."""

    columns: list[Column]
    notes: list[str]

    @property
    def sections(self) -> list[tuple[str, list[Column]]]:
        by_section = itertools.groupby(self.columns, lambda column: column.section)
        return [(title, list(columns)) for title, columns in by_section]


def main_table(group: Comparison, failures: Sequence[str] = ()) -> MainTable:
    def column(section: str, title: str, cells: list[str], chance: str = "") -> Column:
        return Column(section, title, [*cells, chance] if group.chance else cells)

    names = [contender.title for contender in group.contenders]
    columns = [column("", "Run", names, "chance"), column("", "Features", name_features(group))]
    for section, titles in _sections(group).items():
        for key in filter(group.keys.__contains__, titles):
            figures = column(section, titles[key], *printed_scores(group, key))._replace(key=key)
            columns.append(figures)
            if gains := group.gains.get(key):
                cells = [_printed_gain(gain, _decimals(group, key)) for gain in gains]
                gain = column(section, f"{titles[key]} gain", cells)
                columns.append(gain._replace(key=key, is_gain=True))
    notes = _notes(group)
    if failures:
        notes.append(f"Failed, and left out: {', '.join(failures)}.")
    return MainTable(columns, notes)


def _sections(group: Comparison) -> dict[str, dict[str, str]]:
    if not group.runs[0].is_pairs:
        names = [column.name for column in group.runs[0].outcomes.columns]
        each = {f"columns.{name}.accuracy": name for name in names}
        mean = {"deployed.column_accuracy": "Mean"}
        return {"Accuracy": mean if names[_MOST_COLUMNS:] else each, "All together": _DEPLOYED}
    if "standard.auc" in group.keys:
        return {"Deployed": _DEPLOYED, "Swept": _SWEPT}
    return {"Deployed": _DEPLOYED, "No bias": _UNSEEN_ONLY}


def name_features(group: Comparison) -> list[str]:
    """Returns each contender's features in a few words. Others with the same get a number."""
    variants: dict[str, list[str]] = collections.defaultdict(list)
    for run in group.runs:
        if run.fingerprints["features"] not in variants[run.features]:
            variants[run.features].append(run.fingerprints["features"])
    return [
        f"{run.features} ({1 + variants[run.features].index(run.fingerprints['features'])})"
        if variants[run.features][1:]
        else run.features
        for run in group.runs
    ]


def printed_scores(group: Comparison, key: str, decimals: int = 0) -> tuple[list[str], str]:
    """Returns each contender's mean and spread, and chance. The best as printed is bold."""
    decimals = decimals or _decimals(group, key)
    scores = [contender.scores.get(key) for contender in group.contenders]
    means = [round(score[0], decimals) for score in scores if score]
    best = (min if key.endswith(".ece") else max)(means) if means[1:] else None
    cells = []
    for score in scores:
        text = " ± ".join(f"{number:.{decimals}f}" for number in score or () if number is not None)
        cells.append(Bold(text) if score and round(score[0], decimals) == best else text)
    if not (chance := group.chance.get(key)):
        return cells, ""
    return cells, format(chance, f".{decimals}f" if chance >= 0.1 else ".2g")


def _decimals(group: Comparison, key: str) -> int:
    return 1 if any(x.scores[key][0] >= 10 for x in group.contenders if key in x.scores) else 2


def _printed_gain(gain: Interval | None, decimals: int) -> str:
    if gain is None:
        return "baseline"
    mean, *bounds = (f"{x:+z.{decimals}f}".replace("-", MINUS) for x in gain if x is not None)
    return f"{mean} ({', '.join(bounds)})" if bounds else mean


def _notes(group: Comparison) -> list[str]:
    first, splits = group.runs[0], group.splits
    noun = "pair" if first.is_pairs else "combination"
    unseen = [run.outcomes.unseen_combinations() for run in splits]
    seen_images, unseen_images = (
        count_range(run.results["images"][kind] for run in splits) for kind in ("seen", "unseen")
    )
    split = "validation" if first.results["split"] == "val" else "test"
    scope = f"Each of {len(splits)} {split} sets" if splits[1:] else f"The {split} set"
    images = f"{scope} has {seen_images} images of seen {noun}s and {unseen_images} of unseen ones"
    if different := sorted(set().union(*unseen)):
        named = name_some(("/".join(cells) for cells in different), _MOST_NAMED)
        images += f". Unseen, {len(different):,} in all: {named}"
    seeds = {run.name: run.settings.num_seeds for run in group.runs}
    over = f"{count_range(seeds.values())} seed{'s' if max(seeds.values()) > 1 else ''}"
    if len(set(seeds.values())) > 1:
        over += f" ({', '.join(f'{name} {count}' for name, count in seeds.items())})"
    figures = f"In percent: the mean ± the standard deviation of {over}"
    if splits[1:]:
        figures += " on each split"
    elif max(seeds.values()) == 1:
        figures = "In percent, for one seed"
    notes = [f"{figures}.", f"{images}."]
    if split == "validation":
        notes.append("Training chose its epochs and biases with these images, which flatters it.")
    if first.is_pairs:
        notes.append(
            f"Deployed: as predict answers. Candidates: {group.candidates('deployed.hm')}."
        )
    if "standard.auc" in group.keys:
        notes.append(
            "Swept: the field's standard protocol, which picks biases with these images' labels. "
            f"Candidates: {group.candidates('standard.auc')}."
        )
    elif "hidc.h_mean" in group.keys:
        notes.append(f"No bias: HiDC's protocol. Candidates: {group.candidates('hidc.h_mean')}.")
    if group.gains:
        interval = f"a paired {CONFIDENCE:.0%} interval over the {noun}s"
        if len(different) < 2:
            interval = f"no interval, since that takes two unseen {noun}s"
        elif min(seeds.values()) == 1:
            interval += ". One seed cannot show how much seeds differ"
        else:
            interval += ", the seeds and the splits" if splits[1:] else " and the seeds"
        notes.append(f"Gain: the difference from {group.baseline.name}, with {interval}.")
    return notes


def _rows(columns: Sequence[Column], titles: Sequence[str]) -> list[Sequence[str]]:
    return [titles, *zip(*(column.cells for column in columns), strict=True)]


def as_text(table: MainTable) -> str:
    """Returns a block for each section, since a terminal is narrow."""
    (_, (names, features)), *sections = table.sections
    lines = []
    for index, (section, columns) in enumerate(sections):
        columns = [names, *columns] if index else [names, *columns, features]
        rows = _rows(columns, [section, *(column.title for column in columns[1:])])
        starred = [[f"{x} *" if isinstance(x, Bold) else x for x in row] for row in rows]
        lines += [*tables.as_aligned_lines([list(map(_plain, row)) for row in starred]), ""]
    has_star = any(isinstance(cell, Bold) for column in table.columns for cell in column.cells)
    notes = [*table.notes, "A star marks the best mean."] if has_star else table.notes
    return "\n".join([*lines, *map(_plain, notes)])


def _plain(text: str) -> str:
    return shown(text.translate(_FOR_TERMINAL), 1000)


def as_markdown(several: Sequence[MainTable]) -> str:
    parts = [f"<!-- {MARK} -->\n"]
    for table in several:
        titles = [f"{x.section}: {x.title}" if x.section else x.title for x in table.columns]
        parts.append(tables.as_markdown(_rows(table.columns, titles)))
        parts.append("".join(f"- {tables.escape_markdown(note)}\n" for note in table.notes))
    return "\n".join(parts)


def as_latex(several: Sequence[MainTable]) -> str:
    """Returns each as a `tabular`, after comments that have its notes, ready for a caption."""
    parts = (
        "".join(f"% {tables.escape_latex(note)}\n" for note in table.notes) + _tabular(table)
        for table in several
    )
    return f"% {MARK}\n" + "\n".join(parts)


def as_latex_document(several: Sequence[MainTable]) -> str:
    """Returns a whole document, with each table fitted to the page and its notes as the caption."""
    lines = [
        f"% {MARK}",
        r"\documentclass{article}",
        r"\usepackage{graphicx}",
        r"\usepackage[margin=2cm]{geometry}",
        r"\begin{document}",
    ]
    for table in several:
        lines += [
            r"\begin{table}",
            rf"\caption[]{{{tables.escape_latex(' '.join(table.notes))}}}",
            r"\medskip\resizebox{\linewidth}{!}{%",
            _tabular(table).rstrip() + "}",
            r"\end{table}",
        ]
    return "\n".join([*lines, r"\end{document}", ""])


def _tabular(table: MainTable) -> str:
    rows = _rows(table.columns, [column.title for column in table.columns])
    return tables.as_latex(rows, [(title, len(columns)) for title, columns in table.sections])
