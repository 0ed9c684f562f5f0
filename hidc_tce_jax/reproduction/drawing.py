"""Writes every table, plot and the index from the result files alone."""

import re
from collections.abc import Sequence

from feature_extraction.common.folders import list_folder, write_whole
from hidc_tce_jax.reporting.tables import as_csv, as_latex, as_markdown, escape_latex
from hidc_tce_jax.reproduction.blocks import Collection
from hidc_tce_jax.reproduction.comparisons import claims_section, gaps_section
from hidc_tce_jax.reproduction.exhibits import EXHIBITS
from hidc_tce_jax.reproduction.experiments import Experiment
from hidc_tce_jax.reproduction.results import Result, ResultsFolder
from hidc_tce_jax.reproduction.sections import Part, Section, exhibit_section

_INTRODUCTION = """\
# HiDC and TCE, reproduced

`python -m hidc_tce_jax.reproduce` writes this page from the files in `cells/`, and overwrites it.
It also writes each section as Markdown, CSV and LaTeX, into `tables/` and `figures/`.

- Figures are in percent. A **measured** one is this library's: the mean over the seeds named, ±
  their sample standard deviation. A **published** one is quoted from the source named; its
  features and split need not be the same.
- Results on other features, splits or word vectors get a table of their own. The code after "data"
  tells them apart.
- **Outdated** figures were measured with settings that the preset no longer has. No plot, claim or
  gap uses them. **Diverged** means that training reached a NaN or an infinity.
- The measured models are the library's presets, which depart from the papers in places. Each result
  file has its settings.
"""
_PLOT_NAME = re.compile(r"\w+_figure\w+-\w+(-[0-9a-f]{8}){1,2}\.svg")


def draw(output: ResultsFolder, cells: Sequence[Experiment]) -> None:
    # Results are read under the lock too, so that the last process to draw has them all.
    with output.locked():
        collection = Collection(cells, output.read_all())
        sections = [exhibit_section(exhibit, collection.blocks(exhibit)) for exhibit in EXHIBITS]
        sections += [claims_section(collection), gaps_section(collection)]
        files = {"README.md": _encode(_index(sections))}
        for section in sections:
            files |= _files(section)
        for name, content in files.items():
            path = output.path / name
            path.parent.mkdir(exist_ok=True)
            if not path.exists() or path.read_bytes() != content:
                write_whole(path, content)
        for path in list_folder(output.path / "figures"):
            if _PLOT_NAME.fullmatch(path.name) and f"figures/{path.name}" not in files:
                path.unlink()


def format_experiments(cells: Sequence[Experiment], results: Sequence[Result]) -> str:
    """A line for each cell, with the state of its result on each set of features."""
    rows = [("cell", "seeds", "used in", "results")]
    for cell in cells:
        of_cell = (result for result in results if result.cell == cell.name)
        states = "; ".join(f"{r.state(cell)} ({r.weights or 'unnamed weights'})" for r in of_cell)
        rows.append((cell.name, str(cell.settings.num_seeds), _uses(cell), states or "to do"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _uses(cell: Experiment) -> str:
    first, *others = cell.exhibits
    return ",".join(cell.exhibits) if len(others) < 2 else f"{first} and {len(others)} more"


def _files(section: Section) -> dict[str, bytes]:
    stem = f"{section.folder}/{section.name}"
    records = [record for part in section.parts for record in part.records]
    table = as_csv([list(records[0]), *(list(record.values()) for record in records)])
    return {
        f"{stem}.md": _encode(f"# {section.title}\n\n{_markdown(section, '')}"),
        # Excel takes a CSV file for UTF-8 only if it has the byte order mark.
        f"{stem}.csv": _encode(f"\ufeff{table}"),
        f"{stem}.tex": _encode("\n".join(_latex(section, part) for part in section.parts)),
        **{f"figures/{_plot_name(part)}": part.plot for part in section.parts if part.plot},
    }


def _encode(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def _plot_name(part: Part) -> str:
    block = part.block
    return f"{block.exhibit.name}-{block.dataset}-{block.data_id}.svg"


def _index(sections: Sequence[Section]) -> str:
    contents = []
    for section in sections:
        anchor = re.sub(r"[^\w -]", "", section.title.lower()).replace(" ", "-")
        contents.append(f"1. [{section.title}](#{anchor}): `{section.folder}/{section.name}`")
    bodies = (f"## {section.title}\n\n{_markdown(section, 'figures/')}" for section in sections)
    return "\n".join([_INTRODUCTION, *contents, "", *bodies])


def _markdown(section: Section, plots: str) -> str:
    pieces = [f"{_as_text(section.note)}\n"]
    for part in sorted(section.parts, key=lambda part: not part.block.data_id):
        if not part.block.data_id:
            # Folded away, so that the measured tables stand out. This caption has no user's text.
            summary = f"<summary>{part.caption}</summary>"
            pieces.append(f"<details>{summary}\n\n{as_markdown(part.rows)}\n</details>\n")
            continue
        pieces.append(f"**{_as_text(part.caption)}**\n")
        if part.plot:
            pieces.append(f"![{section.title}]({plots}{_plot_name(part)})\n")
        if part.remark:
            pieces.append(f"{_as_text(part.remark)}\n")
        pieces.append(as_markdown(part.rows))
    return "\n".join(pieces)


def _as_text(text: str) -> str:
    """Escaped as a table's cell is."""
    return as_markdown([[text]]).splitlines()[0].removeprefix("| ").removesuffix(" |")


def _latex(section: Section, part: Part) -> str:
    caption = f"{section.title}. {part.caption} {section.note} {part.remark}"
    return (
        "\\begin{table*}\n\\centering\\scriptsize\\setlength{\\tabcolsep}{3pt}\n"
        f"\\caption{{{escape_latex(' '.join(caption.split()))}}}\n"
        f"{as_latex(part.rows)}\\end{{table*}}\n"
    )
