"""Features that were computed before, found by their recipe and by the image's content.

The cache is a heap of shards that never change, so any number of processes can read and add to
it without a lock. Each row has a checksum. A row that is lost or damaged is computed again.
"""

import collections
import contextlib
import functools
import hashlib
import json
import logging
import os
import secrets
import threading
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy
from etils import epath
from jaxtyping import Float, Int

from feature_extraction.batches import Stamps, encode_in_shards
from feature_extraction.common.cache_folder import cache_folder, in_turn, mark_used, trim
from feature_extraction.common.errors import InputError
from feature_extraction.common.folders import read_arrays, write_whole
from feature_extraction.common.progress import progress_bar
from feature_extraction.encoder import Encoder, Pooled
from feature_extraction.images import ImageSource
from feature_extraction.store import (
    STORE_FORMAT,
    choose_arrays,
    image_digests,
    recipe_identity,
    shard_paths,
)

_LOG = logging.getLogger(__name__)
_ENDING = ".safetensors"
# Reading this many shards' digests takes about as long as computing one image.
_SHARDS_WORTH_AN_IMAGE = 32
_FEWEST_FOR_A_BAR = 100
_MOST_READ_SINGLY = 32  # Rows of one shard. For more, reading all of it is quicker.
_FAULTS = (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError)


class Images(NamedTuple):
    """Images with their digests. A PIL image and a file that cannot be read have none."""

    sources: Sequence[ImageSource]
    digests: Sequence[str]

    @classmethod
    def of(cls, sources: Sequence[ImageSource]) -> "Images":
        return cls(sources, image_digests(sources))

    def take(self, positions: Sequence[int]) -> "Images":
        return Images([self.sources[n] for n in positions], [self.digests[n] for n in positions])


