"""A matrix that is slow to make, kept in the cache as one mapped file."""

import contextlib
import json
import logging
import zlib
from collections.abc import Callable, Iterable

import numpy as np
from etils import epath
from jaxtyping import Shaped

from feature_extraction.common.cache_folder import in_turn, mark_used, trim
from feature_extraction.common.folders import whole_file

Blocks = Callable[[], Iterable[Shaped[np.ndarray, "_ ..."]]]

_LOG = logging.getLogger(__name__)
_HEADER_BYTES = 256  # At a multiple of 64, JAX takes the rows without a copy.
# Checking a larger matrix would take longer than the search, so only its length is checked.
_MAX_CHECKED_BYTES = 2**26


def read_mapped(path: epath.Path, state: str) -> Shaped[np.ndarray, "rows ..."] | None:
    """Returns the matrix if it is whole and was written for this digest of its sources' state."""
    with contextlib.suppress(OSError, ValueError, TypeError), path.open("rb") as file:
        written_for, dtype, shape, checksum = json.loads(file.read(_HEADER_BYTES))
        matrix = np.asarray(np.memmap(file, dtype, "r", _HEADER_BYTES)).reshape(shape)
        if written_for == state and (
            matrix.nbytes > _MAX_CHECKED_BYTES or zlib.crc32(matrix.view(np.uint8).data) == checksum
        ):
            mark_used(path)
            return matrix
    return None


def mapped(
    path: epath.Path, state: str, rows: int, blocks: Blocks
) -> Shaped[np.ndarray, "rows ..."]:
    """Returns the stacked blocks from the file, which is written unless it is current.

    Only one block is in memory at a time, unless the disk is full.
    """
    if (matrix := read_mapped(path, state)) is not None:
        return matrix
    try:
        with in_turn(path):
            if read_mapped(path, state) is None:  # Another process may have made it meanwhile.
                _write(path, state, rows, blocks())
            if (matrix := read_mapped(path, state)) is not None:
                trim()  # The matrix stays mapped even if its file goes.
                return matrix
    except OSError as error:
        _LOG.warning("An index cannot be kept for the next search: %s", error)
    return np.concatenate(list(blocks()))


def _write(
    path: epath.Path, state: str, rows: int, blocks: Iterable[Shaped[np.ndarray, "_ ..."]]
) -> None:
    with whole_file(path) as file:
        file.seek(_HEADER_BYTES)
        checksum = 0
        for block in blocks:
            file.write(content := block.tobytes())
            checksum = zlib.crc32(content, checksum)
        file.seek(0)
        header = json.dumps([state, block.dtype.str, [rows, *block.shape[1:]], checksum])
        file.write(header.encode().ljust(_HEADER_BYTES))
