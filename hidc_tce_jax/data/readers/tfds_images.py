"""Copies a TFDS data set's encoded images into the cache, since all later steps want files."""

import collections
import contextlib
import hashlib
import json
import logging
import os
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from etils import epath

from feature_extraction.common.cache_folder import cache_folder, in_turn, keep_copy, mark_used
from feature_extraction.common.digests import file_state
from feature_extraction.common.errors import InputError
from feature_extraction.common.folders import list_folder, write_whole
from feature_extraction.common.progress import progress_bar
from hidc_tce_jax.data.download.archives import stays_inside
from hidc_tce_jax.data.readers.tfds_records import Prepared

_LOG = logging.getLogger(__name__)
_WRITES_AT_ONCE = 16  # Each mostly waits for the disk.
_SUFFIXES = {b"\x89PNG": ".png", b"GIF8": ".gif", b"RIFF": ".webp"}


class Example(NamedTuple):
    file: str
    size: int
    split: str
    values: dict[str, str]  # Those of the features that can be labels.


def copy_images(
    prepared: Prepared, feature: str, keeps_names: bool
) -> tuple[epath.Path, list[Example]]:
    """Returns the folder of copies, and the examples. A copy that is whole is not written again."""
    files = sorted(entry for entry in list_folder(prepared.folder) if entry.name[0] != ".")
    states = [(file.name, file_state(os.stat(file))) for file in files]
    key = hashlib.sha256(json.dumps([str(prepared.folder), feature, states]).encode()).hexdigest()
    cache = cache_folder() / "tfds" / key[:16]
    images, index = cache / "images", cache / "examples.json"
    images.mkdir(parents=True, exist_ok=True)
    mark_used(cache)
    with in_turn(cache):
        with contextlib.suppress(OSError, ValueError, TypeError):
            examples = [Example(*fields) for fields in json.loads(index.read_bytes())]
            if all(os.path.getsize(f"{images}/{file}") == size for file, size, _, _ in examples):
                return images, examples
        _LOG.info("Copying the images of %s to %s", prepared.folder, images)
        examples = _copy(prepared, feature, images, keeps_names)
        write_whole(index, json.dumps(examples).encode())
    return images, examples


def _copy(prepared: Prepared, feature: str, images: epath.Path, keeps_names: bool) -> list[Example]:
    examples, total = [], sum(shard.length for shard in prepared.shards)
    writes: collections.deque[Future] = collections.deque()
    with ThreadPoolExecutor(_WRITES_AT_ONCE) as pool, progress_bar(total, 0, "image") as bar:
        for shard in prepared.shards:
            for index, (content, values) in enumerate(prepared.read(shard, feature), shard.start):
                numbered = f"{shard.split}/{index:06}{_SUFFIXES.get(content[:4], '.jpg')}"
                name = values["image/filename"] if keeps_names else numbered
                if not stays_inside(name):
                    raise InputError(f"{shard.path} names {name!r}, which leaves its folder.")
                examples.append(Example(name, len(content), shard.split, values))
                writes.append(pool.submit(keep_copy, images / name, content))
                if len(writes) > 2 * _WRITES_AT_ONCE:  # Only this many images wait in memory.
                    writes.popleft().result()
                bar.update()
        for write in writes:
            write.result()
    return examples
