"""Sorts results by the data that they were measured on. Only one block's results are compared."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence

from hidc_tce_jax.reproduction.cells import Cell
from hidc_tce_jax.reproduction.exhibits import DATASETS, Exhibit, Row, RunChoice
from hidc_tce_jax.reproduction.results import Result, digest


@dataclasses.dataclass(frozen=True)
class Entry:
    """What is known of one row of an exhibit."""

    state: str = "not measured"  # The others are measured, trial, outdated and diverged.
    seeds: tuple[int, ...] = ()
    metrics: dict[str, tuple[float, ...]] = dataclasses.field(default_factory=dict)
    rvc_active: tuple[float, ...] = ()

    def current(self, metric: str) -> tuple[float, ...]:
        """Returns each seed's value, or nothing if the values may not be compared."""
        return self.metrics.get(metric, ()) if self.state == "measured" else ()


@dataclasses.dataclass(frozen=True)
class Block:
    """An exhibit's results on one data set, split, set of features and set of word vectors."""

    exhibit: Exhibit
    dataset: str
    entries: dict[RunChoice | None, Entry] = dataclasses.field(default_factory=dict)
    data_id: str = ""  # It is empty if nothing is measured.
    weights: str = ""
    word_vectors: str = ""
    split_note: str = ""
    is_trial: bool = False

    def entry(self, row: Row) -> Entry:
        return self.entries.get(row.choice, Entry())

    @property
    def caption(self) -> str:
        note = f" ({self.split_note})" if self.split_note else ""
        split = f"{self.exhibit.split} split{note}, {self.exhibit.scored_set} set"
        where = f"{DATASETS[self.dataset]}, {split}"
        if not self.data_id:
            return f"{where}: not measured."
        words = f"; word vectors {self.word_vectors}" if self.word_vectors else ""
        kind = "A BRIEF TRIAL, NOT A RESULT," if self.is_trial else "Measured"
        return f"{where}. {kind} with weights {self.weights}{words}; data {self.data_id}."


def find_blocks(exhibit: Exhibit, cells: Sequence[Cell], results: Sequence[Result]) -> list[Block]:
    """Returns at least one block for each data set, with its fullest first."""
    blocks = []
    for dataset in DATASETS:
        used = {c.name: c for c in cells if c.dataset == dataset and exhibit.name in c.exhibits}
        groups = _by_data(result for result in results if result.cell in used)
        measured = []
        for data_id, group in groups.items():
            entries: dict[RunChoice | None, Entry] = {
                choice: _entry(exhibit, used[result.cell], result)
                for result in group
                for choice in used[result.cell].choices
                if choice in exhibit.choices
            }
            weights = _join(result.weights for result in group) or "not recorded"
            words = _join(result.word_vectors for result in group)
            note = _join(result.split_note for result in group)
            labels = data_id, weights, words, note, any(cell.is_trial for cell in used.values())
            measured.append(Block(exhibit, dataset, entries, *labels))
        measured.sort(key=lambda block: (-len(block.entries), block.data_id))
        blocks += measured or [Block(exhibit, dataset)]
    return blocks


def _by_data(results: Iterable[Result]) -> dict[str, list[Result]]:
    """Groups results by their data's id. One without word vectors belongs with every set."""
    by_images = collections.defaultdict(list)
    for result in results:
        images = {key: result.fingerprints[key] for key in ("labels", "features")}
        by_images[digest(images)].append(result)
    groups = {}
    for images_id, alike in by_images.items():
        vector_sets = {r.fingerprints["word_vectors"] for r in alike if r.word_vectors}
        for words in vector_sets or {""}:
            data_id = f"{images_id}-{words[:8]}" if len(vector_sets) > 1 else images_id
            groups[data_id] = [
                r for r in alike if not r.word_vectors or r.fingerprints["word_vectors"] == words
            ]
    return groups


def _entry(exhibit: Exhibit, cell: Cell, result: Result) -> Entry:
    metrics = result.figures.get(exhibit.scored, {})
    state = result.state(cell)
    if state != "outdated":
        kind = "trial" if cell.is_trial else "measured"
        state = "diverged" if result.diverged else kind if metrics else "not measured"
    return Entry(state, result.seeds, metrics, result.rvc_active)


def _join(names: Iterable[str]) -> str:
    return " / ".join(sorted(set(names) - {""}))
