"""Runs one of the project's commands as a user would, for its time and its peak memory."""

import os
import pathlib
import subprocess
import sys
import time
from collections.abc import Mapping
from typing import NamedTuple

from huggingface_hub import constants

# A process inherits its parent's peak memory as its own, so a small one stands between.
_GO_BETWEEN = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


class Cost(NamedTuple):
    seconds: float
    gigabytes: float
    compiled: int  # How many programs were added to the cache.


def own_cache(folder: pathlib.Path) -> dict[str, str]:
    """Variables that give the project an empty cache, but leave the hub's downloads in place."""
    return {"XDG_CACHE_HOME": str(folder), "HF_HUB_CACHE": constants.HF_HUB_CACHE}


def run(cache: pathlib.Path, module: str, *flags: str) -> Cost:
    """`cache` stands in for the user's cache folder."""
    variables = os.environ | own_cache(cache)
    variables.pop("JAX_COMPILATION_CACHE_DIR", None)
    command = [sys.executable, "-c", _GO_BETWEEN, sys.executable, "-m", module, *flags]
    before, start = set(cache.rglob("*-cache")), time.perf_counter()
    result = subprocess.run(command, env=variables, capture_output=True, text=True)
    seconds = time.perf_counter() - start
    if result.returncode:
        raise SystemExit(result.stderr)
    unit = 1 if sys.platform == "darwin" else 1024
    return Cost(seconds, unit * int(result.stdout) / 1e9, len(set(cache.rglob("*-cache")) - before))


def train(
    cache: pathlib.Path, config: str, workdir: pathlib.Path, changes: Mapping[str, object]
) -> Cost:
    flags = [f"--config.{key}={value}" for key, value in changes.items()]
    return run(cache, "hidc_tce_jax.main", f"--config={config}", f"--workdir={workdir}", *flags)
