"""The style that all plots share. It uses no pyplot, so a caller's own figures are left alone."""

import colorsys
import contextlib
import io
from collections.abc import Iterator
from typing import Any

# Colour-blind readers can tell these apart. They are Okabe and Ito's, without the pale yellow.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333")
# These are on and off lengths, in line widths.
DASHES = ((), (4, 1.5), (1, 1.2), (5, 1.5, 1, 1.5))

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
    "xtick.color": "#667085",
    "ytick.color": "#667085",
    "lines.linewidth": 1.8,
    "legend.frameon": False,
    "svg.fonttype": "none",  # Text stays text, and the viewer draws it.
    "svg.hashsalt": "hidc_tce_jax",
}


@contextlib.contextmanager
def new_plot(x_label: str, y_label: str, inches: tuple[float, float] = (4.6, 3.4)) -> Iterator[Any]:
    """Yields Matplotlib axes. Draw on them and call `as_svg` inside the block."""
    import matplotlib.style  # It is slow to import, and few commands need it.
    from matplotlib.figure import Figure

    with matplotlib.style.context(["default", _STYLE]):
        axes = Figure(figsize=inches, layout="constrained").subplots()
        axes.set(xlabel=x_label, ylabel=y_label)
        yield axes


def colour(number: int) -> str:
    """Returns a colour that no other number has. Past the palette, hues go by the golden angle."""
    if number < len(_COLOURS):
        return _COLOURS[number]
    parts = colorsys.hls_to_rgb((0.09 + 0.382 * number) % 1, (0.3, 0.55, 0.42)[number % 3], 0.65)
    return "#" + bytes(round(255 * part) for part in parts).hex()


def line_style(number: int) -> dict[str, Any]:
    """Returns the arguments of `plot` for a line. Lines differ by more than their colour."""
    dashes = DASHES[number % len(DASHES)]
    return {"color": colour(number), "linestyle": (0, dashes) if dashes else "-"}


def as_svg(axes: Any) -> bytes:
    """Returns the plot without a date, so that the same numbers give the same file."""
    buffer, metadata = io.BytesIO(), dict.fromkeys(("Creator", "Date", "Format", "Type"))
    axes.figure.savefig(buffer, format="svg", metadata=metadata)
    return buffer.getvalue()
