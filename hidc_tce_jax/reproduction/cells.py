"""The runs that the tables and figures need. Rows whose settings are equal share one: a cell."""

import dataclasses
import fnmatch
import logging
from collections.abc import Iterable, Sequence
from typing import Any

from feature_extraction.common.errors import InputError, suggest
from hidc_tce_jax.methods import check_settings
from hidc_tce_jax.reproduction.exhibits import DATASETS, EXHIBITS, HIDC, SEEDS, TCE, RunChoice
from hidc_tce_jax.settings import RunSettings
from hidc_tce_jax.training.config_files import load_config

# These say where the data lies, which fingerprints stand in for, and how a run is executed.
_INCIDENTAL = {
    "data": ("root", "features", "weights", "word_vectors"),
    "train": ("checkpoint_seconds", "seed_mode", "across_devices", "feature_gigabytes", "profile"),
}
# Each step of this cell compares all 400 million pairs of concepts.
_ON_REQUEST = ("mit_states/tce-rvc_exact",)
_LOG = logging.getLogger(__name__)


@dataclasses.dataclass
class Cell:
    dataset: str
    settings: RunSettings  # These are the preset's, without the user's data.
    choices: list[RunChoice]  # All of them lead to these settings. The first gives the name.
    exhibits: list[str] = dataclasses.field(default_factory=list)
    scores_test: bool = False
    is_trial: bool = False

    @property
    def name(self) -> str:
        return f"{self.dataset}/{self.choices[0].name}"


def deciding_settings(settings: RunSettings) -> dict[str, Any]:
    """Returns the settings that decide one seed's metrics on given data. They hold no path."""
    kept = dataclasses.asdict(settings)
    del kept["preset"], kept["num_seeds"]
    for section, keys in _INCIDENTAL.items():
        kept[section] = {key: value for key, value in kept[section].items() if key not in keys}
    return kept


def plan_cells(baseline_seeds: int = SEEDS) -> list[Cell]:
    """Returns every cell of both data sets, from the configs as they are now."""
    if baseline_seeds < 1:
        raise InputError(f"--baseline_seeds must be at least 1, not {baseline_seeds}.")
    # The full models come first and the figures last, so that a shared cell has the plainest name.
    exhibits = sorted(EXHIBITS, key=lambda exhibit: bool(exhibit.axis))
    shown = (choice for exhibit in exhibits for choice in exhibit.choices)
    choices = dict.fromkeys((HIDC, TCE, RunChoice("hidc", "natural"), *shown))

    cells: dict[str, Cell] = {}
    for dataset in DATASETS:
        for choice in choices:
            count = SEEDS if choice.method in ("hidc", "tce") else baseline_seeds
            changes = dict(choice.overrides, num_seeds=count)
            settings = check_settings(load_config(choice.config(dataset), changes))
            key = f"{dataset} {deciding_settings(settings)}"
            cells.setdefault(key, Cell(dataset, settings, [])).choices.append(choice)
    for cell in cells.values():
        users = [exhibit for exhibit in exhibits if set(exhibit.choices) & set(cell.choices)]
        cell.exhibits = [exhibit.name for exhibit in users]
        cell.scores_test = any(exhibit.scored == "test" for exhibit in users)
    return list(cells.values())


def as_trial(cell: Cell, epochs: int, resolution: int = 0) -> Cell:
    """Returns the cell with one seed and at most so many epochs, and perhaps on smaller images."""
    settings = dataclasses.asdict(cell.settings)
    settings["num_seeds"] = 1
    settings["train"]["epochs"] = min(epochs, cell.settings.train.epochs)
    settings["data"]["resolution"] = resolution or cell.settings.data.resolution
    return dataclasses.replace(cell, settings=check_settings(settings), is_trial=True)


def choose_cells(cells: Sequence[Cell], only: Iterable[str]) -> list[Cell]:
    """Returns the cells that `only` names, in its order: by exhibit or by cell, with wildcards."""
    chosen: dict[str, Cell] = {}
    for pattern in [name.strip() for name in only if name.strip()] or ["*"]:
        matches = {cell.name: cell for cell in cells if fnmatch.filter(_names(cell), pattern)}
        if not matches:
            hint = suggest(pattern, {name for cell in cells for name in _names(cell)})
            raise InputError(
                f"--only names {pattern}, which is no table, figure or cell. "
                + (hint if hint.endswith("?") else "--list shows their names.")
            )
        chosen |= matches
    return list(chosen.values())


def without_slowest(cells: Sequence[Cell], only: Iterable[str]) -> list[Cell]:
    """Leaves out the cells that would hold up the others for days, unless `only` spells them."""
    unwanted = {cell.name for cell in cells} & set(_ON_REQUEST) - set(map(str.strip, only))
    for name in sorted(unwanted):
        _LOG.warning("Left out %s, which takes days on a CPU. --only=%s runs it.", name, name)
    return [cell for cell in cells if cell.name not in unwanted]


def _names(cell: Cell) -> list[str]:
    # A figure's name without its panel's letter means all its panels.
    whole_figures = [name.rstrip("ab") for name in cell.exhibits]
    names = [*cell.exhibits, *whole_figures, *(choice.name for choice in cell.choices)]
    return names + [f"{cell.dataset}/{name}" for name in names]
