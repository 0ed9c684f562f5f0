"""Several processes as one job."""

import contextlib
import dataclasses
import hashlib
import ipaddress
import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from etils import epath
from jax.experimental import multihost_utils

from feature_extraction.common.errors import InputError, first_line, name_some
from feature_extraction.common.folders import FolderFormat, list_folder


def join(coordinator: str, num_processes: int | None, process_id: int | None) -> None:
    """Connects to the other processes. It must come before any other use of JAX's devices."""
    if not coordinator:
        if (num_processes, process_id) != (None, None):
            raise InputError("--num_processes and --process_id need --coordinator=HOST:PORT.")
        return
    # That service would take SIGTERM for itself, and outside training nothing would answer it.
    jax.config.update("jax_enable_preemption_service", False)
    if coordinator == "auto":
        try:
            jax.distributed.initialize(num_processes=num_processes, process_id=process_id)
        except ValueError as error:
            raise InputError(
                f"--coordinator=auto found no cluster ({first_line(error)}). "
                "Give --coordinator=HOST:PORT, --num_processes and --process_id."
            ) from error
    else:
        address = re.fullmatch(r"(.+):(\d{1,5})", coordinator)
        if not address or not 0 < int(address[2]) < 2**16:
            raise InputError(f"--coordinator must be HOST:PORT or auto, not {coordinator!r}.")
        if num_processes is None or process_id is None or not 0 <= process_id < num_processes:
            raise InputError(
                "--coordinator=HOST:PORT needs --num_processes=N, and --process_id from 0 to N - 1."
            )
        jax.distributed.initialize(
            coordinator,
            num_processes,
            process_id,
            cluster_detection_method="deactivate",
            # By default it listens on every interface. A host's own name may mean its loopback.
            coordinator_bind_address=coordinator if _is_one_interface(address[1]) else None,
        )
    # The first exchange has a short timeout, so it is made while all are here.
    with _without_standard_output():  # Gloo greets there, among the command's results.
        everyone().gather(None)


@contextlib.contextmanager
def _without_standard_output() -> Iterator[None]:
    sys.stdout.flush()
    with open(os.dup(1), "wb") as kept, open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(kept.fileno(), 1)


def _is_one_interface(host: str) -> bool:
    with contextlib.suppress(ValueError):
        ipaddress.ip_address(host.strip("[]"))
        return True
    return host == "localhost"


@dataclasses.dataclass(frozen=True)
class Job:
    """This process among the others. Each method waits for them, so all make the same calls."""

    index: int
    count: int

    @property
    def is_first(self) -> bool:
        """Says whether this is the process that prints, and writes what all share."""
        return self.index == 0

    def gather(self, value: Any) -> list[Any]:
        """Returns every process's value, in their order. It must be small, and fit for JSON."""
        if self.count == 1:
            return [value]
        encoded = json.dumps(value).encode()
        longest = int(multihost_utils.process_allgather(np.int32(len(encoded))).max())
        # Each length is compiled once, so there are few.
        padded = encoded.ljust(max(256, 2 ** longest.bit_length()))
        rows = multihost_utils.process_allgather(np.frombuffer(padded, np.uint8))
        return [json.loads(row.tobytes()) for row in rows]

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        """Makes all leave the block together, or all stop on a fault. The block must not gather."""
        try:
            yield
        except (InputError, OSError) as error:
            self.gather(str(error))
            raise
        for process, fault in enumerate(self.gather(None)):
            if fault is not None:
                raise InputError(f"Process {process} stopped: {fault}")

    @contextlib.contextmanager
    def claim(self, kind: FolderFormat, folder: epath.Path) -> Iterator[None]:
        """Claims the folder for the whole job. The first process holds the lock."""
        with contextlib.ExitStack() as stack:
            with self.in_step():
                if self.is_first:
                    stack.enter_context(kind.claim(folder))
            yield

    def require_equal(self, values: Mapping[str, Any]) -> None:
        """Refuses processes whose values differ. They would wait forever, or mix their results."""
        if self.count == 1:
            return
        digests = {k: hashlib.sha256(ascii(v).encode()).hexdigest()[:16] for k, v in values.items()}
        first, *others = self.gather(digests)
        if differing := {key for other in others for key, _ in first.items() ^ other.items()}:
            raise InputError(
                f"The processes differ in {name_some(sorted(differing), 3)}. "
                "Give each the same command, the same data and one shared folder to write to."
            )

    def require_shared(self, kind: FolderFormat, folder: epath.Path) -> None:
        """Checks that all see the manifest which the first process has written."""
        if self.count == 1:
            return
        # It lists the folder, since a network file system may remember the file as absent.
        is_visible = any(entry.name == kind.manifest for entry in list_folder(folder))
        if not all(self.gather(is_visible)):
            raise InputError(
                f"Not every process sees the {kind.kind} {folder}. "
                "Put it on a shared file system or in a gs:// bucket."
            )


ALONE = Job(0, 1)


def everyone() -> Job:
    return Job(jax.process_index(), jax.process_count())
