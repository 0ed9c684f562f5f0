"""The output of a backbone's frozen blocks for a list of images, in one mapped file."""

import contextlib
import hashlib
import logging
import math
import os
import shutil
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import filelock
import jax
import numpy as np
from etils import epath
from flax import nnx
from jaxtyping import Array, Float, Int

from feature_extraction.backbones.tower import ImageTower, Outputs
from feature_extraction.batches import Stamps, encode_in_batches
from feature_extraction.common.errors import InputError
from feature_extraction.common.folders import cache_folder, write_whole
from feature_extraction.common.progress import progress_bar
from feature_extraction.encoder import Encoder, Pooled
from feature_extraction.images import Preprocessing
from feature_extraction.store import recipe_identity

_LOG = logging.getLogger(__name__)
_IMAGES_BETWEEN_MARKS = 512


class _Below(nnx.Module):
    def __init__(self, tower: ImageTower, stop: int) -> None:
        self.tower, self.stop = tower, stop

    def __call__(self, images: Float[Array, "batch h w 3"]) -> Outputs:
        return Outputs([], self.tower.below(images, self.stop).reshape(len(images), -1))


def cached_blocks(
    recipe: Mapping[str, Any],
    tower: ImageTower,
    steps: Preprocessing,
    stop: int,
    paths: Sequence[epath.Path],
    batch_size: int | None = None,
) -> Callable[[Int[np.ndarray, " n"]], Float[np.ndarray, "n ..."]]:
    """Gives some images' input of block `stop`, in half precision. It resumes after a kill."""
    stamps = [(path, (status := os.stat(path)).st_size, status.st_mtime_ns) for path in paths]
    key = hashlib.sha256(repr((recipe_identity(recipe), stop, stamps)).encode()).hexdigest()[:16]
    file = cache_folder() / "blocks" / key
    file.parent.mkdir(parents=True, exist_ok=True)
    one = jax.ShapeDtypeStruct((1, steps.crop, steps.crop, 3), np.float32)
    shape = len(paths), *jax.eval_shape(lambda x: tower.below(x, stop), one).shape[1:]
    row_bytes, done = 2 * math.prod(shape[1:]), 0
    # Two runs on the same images share the file, so the second waits.
    with filelock.FileLock(f"{file}.lock"):
        with contextlib.suppress(OSError):
            done = min(int(_mark(file).read_text()), os.stat(file).st_size // row_bytes)
        if done < len(paths):
            _check_room(file, len(paths) * row_bytes)
            encoder = Encoder(_Below(tower, stop), steps, ())
            _fill(file, row_bytes, encoder, paths, done, batch_size)
    held = open(file, "rb")  # noqa: SIM115  So a run outlasts the deletion of the cache.

    def read(rows: Int[np.ndarray, " n"]) -> Float[np.ndarray, "n ..."]:
        # Mapped anew, or every page that was ever read would count as this process's memory.
        return np.asarray(np.memmap(held, np.float16, "r", shape=shape)[rows])

    weakref.finalize(read, held.close)
    return read


def _mark(file: epath.Path) -> epath.Path:
    """It holds the number of rows that are safely on the disk."""
    return file.with_suffix(".rows")


def _check_room(file: epath.Path, size: int) -> None:
    _LOG.info("The frozen blocks' output takes %.2f GB, in %s", size / 1e9, file)
    disk, held = shutil.disk_usage(file.parent), os.stat(file).st_size if file.exists() else 0
    if disk.total and disk.free < size - held:  # Some network file systems report no size at all.
        raise InputError(
            f"Fine-tuning would cache {size / 1e9:.2f} GB in {file.parent}, which has "
            f"{disk.free / 1e9:.2f} GB free. Make room, point XDG_CACHE_HOME to another disk, or "
            "set finetune.cache=False."
        )


def _fill(
    file: epath.Path,
    row_bytes: int,
    encoder: Encoder,
    paths: Sequence[epath.Path],
    done: int,
    batch_size: int | None,
) -> None:
    # Written and not mapped, so that a disk that fills up gives an error and no signal.
    with open(file, "ab") as output, progress_bar(len(paths), done, "image") as bar:
        output.truncate(done * row_bytes)
        written = marked = done

        def keep(stamps: Stamps, arrays: Pooled) -> None:
            nonlocal written, marked
            if not np.abs(arrays["features"]).max() < np.finfo(np.float16).max:
                raise InputError(
                    "The frozen blocks' output exceeds half precision. Set finetune.cache=False."
                )
            output.write(arrays["features"].astype(np.float16).tobytes())
            written += len(stamps)
            bar.update(len(stamps))
            if written - marked >= _IMAGES_BETWEEN_MARKS or written == len(paths):
                output.flush()
                os.fsync(output.fileno())
                write_whole(_mark(file), b"%d" % (marked := written))

        encode_in_batches(encoder, paths, batch_size, keep, done)
