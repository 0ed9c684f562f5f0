"""The training log: JSON Lines, and the same numbers for TensorBoard."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from etils import epath
from tensorboardX import SummaryWriter

from feature_extraction.folders import list_folder, write_whole

Record = dict[str, Any]


@contextlib.contextmanager
def open_log(
    workdir: epath.Path, seeds: Sequence[int], epoch: int
) -> Iterator[Callable[[Record], None]]:
    """A function that logs one seed's epoch. What a killed run logged after `epoch` is dropped."""
    path = workdir / "metrics.jsonl"
    kept = [record for record in _read_records(path) if record["epoch"] <= epoch]
    write_whole(path, "".join(map(_as_line, kept)).encode())
    # Event files cannot be cut short, so they are written again from the records.
    folders = {seed: workdir / f"tensorboard/seed_{seed}" for seed in seeds}
    for folder in folders.values():
        for entry in list_folder(folder):
            if entry.name.startswith("events.out.tfevents."):
                entry.unlink()

    with contextlib.ExitStack() as stack:
        file = stack.enter_context(path.open("a"))
        boards = {
            seed: stack.enter_context(SummaryWriter(str(folder), flush_secs=10))
            for seed, folder in folders.items()
        }

        def draw(record: Record) -> None:
            for section in ("train", "val"):
                for name, value in record[section].items():
                    if value is not None:
                        boards[record["seed"]].add_scalar(
                            f"{section}/{name}", value, record["epoch"]
                        )

        def log(record: Record) -> None:
            file.write(_as_line(record))
            file.flush()
            draw(record)

        for record in kept:
            draw(record)
        yield log


def _as_line(record: Record) -> str:
    return json.dumps(record, allow_nan=False) + "\n"


def _read_records(path: epath.Path) -> Iterator[Record]:
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with contextlib.suppress(ValueError):  # A kill can cut a line short.
            yield json.loads(line)
