"""Runs each step in a process of its own, once, and keeps what it cost."""

import json
import os
import pathlib
import resource
import signal
import subprocess
import sys
import tempfile
from typing import NamedTuple

from etils import epath

from benchmarks.commands import own_cache
from feature_extraction.common.folders import write_whole


class Step(NamedTuple):
    seconds: float  # Of the CPU, summed over its cores.
    gigabytes: float
    printed: str
    fault: str  # It is empty if the step ended well.
    is_resumed: bool  # An earlier try may have done some of the work.


class Steps:
    def __init__(self, output: pathlib.Path) -> None:
        self._folder, self._variables = output / "steps", os.environ | own_cache(output / "cache")
        self._folder.mkdir(exist_ok=True)
        self.taken: dict[str, Step] = {}

    def earlier(self, name: str) -> Step | None:
        """Returns the step, if it has ended well before."""
        record = self._folder / f"{name}.json"
        step = Step(**json.loads(record.read_bytes())) if record.exists() else None
        return step if step and not step.fault else None

    def forget(self, name: str) -> None:
        for end in ("json", "log"):
            (self._folder / f"{name}.{end}").unlink()

    def run(self, name: str, *arguments: object, most_minutes: float = 0) -> Step:
        """Runs `python -m ARGUMENTS`, unless that has ended well before."""
        record, log = (self._folder / f"{name}.{end}" for end in ("json", "log"))
        if not (step := self.earlier(name)):
            print(name, end=": ", file=sys.stderr, flush=True)
            step = self._measure(list(map(str, arguments)), log, round(60 * most_minutes))
            write_whole(epath.Path(record), json.dumps(step._asdict()).encode())
            cost = f"{step.seconds:.0f} s, {step.gigabytes:.1f} GB"
            print(f"{step.fault}; see {log}" if step.fault else cost, file=sys.stderr)
        self.taken[name] = step
        return step

    def _measure(self, arguments: list[str], log: pathlib.Path, most_seconds: int) -> Step:
        def limit() -> None:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            if most_seconds:
                resource.setrlimit(resource.RLIMIT_CPU, (most_seconds, most_seconds + 5))

        is_resumed, command = log.exists(), [sys.executable, "-m", *arguments]
        with log.open("w") as errors, tempfile.TemporaryFile("w+") as out:
            process = subprocess.Popen(
                command, env=self._variables, stdout=out, stderr=errors, preexec_fn=limit
            )
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = code = os.waitstatus_to_exitcode(status)
            out.seek(0)
            printed = out.read()
        seconds, unit = usage.ru_utime + usage.ru_stime, 1 if sys.platform == "darwin" else 1024
        fault = "too slow" if code == -signal.SIGXCPU else "failed" if code else ""
        return Step(seconds, unit * usage.ru_maxrss / 1e9, printed, fault, is_resumed)