class FeatureCache:
    """The features of one recipe. Several threads may use it at once.

    Args:
        recipe: Says how the features are made. Other recipes' rows are never taken.
        encoder: Gives the network. It is called only if an image must be computed.
        stores: Feature stores that may have rows too. They are only read.
        dtype: Of the rows, whether they were kept or are new.
    """

    def __init__(
        self,
        recipe: Mapping[str, Any],
        encoder: Callable[[], Encoder],
        stores: Sequence[epath.Path] = (),
        dtype: type[np.floating] = np.float32,
    ) -> None:
        self.recipe, self._encoder, self._stores, self._dtype = recipe, encoder, stores, dtype
        self._key = hashlib.sha256(recipe_identity(recipe).encode()).hexdigest()[:16]
        self._places: dict[str, tuple[_Shard, int]] = {}  # By digest, a shard and its row.
        self._indexed: set[str] = set()
        self._indexing = threading.Lock()
        self._in_use: set[epath.Path] = set()  # The shards that `fill` keeps for later.

    def lacks(self, images: Images) -> list[int]:
        """Returns the positions of the images that no shard lists."""
        self._index(images.digests)
        return [n for n, digest in enumerate(images.digests) if digest not in self._places]

    def get(
        self,
        images: Images,
        arrays: Sequence[str],
        *,
        keeps: bool = True,
        batch_size: int | None = None,
    ) -> tuple[Float[np.ndarray, "images size"], tuple[str, ...]]:
        """Returns a row for each image, and the names of the arrays that stand side by side in it.

        `arrays` may have patterns. New rows are added to the cache if it `keeps` them.
        """
        names: tuple[str, ...] = ()
        values = np.empty((0, 0), self._dtype)
        is_done = np.zeros(len(images.sources), bool)

        def put(positions: Sequence[int], rows: Pooled) -> None:
            nonlocal values, names
            if not names:
                names = choose_arrays(rows, arrays, self.recipe["weights"])
                values = np.empty((len(is_done), sum(rows[n].shape[1] for n in names)), self._dtype)
            values[positions], is_done[positions] = np.hstack([rows[n] for n in names]), True

        def read() -> list[int]:
            self._read(images, np.flatnonzero(~is_done).tolist(), put)
            return np.flatnonzero(~is_done).tolist()

        if (left := read()) and not keeps:
            self._compute(images, left, put, False, batch_size)
        elif left:
            with self._turn(images):  # The process that it waited for may have kept the rest.
                self._compute(images, read(), put, True, batch_size)
            trim(self._in_use)
        return values, names

    def fill(self, images: Images, batch_size: int | None = None) -> None:
        """Keeps a row for each image, for data that is too large to `get` at once."""
        with self._turn(images):
            self._compute(images, self.lacks(images), lambda *_: None, True, batch_size)
        shards = {self._places[digest][0] for digest in images.digests if digest in self._places}
        self._in_use = {shard.path for shard in shards}
        trim(self._in_use)

    def _turn(self, images: Images) -> contextlib.AbstractContextManager[None]:
        work = hashlib.sha256("".join(sorted(images.digests)).encode()).hexdigest()[:16]
        return in_turn(cache_folder() / "features" / f"{self._key}-{work}")

    @functools.cached_property
    def _in_stores(self) -> dict[str, "_StoreShard"]:
        shards: dict[str, _StoreShard] = {}
        for store in self._stores:
            with contextlib.suppress(*_FAULTS):  # A damaged store only costs time.
                manifest = STORE_FORMAT.read(store)
                if recipe_identity(manifest["recipe"]) == recipe_identity(self.recipe):
                    arrays = tuple(manifest["arrays"])
                    shards |= {str(path): _StoreShard(path, arrays) for path in shard_paths(store)}
        return shards

    def _index(self, wanted: Sequence[str]) -> None:
        """Takes in the new shards if a digest is unknown, unless computing would be quicker."""
        if not any(digest and digest not in self._places for digest in wanted):
            return
        folder, kept = cache_folder() / "features", []
        with contextlib.suppress(OSError):
            kept = [
                n for n in os.listdir(folder) if n.startswith(self._key) and n.endswith(_ENDING)
            ]
        with self._indexing:
            new = sorted({*kept, *self._in_stores} - self._indexed)
            if len(new) > _SHARDS_WORTH_AN_IMAGE * len(wanted):
                return
            self._indexed.update(new)
            for name in new:
                shard = self._in_stores.get(name) or _KeptShard(name)
                try:
                    self._note(shard, shard.digests())
                except _FAULTS:
                    shard.discard()

    def _note(self, shard: "_Shard", digests: Sequence[str]) -> None:
        self._places.update((digest, (shard, row)) for row, digest in enumerate(digests) if digest)

    def _read(self, images: Images, positions: list[int], put: "_Put") -> None:
        self._index([images.digests[position] for position in positions])
        by_shard = collections.defaultdict(list)
        for position in positions:
            if place := self._places.get(images.digests[position]):
                by_shard[place[0]].append((position, place[1]))
        for shard, pairs in by_shard.items():
            taken, rows = np.array(pairs).T
            digests = [images.digests[position] for position in taken]
            try:
                arrays = shard.read(rows, digests)
                if not all(np.isfinite(array).all() for array in arrays.values()):
                    raise ValueError("A row is not finite.")
            except _FAULTS:
                shard.discard()
                for digest in digests:
                    self._places.pop(digest, None)
            else:
                put(taken.tolist(), arrays)

    def _compute(
        self, images: Images, positions: list[int], put: "_Put", keeps: bool, batch_size: int | None
    ) -> None:
        if not positions:
            return
        alike = collections.defaultdict(list)  # Copies of one image are computed once.
        for position in positions:
            alike[images.digests[position] or position].append(position)
        copies, encoder = list(alike.values()), self._encoder()
        if keeps:
            counts = len(positions), len(images.sources)
            _LOG.info("Extracting %d of %d images with %s", *counts, self.recipe["weights"])

        def finish(stamps: Stamps, arrays: Pooled) -> None:
            nonlocal keeps
            arrays = {name: _narrowed(array, self._dtype) for name, array in arrays.items()}
            rows = [row for row, number in enumerate(stamps) for _ in copies[number]]
            taken = [position for number in stamps for position in copies[number]]
            put(taken, {name: array[rows] for name, array in arrays.items()})
            if keeps and any(stamps.values()):
                # Under the digests of the bytes that were decoded: a file may have changed since.
                digests = [stamp.digest if stamp else "" for stamp in stamps.values()]
                keeps = self._keep(digests, arrays)

        with progress_bar(len(copies), 0, "image", hidden=len(copies) < _FEWEST_FOR_A_BAR) as bar:
            sources = [images.sources[first] for first, *_ in copies]
            encode_in_shards(encoder, sources, batch_size, finish, bar)

    def _keep(self, digests: list[str], arrays: Pooled) -> bool:
        shard = _KeptShard(f"{self._key}-{secrets.token_hex(8)}{_ENDING}")
        try:
            shard.write(digests, arrays)
        except OSError as error:
            _LOG.warning("The features cannot be kept for the next time: %s", error)
            return False
        self._indexed.add(shard.name)
        self._note(shard, digests)
        return True


