"""All that a report needs to know of a run, and which runs may be compared."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from etils import epath

from hidc_tce_jax.evaluation.curves import Curve
from hidc_tce_jax.reporting.page.outcomes import Outcomes
from hidc_tce_jax.settings import RunSettings, flatten

# Each section's title, and its figures under their short names.
HEADLINES = {
    "deployed": (
        "Deployed",
        {"accuracy": "Pair", "attr_acc": "Attribute", "obj_acc": "Object"}
        | {"seen": "Seen", "unseen": "Unseen", "hm": "HM", "ece": "ECE"},
    ),
    "standard": (
        "Standard protocol",
        {"auc": "AUC", "best_hm": "HM", "best_seen": "Seen", "best_unseen": "Unseen"},
    ),
    "hidc": ("HiDC's protocol", {"closed": "Closed", "open": "Open", "h_mean": "H-mean"}),
    "tce": ("TCE's", {"all_hm": "All HM"}),
    "open_world.standard": ("Open world", {"auc": "AUC"}),
}


class Query(NamedTuple):
    pair: tuple[int, int]
    images: int  # How many of the split's have this pair.
    rows: list[int]  # The best first.


class Score(NamedTuple):
    """In percent. `std` is None for one seed."""

    mean: float
    std: float | None


@dataclasses.dataclass(frozen=True)
class RunBasics:
    name: str
    settings: RunSettings
    select_by: str | None  # The validation figure that chose the epochs, if any did.
    fingerprints: Mapping[str, str]
    results: Mapping[str, Any]  # As `evaluate` gives them.
    log: Sequence[Mapping[str, Any]]
    seed_index: int  # Of the seed that the details come from.
    image_folder: epath.Path | None

    @property
    def seed(self) -> Mapping[str, Any]:
        """The chosen seed's number, epoch, biases and figures."""
        return self.results["seeds"][self.seed_index]

    @property
    def is_finished(self) -> bool:
        return self.results["epochs"] >= self.settings.train.epochs


@dataclasses.dataclass(frozen=True)
class RunReport(RunBasics):
    curves: Mapping[str, Sequence[Curve]]  # By candidate set, one for each seed.
    outcomes: Outcomes
    queries: Sequence[Query]

    def scores(self) -> dict[str, Score]:
        """The figures that the split can give, by dotted key."""
        means, spreads = flatten(self.results), flatten(self.results["std"])
        return {k: Score(means[k], std) for k, std in spreads.items() if means[k] is not None}


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Runs on the same split and the same features. Only these are set side by side."""

    number: int
    runs: list[RunReport]

    @property
    def chance(self) -> dict[str, float | None]:
        return flatten(self.runs[0].results["chance"])

    def table(self) -> dict[str, list[Score | None]]:
        """For each figure that any run has, every run's score."""
        scores = [run.scores() for run in self.runs]
        rows = {key: [by_key.get(key) for by_key in scores] for key in self.chance}
        return {key: row for key, row in rows.items() if any(row)}


def compare(runs: Sequence[RunReport]) -> list[Comparison]:
    """The runs keep their order: sorting by a test score would invite choosing by it."""
    alike: dict[tuple[str, str], list[RunReport]] = {}
    for run in runs:
        alike.setdefault((run.fingerprints["labels"], run.fingerprints["features"]), []).append(run)
    return [Comparison(number, group) for number, group in enumerate(alike.values(), start=1)]
