"""The progress bar."""

import contextvars
import sys

from tqdm import tqdm

from feature_extraction.common import hosts

_IS_QUIET = contextvars.ContextVar("is_quiet", default=False)


def hide_progress() -> None:
    _IS_QUIET.set(True)


def progress_bar(total: int, done: int, unit: str, *, hidden: bool = False) -> tqdm:
    """Returns a bar on standard error. A log file gets few redrawings, and a job only one bar."""
    interval = 0.2 if sys.stderr.isatty() else 30
    return tqdm(
        total=total,
        initial=done,
        unit=unit,
        mininterval=interval,
        maxinterval=60,
        disable=hidden or _IS_QUIET.get() or not hosts.everyone().is_first,
    )
