"""How many threads are worth starting, and a loop over files that uses them."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_FILES_A_TASK = 64


def usable_cores() -> int:
    """Counts this process's cores. On a cluster's node, `os.cpu_count` counts other jobs' too."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def map_files(
    function: Callable[[str], T], files: Sequence[str], advance: Callable[[int], object]
) -> list[T]:
    """Returns the results in order. `advance` is told how many more files are done."""
    tasks = [files[start : start + _FILES_A_TASK] for start in range(0, len(files), _FILES_A_TASK)]
    results: list[T] = []
    pool = ThreadPoolExecutor(usable_cores())
    try:
        for done in pool.map(lambda task: list(map(function, task)), tasks):
            results += done
            advance(len(done))
    finally:
        pool.shutdown(cancel_futures=True)  # Otherwise Ctrl-C would wait for every task.
    return results
