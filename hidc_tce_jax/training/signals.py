"""Lets SIGTERM and Ctrl-C wait until the call to the devices has ended and the run is saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from feature_extraction.common.hosts import Job

_SIGNALS = (signal.SIGTERM, signal.SIGINT)


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yields a list that gains the signal when one arrives. A second signal acts at once.

    Leaving the block after a signal exits the process, with the status that a shell expects.
    """
    received: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.getsignal(number) for number in _SIGNALS if is_main}
    # A signal that the parent process told us to ignore stays ignored.
    before = {n: handler for n, handler in before.items() if handler not in (signal.SIG_IGN, None)}

    def put_back() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def note(number: int, _: object) -> None:
        received.append(number)
        put_back()

    for number in before:
        signal.signal(number, note)
    try:
        yield received
    finally:
        put_back()
    if received:
        raise KeyboardInterrupt if received[0] == signal.SIGINT else SystemExit(128 + received[0])


def agree_to_stop(job: Job, signals: list[int]) -> bool:
    """Says whether any process has had a signal, and adds it to `signals` in all of them."""
    shared = [number for received in job.gather(signals[:1]) for number in received]
    signals.extend(shared)
    # A signal that arrives during the exchange is known to one process alone, so it must wait
    # for the next exchange. Otherwise that process would stop while the others wait for it.
    return bool(shared)
