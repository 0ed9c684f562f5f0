"""The style that all plots share.

    with new_plot("epoch", "loss") as axes:
        axes.plot(epochs, losses, **line_style(0))
        add_legend(axes, axes.lines, ["hidc"])
        content = render(axes, "svg")

Nothing here touches pyplot, so no window opens and a caller's own figures are left alone.
"""

import contextlib
import io
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

# Okabe and Ito's colours, which colour-blind readers can tell apart, without the pale yellow.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333")
# On and off lengths, in line widths. Their number is coprime with the colours'.
DASHES = ((), (4, 1.5), (1, 1.2), (5, 1.5, 1, 1.5))
GREY = "#667085"

_STYLE = {
    "font.size": 10,
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#98a2b3",
    "axes.labelcolor": "#344054",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eaecf0",
    "xtick.color": GREY,
    "ytick.color": GREY,
    "lines.linewidth": 1.8,
    "legend.frameon": False,
    "savefig.dpi": 200,
    # An SVG keeps its text as text, which the viewer draws in any script.
    "svg.fonttype": "none",
    "svg.hashsalt": "hidc_tce_jax",
    "pdf.fonttype": 42,
}
# Without a date, the same numbers give the same file.
_METADATA = {
    "svg": dict.fromkeys(("Creator", "Date", "Format", "Type")),
    "pdf": {"CreationDate": None},
    "png": {},
}


@contextlib.contextmanager
def new_plot(x_label: str, y_label: str, inches: tuple[float, float] = (4.6, 3.4)) -> Iterator[Any]:
    """Gives matplotlib axes. Draw on them and `render` them inside the block."""
    import matplotlib.style  # Slow to import, and few commands need it.
    from matplotlib.figure import Figure

    with matplotlib.style.context(["default", _STYLE]):
        axes = Figure(figsize=inches, layout="constrained").subplots()
        axes.set_xlabel(x_label, parse_math=False)
        axes.set_ylabel(y_label, parse_math=False)
        yield axes


def line_style(number: int) -> dict[str, Any]:
    """Arguments of `plot` for the line with this number. Lines differ by more than colour."""
    dashes = DASHES[number % len(DASHES)]
    return {"color": COLOURS[number % len(COLOURS)], "linestyle": (0, dashes) if dashes else "-"}


def add_legend(axes: Any, lines: Sequence[Any], names: Sequence[str]) -> None:
    """The names stay text, though matplotlib reads `$x$` as mathematics and hides `_x`."""
    legend = axes.legend(lines, ["?"] * len(names))
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, parse_math=False)


def render(axes: Any, kind: str) -> bytes:
    """The plot as the content of an "svg", "pdf" or "png" file."""
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        if kind == "svg":  # matplotlib's fonts only measure its text.
            warnings.filterwarnings("ignore", r"Glyph \d+ .*missing from|Matplotlib currently does")
        axes.figure.savefig(buffer, format=kind, metadata=_METADATA[kind])
    return buffer.getvalue()
