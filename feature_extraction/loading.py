"""Opens features in any of the forms that users keep them in."""

import os
from typing import Any

import numpy as np
from etils import epath

from feature_extraction.errors import InputError
from feature_extraction.folders import PathLike, as_path, read_arrays
from feature_extraction.store import Features, read_store
from feature_extraction.torch_file import read_torch_file


def load_features(path: PathLike, *, array: str = "features") -> Features:
    """Opens a feature store, an `.npz` file, or a `torch.save` cache such as `features.t7`.

    A file must hold `files` (N relative paths) and the named array (N x D).
    """
    source = as_path(path)
    if not source.exists():
        raise InputError(f"There is no feature store or file {source}.")
    if source.is_dir():
        return read_store(source, array)
    if source.suffix.lower() == ".npz":
        saved = read_arrays(source, [array, "files"])
    else:
        saved = read_torch_file(source)
        if not isinstance(saved, dict) or not {array, "files"} <= saved.keys():
            raise InputError(f"{source} is not a feature cache: it needs {array} and files.")
    return _checked(source, saved[array], saved["files"])


def _checked(source: epath.Path, features: Any, files: Any) -> Features:
    if (
        not isinstance(features, np.ndarray)
        or features.ndim != 2
        or features.dtype.kind not in "fiu"
    ):
        raise InputError(f"{source}: features must be an N x D array of numbers.")
    names = files.tolist() if isinstance(files, np.ndarray) else files
    if not isinstance(names, list | tuple) or not all(isinstance(n, str | bytes) for n in names):
        raise InputError(f"{source}: files must be a list of paths.")
    if len(names) != len(features):
        raise InputError(f"{source} has {len(features)} rows of features for {len(names)} files.")
    paths = [os.fsdecode(name).replace("\\", "/").removeprefix("./") for name in names]
    return Features(np.require(features, np.float32, ["C", "W", "E"]), paths)
