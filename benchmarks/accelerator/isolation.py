"""Calls a function in a process of its own, which may fail, crash or hang without harm."""

import contextlib
import multiprocessing
import os
import pkgutil
import signal
import traceback
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any, Literal, NamedTuple

# Each process is a copy of one that has done the slow imports, but has never opened a device.
PROCESSES = multiprocessing.get_context("forkserver")
_SECONDS_TO_END = 5


class Outcome(NamedTuple):
    status: Literal["ok", "skipped", "failed", "stopped"]
    value: Any = None
    note: str = ""


def call_isolated(
    function: str, arguments: Sequence[object], variables: Mapping[str, str], seconds: float
) -> Outcome:
    """Returns what MODULE:FUNCTION gives within that time, with these environment variables."""
    if seconds <= 0:
        return Outcome("stopped", note="no time was left")
    receiver, sender = PROCESSES.Pipe(duplex=False)
    process = PROCESSES.Process(target=_answer, args=(sender, function, arguments, variables))
    with receiver:
        with sender:
            process.start()
        try:
            if not multiprocessing.connection.wait([receiver, process.sentinel], seconds):
                return Outcome("stopped", note=f"it took over {seconds:.0f} s")
            outcome = None
            with contextlib.suppress(EOFError):
                outcome = receiver.recv() if receiver.poll() else None
            process.join(_SECONDS_TO_END)
            note = f"its process ended with status {process.exitcode}"
            return outcome or Outcome("failed", note=note)
        finally:
            # The whole group goes, so that no worker holds the device's memory or a core.
            assert process.pid
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join(_SECONDS_TO_END)


def _answer(
    sender: Connection, function: str, arguments: Sequence[object], variables: Mapping[str, str]
) -> None:
    os.setsid()
    os.dup2(2, 1)  # Standard output is for the table.
    os.environ.update(variables)
    try:
        outcome = Outcome("ok", pkgutil.resolve_name(function)(*arguments))
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        lines = str(error).strip().splitlines() or [""]
        # A command that fails gives its whole log, which ends with the cause.
        cause = lines[-1] if isinstance(error, SystemExit) else lines[0]
        outcome = Outcome("failed", note=f"{type(error).__name__}: {cause}")
    sender.send(outcome)