def _narrowed(array: Any, dtype: type[np.floating]) -> Float[np.ndarray, "rows size"]:
    if dtype is np.float16 and not np.abs(array).max() < np.finfo(dtype).max:
        raise InputError(
            "The frozen blocks' output exceeds half precision. Set finetune.cache=False."
        )
    return np.asarray(array, dtype)


class _KeptShard(NamedTuple):
    """One of the cache's files. Its rows have all arrays side by side."""

    name: str

    @property
    def path(self) -> epath.Path:
        return cache_folder() / "features" / self.name

    def write(self, digests: Sequence[str], arrays: Pooled) -> None:
        widths = json.dumps({name: array.shape[1] for name, array in arrays.items()})
        rows = np.hstack(list(arrays.values()))
        tensors = {"rows": rows, "checksums": _checksums(widths, digests, rows)}
        content = safetensors.numpy.save(tensors, {"widths": widths, "digests": " ".join(digests)})
        self.path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(self.path, content)

    def digests(self) -> list[str]:
        with safetensors.safe_open(self.path, "numpy") as file:
            return file.metadata()["digests"].split(" ")

    def read(self, rows: Int[np.ndarray, " n"], digests: Sequence[str]) -> Pooled:
        with safetensors.safe_open(self.path, "numpy") as file:
            widths, matrix = file.metadata()["widths"], file.get_slice("rows")
            if len(rows) > _MOST_READ_SINGLY:
                values = matrix[:][rows]
            else:
                values = np.concatenate([matrix[row : row + 1] for row in rows.tolist()])
            expected = file.get_tensor("checksums")[rows]
        if not np.array_equal(_checksums(widths, digests, values), expected):
            raise ValueError("A row fails its checksum.")
        mark_used(self.path)
        sizes = json.loads(widths)
        parts = np.split(values, np.cumsum(list(sizes.values()))[:-1], axis=1)
        return dict(zip(sizes, parts, strict=True))

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self.path.unlink()


def _checksums(
    widths: str, digests: Sequence[str], rows: Float[np.ndarray, "n size"]
) -> Int[np.ndarray, " n"]:
    starts = (zlib.crc32(f"{widths}{digest}{rows.dtype}".encode()) for digest in digests)
    return np.array(list(map(zlib.crc32, rows, starts)), np.int64)


class _StoreShard(NamedTuple):
    """One of a user's feature store. Its archive has checksums of its own."""

    path: epath.Path
    arrays: tuple[str, ...]

    def digests(self) -> list[str]:
        return read_arrays(self.path, ["file_digests"])["file_digests"].tolist()

    def read(self, rows: Int[np.ndarray, " n"], digests: Sequence[str]) -> Pooled:
        arrays = read_arrays(self.path, ["file_digests", *self.arrays])
        # The store may have been deleted and made again since its digests were read.
        if arrays.pop("file_digests").take(rows, mode="clip").tolist() != digests:
            raise ValueError("The shard has other images now.")
        return {name: array[rows] for name, array in arrays.items()}

    def discard(self) -> None:
        """It is the user's, so it stays."""


_Shard = _KeptShard | _StoreShard
_Put = Callable[[Sequence[int], Pooled], None]
