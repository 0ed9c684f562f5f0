"""A searched folder's features as one mapped matrix, which is valid while no file has changed."""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Sequence

import numpy as np
from etils import epath

from feature_extraction.common.folders import cache_folder, write_whole
from feature_extraction.store import Features, recipe_identity
from hidc_tce_jax.model.backbone import Backbone

# Below this, gathering the rows from their stores is as quick.
_FEWEST_IMAGES = 1000


def indexed(
    folder: epath.Path, backbones: Sequence[Backbone], given: object, gather: Callable[[], Features]
) -> Features:
    """One file for each folder and model: a line of JSON, and then the float32 rows."""
    recipes = [(recipe_identity(one.recipe), one.arrays) for one in backbones]
    key = hashlib.sha256(
        os.fsencode(folder) + repr([recipes, given and str(given)]).encode()
    ).hexdigest()[:16]
    path, state = cache_folder() / "indexes" / key, _state(folder)
    with contextlib.suppress(OSError, ValueError, KeyError), path.open("rb") as file:
        about = json.loads(line := file.readline())
        if about["state"] == state:
            shape = len(about["files"]), about["size"]
            return Features(
                np.asarray(np.memmap(file, np.float32, "r", len(line), shape)), about["files"]
            )
    found = gather()
    if len(found.files) >= _FEWEST_IMAGES:
        text = json.dumps({"state": state, "size": found.features.shape[1], "files": found.files})
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            line = (
                text + " " * (-(len(text) + 1) % 64) + "\n"
            ).encode()  # So the rows are aligned.
            write_whole(path, line + found.features.tobytes())
    return found


def _state(folder: epath.Path) -> str:
    """A digest of every entry's path, size and times."""
    digest, waiting, visited = hashlib.sha256(), [os.fspath(folder)], set()
    while waiting:
        names = [waiting.pop()]
        numbers: list[int] = []
        with contextlib.suppress(OSError), os.scandir(names[0]) as entries:
            for entry in entries:
                names.append(entry.name)
                try:
                    status = entry.stat()
                except OSError:  # A link that leads nowhere.
                    continue
                if not entry.is_dir():
                    numbers += status.st_size, status.st_mtime_ns, status.st_ctime_ns
                elif entry.name[0] != "." and (status.st_dev, status.st_ino) not in visited:
                    visited.add((status.st_dev, status.st_ino))
                    waiting.append(entry.path)
        digest.update(os.fsencode("\0".join(names)) + np.array(numbers, np.int64).tobytes())
    return digest.hexdigest()
