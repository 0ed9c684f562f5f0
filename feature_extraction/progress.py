"""The progress bar."""

import sys

from tqdm import tqdm


def progress_bar(total: int, done: int, unit: str) -> tqdm:
    """A bar on standard error. In a log file it is redrawn seldom."""
    interval = 0.2 if sys.stderr.isatty() else 30
    return tqdm(total=total, initial=done, unit=unit, mininterval=interval, maxinterval=60)
