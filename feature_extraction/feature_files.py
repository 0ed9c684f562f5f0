"""Opens features in any of the forms that users keep them in."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath

from feature_extraction.common.errors import InputError
from feature_extraction.common.folders import PathLike, as_path, read_arrays
from feature_extraction.common.lists import split_names
from feature_extraction.common.torch_file import read_torch_file
from feature_extraction.store import Features, read_store


def load_features(path: PathLike, *, array: str | Sequence[str] = "features") -> Features:
    """Opens a feature store, an `.npz` file, or a `torch.save` cache such as `features.t7`.

    Args:
        path: The store or file. A file holds `files` (N relative paths) and arrays of N x D.
        array: The array to read, or several to join, as a list or with commas. A store also takes
            patterns such as "stage*_std". "all" is a store's every array, and a file's `features`.

    Example:
        >>> stored = load_features("store")
        >>> stored.features.ndim, len(stored.features) == len(stored.files)
        (2, True)
    """
    names = split_names(array)
    source = as_path(path)
    if not source.exists():
        raise InputError(f"There is no feature store or file {source}.")
    if source.is_dir():
        return read_store(source, names)
    names = tuple("features" if name == "all" else name for name in names or ["features"])
    if source.suffix.lower() == ".npz":
        saved = read_arrays(source, [*names, "files"])
    else:
        saved = read_torch_file(source)
        if not isinstance(saved, dict) or not {*names, "files"} <= saved.keys():
            needed = ", ".join(names)
            raise InputError(f"{source} is not a feature cache: it needs {needed} and files.")
    files = _file_names(source, saved["files"])
    matrices = [_matrix(source, saved[name], len(files)) for name in names]
    features = np.hstack(matrices) if len(matrices) > 1 else matrices[0]
    return Features(np.require(features, np.float32, ["C", "W", "E"]), files, arrays=names)


def _file_names(source: epath.Path, files: Any) -> list[str]:
    names = files.tolist() if isinstance(files, np.ndarray) else files
    if not isinstance(names, list | tuple) or not all(isinstance(n, str | bytes) for n in names):
        raise InputError(f"{source}: files must be a list of paths.")
    return [os.fsdecode(name).replace("\\", "/").removeprefix("./") for name in names]


def _matrix(source: epath.Path, values: Any, files: int) -> np.ndarray:
    if not isinstance(values, np.ndarray) or values.ndim != 2 or values.dtype.kind not in "fiu":
        raise InputError(f"{source}: features must be an N x D array of numbers.")
    if len(values) != files:
        raise InputError(f"{source} has {len(values)} rows of features for {files} files.")
    return values
