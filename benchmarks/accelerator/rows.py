"""The table's rows, in the order in which they run. If time runs out, the last ones are lost."""

from typing import Any, NamedTuple

OURS, THEIRS = "benchmarks.accelerator.ours", "benchmarks.accelerator.theirs"
# By default a loop's steps are launched one by one, and a graph needs five operations.
_COMMAND_BUFFERS = (
    "--xla_gpu_enable_command_buffer=+WHILE,+CONDITIONAL "
    "--xla_gpu_command_buffer_unroll_loops=true --xla_gpu_graph_min_graph_size=1"
)
_METHODS, _BACKBONES = {"hidc": "HiDC", "tce": "TCE"}, {"resnet": "ResNet-18", "vit": "ViT-B"}


class Cell(NamedTuple):
    """A function that takes the inputs and these arguments. Rows share equal cells."""

    module: str
    function: str
    arguments: tuple[object, ...]
    in_bfloat16: bool = False
    needs_gpu: bool = False
    xla_flags: str = ""
    seconds: float = 75  # After this long it is stopped.


class Row(NamedTuple):
    name: str
    unit: str
    dtype: str  # The project's figure is compared with this product's peak.
    cells: dict[str, Cell]  # By column: ours, eager and best.


def all_rows() -> list[Row]:
    return [
        *map(_product, ("float32", "bfloat16")),
        *(_training(method, runs) for method in _METHODS for runs in (1, 16)),
        *(_extraction(backbone, "bfloat16") for backbone in _BACKBONES),
        _tuning("bfloat16"),
        _command(),
        *(_extraction(backbone, "float32") for backbone in _BACKBONES),
        *(_trial(_training(m, 1), "command buffers", xla_flags=_COMMAND_BUFFERS) for m in _METHODS),
        _trial(_tuning("bfloat16"), "cuDNN's attention", arguments=("bfloat16", "cudnn")),
        _tuning("float32"),
    ]


def _product(dtype: str) -> Row:
    cells = {
        column: Cell(module, "product", (dtype,), dtype == "bfloat16")
        for column, module in {"ours": OURS, "eager": THEIRS}.items()
    }
    return Row(f"Matrix product, {dtype}", "GFLOP/s", dtype, cells)


def _training(method: str, runs: int) -> Row:
    cells = {"ours": Cell(OURS, "training", (method, runs)), **_peers("training", method)}
    name = f"{_METHODS[method]}, {runs} {'run' if runs == 1 else 'runs'}"
    return Row(name, "images/s", "float32", cells)


def _extraction(backbone: str, dtype: str) -> Row:
    ours = Cell(OURS, "extraction", (backbone, dtype), dtype == "bfloat16")
    cells = {"ours": ours, **_peers("extraction", backbone, autocasts=True)}
    return Row(f"Extraction, {_BACKBONES[backbone]}, {dtype}", "images/s", dtype, cells)


def _tuning(dtype: str) -> Row:
    ours = Cell(OURS, "tuning", (dtype,), dtype == "bfloat16", seconds=120)
    cells = {"ours": ours, **_peers("tuning", autocasts=True)}
    return Row(f"Tuning step, ViT-B, {dtype}", "images/s", dtype, cells)


def _command() -> Row:
    cells = {"ours": Cell(OURS, "command", (), seconds=150), **_peers("command", autocasts=True)}
    return Row("Training command", "s", "", cells)


def _peers(function: str, *arguments: object, autocasts: bool = False) -> dict[str, Cell]:
    return {
        "eager": Cell(THEIRS, function, (*arguments, False)),
        "best": Cell(THEIRS, function, (*arguments, True), autocasts),
    }


def _trial(row: Row, name: str, **changes: Any) -> Row:
    """Returns the row with something that only a GPU has, and that is no default."""
    ours = row.cells["ours"]._replace(needs_gpu=True, **changes)
    return row._replace(name=f"{row.name}, {name}", cells=row.cells | {"ours": ours})
