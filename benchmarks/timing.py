"""Times contenders against each other, and prints tables."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

# Both frameworks' threads spin for a while after their work, and would slow the next contender.
_PAUSE_SECONDS = 0.25


@dataclasses.dataclass(frozen=True)
class Timing:
    """Times in seconds. The first call warms up and compiles, and is not one of the `rounds`."""

    first: float
    rounds: Sequence[float]

    @property
    def median(self) -> float:
        return statistics.median(self.rounds)

    @property
    def start_up(self) -> float:
        return max(self.first - self.median, 0)

    def __str__(self) -> str:
        return f"{self.median:.3g} ({min(self.rounds):.3g} to {max(self.rounds):.3g})"


class Speed(NamedTuple):
    items: float  # What a round gets done, such as images.
    timing: Timing
    flops: float = 0  # For each item, if they were counted.

    @property
    def rate(self) -> float:
        return self.items / self.timing.median


def seconds(work: Callable[[], object], pause: float = _PAUSE_SECONDS) -> float:
    """Times `work`, which must return only when its devices have finished."""
    time.sleep(pause)
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def sustained(work: Callable[[], object], duration: float) -> Timing:
    """Repeats `work` for that many seconds with no pause, in which a GPU would lower its clock."""
    first, rounds = seconds(work, 0), [seconds(work, 0)]
    while sum(rounds) < duration:
        rounds.append(seconds(work, 0))
    return Timing(first, rounds)


def alternate(contenders: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, Timing]:
    """The contenders take turns, so that a slow spell of the machine falls on all."""
    table = [{name: seconds(work) for name, work in contenders.items()} for _ in range(1 + rounds)]
    return {name: Timing(table[0][name], [row[name] for row in table[1:]]) for name in contenders}


def print_table(title: str, rows: Sequence[Mapping[str, object]]) -> None:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(list(map(str, row.values())) for row in rows)]
    print(f"\n{title}\n", *(f"| {' | '.join(cells)} |" for cells in lines), sep="\n", flush=True)
