"""Evaluates any model's score matrix, from an `.npz` file that is read a few rows at a time."""

import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np
from etils import epath
from jaxtyping import Bool, Float, Int

from feature_extraction.errors import InputError, first_line
from feature_extraction.folders import NPZ_FAULTS, BinaryFile, PathLike, as_path, read_arrays
from hidc_tce_jax.evaluation.candidates import Candidates
from hidc_tce_jax.evaluation.curves import best_bias
from hidc_tce_jax.evaluation.protocols import closed_world_protocols
from hidc_tce_jax.evaluation.results import check_top_k, make_results
from hidc_tce_jax.evaluation.summary import (
    NonFiniteScoresError,
    Summary,
    rows_per_chunk,
    summarise,
)


def evaluate_scores(
    scores: PathLike, *, top_k: int = 1, val_scores: PathLike | None = None
) -> dict[str, Any]:
    """Every protocol's figures, in percent, with each column of the matrix as a candidate.

    Args:
        scores: An `.npz` file with `scores` (N x P, higher is better), `labels` (N columns),
            `pairs` (P x 2 indices or names) and `seen` (P booleans).
        top_k: An image is right if its pair is among this many.
        val_scores: A like file for the validation images, on which the bias is chosen.
    """
    summary = _summarise_file(as_path(scores), top_k)
    bias = None
    if val_scores is not None:
        bias = best_bias(_summarise_file(as_path(val_scores), 1), "closed_world")
    return {**make_results(summary, [closed_world_protocols(summary, bias)]), "bias": bias}


def _summarise_file(path: epath.Path, top_k: int) -> Summary:
    labels, pairs, seen = _read_labels(path)
    check_top_k(top_k, len(pairs))
    order = np.lexsort((pairs[:, 1], pairs[:, 0], ~seen))
    candidates = Candidates(pairs[order], (int(seen.sum()), int((~seen).sum()), 0, 0))
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            if "scores.npy" not in archive.namelist():
                raise InputError(f"{path} lacks scores.")
            with archive.open("scores.npy") as member:
                chunks = _read_rows(path, member, (len(labels), len(pairs)))
                ordered = (chunk[:, order] for chunk in chunks)
                return summarise(ordered, np.argsort(order)[labels], candidates, top_k)
    except NonFiniteScoresError as error:
        raise InputError(f"{path}: {error}. Use -inf to rule a pair out.") from error
    except InputError:
        raise
    except NPZ_FAULTS as error:
        raise InputError(f"{path} is damaged: {first_line(error)}.") from error


def _read_labels(
    path: epath.Path,
) -> tuple[Int[np.ndarray, " images"], Int[np.ndarray, "pairs 2"], Bool[np.ndarray, " pairs"]]:
    labels, pairs, seen = read_arrays(path, ["labels", "pairs", "seen"]).values()
    if pairs.ndim != 2 or pairs.shape[1] != 2:
        raise InputError(f"{path}: pairs must be P x 2 (attribute, object), not {pairs.shape}.")
    # Numbering each column makes names as good as indices.
    pairs = np.stack([np.unique(part, return_inverse=True)[1] for part in pairs.T], axis=1)
    if len(np.unique(pairs, axis=0)) < len(pairs):
        raise InputError(f"{path}: pairs lists a pair twice. Give each pair one column.")
    if (
        seen.shape != (len(pairs),)
        or seen.dtype.kind not in "biuf"
        or not np.isin(seen, (0, 1)).all()
    ):
        raise InputError(f"{path}: seen must hold True or False for each of {len(pairs)} pairs.")
    if labels.ndim != 1 or not len(labels) or labels.dtype.kind not in "iuf":
        raise InputError(f"{path}: labels must hold one column number for each image.")
    if len(wrong := np.flatnonzero(~np.isin(labels, np.arange(len(pairs))))):
        raise InputError(
            f"{path}: labels[{wrong[0]}] is {labels[wrong[0]]}, but the columns are numbered "
            f"0 to {len(pairs) - 1}."
        )
    return labels.astype(np.int64), pairs, seen.astype(bool)


def _read_rows(
    path: epath.Path, file: BinaryFile, expected: tuple[int, int]
) -> Iterator[Float[np.ndarray, "_ pairs"]]:
    npy = np.lib.format
    is_first_version = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, by_column, dtype = read_header(file)
    if shape != expected or dtype.kind not in "fiu":
        raise InputError(
            f"{path}: scores must be numbers, {expected[0]} images x {expected[1]} pairs; "
            f"found {dtype} with shape {shape}."
        )
    images, pairs = expected
    step = rows_per_chunk(images, pairs)
    # A transposed array is saved column by column, so its rows cannot be read in turn.
    whole = np.frombuffer(file.read(), dtype).reshape(pairs, images).T if by_column else None
    for start in range(0, images, step):
        count = min(step, images - start)
        if whole is None:
            rows = np.frombuffer(file.read(count * pairs * dtype.itemsize), dtype)
        else:
            rows = whole[start : start + count]
        kind = np.float32 if np.can_cast(dtype, np.float32) else np.float64
        yield rows.reshape(count, pairs).astype(kind, copy=False)
