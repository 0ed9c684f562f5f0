"""Reads `torch.save` files, zip and legacy, without PyTorch and without running their code.

A pickle can reach code only through the names that it imports. Here every allowed name maps to a
stand-in that builds plain data, and any other name is refused.
"""

import dataclasses
import io
import math
import pickle
import zipfile
from collections.abc import Callable
from typing import Any

import numpy as np
from etils import epath

from feature_extraction.errors import InputError, first_line
from feature_extraction.folders import BinaryFile

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGE_TYPES = {
    "DoubleStorage": "f8",
    "FloatStorage": "f4",
    "HalfStorage": "f2",
    "BFloat16Storage": "u2",
    "LongStorage": "i8",
    "IntStorage": "i4",
    "ShortStorage": "i2",
    "CharStorage": "i1",
    "ByteStorage": "u1",
    "BoolStorage": "b1",
}


def read_torch_file(path: epath.Path) -> Any:
    """The saved object, with every tensor as a NumPy array."""
    if not path.exists() or path.is_dir():
        raise InputError(f"There is no file {path}.")
    with path.open("rb") as file:
        is_zip = file.read(4) == b"PK\x03\x04"
        file.seek(0)
        try:
            return _realise(_read_zip(file) if is_zip else _read_legacy(file), {})
        except _ForbiddenNameError as error:
            raise InputError(
                f"{path} asks for {error}, which is not plain data, so it was not loaded. "
                "Save only tensors, arrays, lists, dicts, text and numbers."
            ) from None
        except Exception as error:  # A damaged pickle can raise nearly anything.
            raise InputError(
                f"{path} is damaged or was not written by torch.save: {first_line(error)}."
            ) from error


class _ForbiddenNameError(Exception):
    pass


@dataclasses.dataclass
class _Storage:
    """A tensor's memory. The legacy form gives the bytes only after the pickle."""

    code: str
    content: bytes = b""
    byte_order: str = "<"

    def values(self) -> np.ndarray:
        values = np.frombuffer(self.content, self.byte_order + self.code)
        is_bfloat16 = self.code == "u2"
        return (values.astype(np.uint32) << 16).view(np.float32) if is_bfloat16 else values


class _Tensor:
    def __init__(
        self, storage: _Storage, offset: int, shape: tuple, strides: tuple, *_: Any
    ) -> None:
        self.view = storage, offset, shape, strides

    def build(self) -> np.ndarray:
        storage, offset, shape, strides = self.view
        values = storage.values()
        if math.prod(shape) > values.size:
            raise ValueError("a tensor is larger than its storage")
        # Unlike as_strided, this constructor checks that the view stays inside the buffer.
        size = values.itemsize
        view = np.ndarray(shape, values.dtype, values, offset * size, [s * size for s in strides])
        return view.astype(values.dtype.newbyteorder("="))


class _Dtype:
    """NumPy's own dtype would trust a pickled state, which can declare raw bytes to be pointers."""

    def __init__(self, code: str, *_: Any) -> None:
        self.dtype = np.dtype(code)
        if self.dtype.kind not in "biufUSO":
            raise _ForbiddenNameError(f"the NumPy type {self.dtype}")

    def __setstate__(self, state: tuple) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    def __init__(self, *_: Any) -> None:
        self.state: tuple = ()

    def __setstate__(self, state: tuple) -> None:
        self.state = state

    def build(self) -> np.ndarray:
        _, shape, stand_in, is_fortran, content = self.state
        if isinstance(content, list):
            return np.array(content, dtype=object).reshape(shape)
        values = np.frombuffer(content, stand_in.dtype)
        return values.reshape(shape, order="F" if is_fortran else "C")


class _Mapping(dict):
    def __setstate__(self, state: Any) -> None:
        """Drops the `_metadata` attribute of a state dict."""


def _scalar(stand_in: _Dtype, content: bytes) -> Any:
    return np.frombuffer(content, stand_in.dtype)[0].item() if content else ""


_ALLOWED: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": _Mapping,
    "torch._utils._rebuild_tensor": _Tensor,
    "torch._utils._rebuild_tensor_v2": _Tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _Array,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy._core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy._core.multiarray.scalar": _scalar,
    # How pickle protocol 2 spells bytes.
    "_codecs.encode": lambda text, _: text.encode("latin-1"),
    "__builtin__.bytes": lambda: b"",
}


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryFile) -> None:
        # The encoding is for text pickled by Python 2, as the field's oldest files are.
        super().__init__(file, encoding="utf-8")
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _STORAGE_TYPES:
            return _STORAGE_TYPES[name]
        stand_in = _ALLOWED.get(f"{module}.{name}")
        if stand_in is None:
            raise _ForbiddenNameError(f"{module}.{name}")
        # A new function each time: a pickle can set attributes on what it is given.
        return lambda *arguments: stand_in(*arguments)

    def persistent_load(self, pid: Any) -> _Storage:
        _, code, key, _, _, *view = pid
        if code not in _STORAGE_TYPES.values() or any(view):
            raise ValueError("a storage is of an unknown kind")
        return self.storages.setdefault(key, _Storage(code))


def _read_zip(file: BinaryFile) -> Any:
    with zipfile.ZipFile(file) as archive:
        members = {name.partition("/")[2]: name for name in archive.namelist()}
        if "data.pkl" not in members:
            raise ValueError("the archive has no data.pkl")
        is_big = "byteorder" in members and archive.read(members["byteorder"]) == b"big"
        unpickler = _Unpickler(io.BytesIO(archive.read(members["data.pkl"])))
        saved = unpickler.load()
        for key, storage in unpickler.storages.items():
            storage.content = archive.read(members[f"data/{key}"])
            storage.byte_order = ">" if is_big else "<"
    return saved


def _read_legacy(file: BinaryFile) -> Any:
    if file.read(1) != pickle.PROTO:
        raise ValueError("it is neither a zip archive nor a pickle")
    file.seek(0)
    magic = _Unpickler(file).load()
    if not isinstance(magic, int) or magic != _LEGACY_MAGIC:
        raise ValueError("it lacks PyTorch's header")
    for _ in ("protocol version", "system information"):
        _Unpickler(file).load()
    unpickler = _Unpickler(file)
    saved = unpickler.load()
    for key in _Unpickler(file).load():
        storage = unpickler.storages[key]
        count = file.read(8)
        size = int.from_bytes(count, "little") * np.dtype(storage.code).itemsize
        storage.content = file.read(size)
        if len(count) < 8 or len(storage.content) < size:
            raise EOFError("it ends in the middle of a tensor")
    return saved


def _realise(item: Any, done: dict[int, Any]) -> Any:
    """Turns stand-ins into arrays. `done` keeps shared parts from being built again and again."""
    if not isinstance(item, _Tensor | _Array | dict | list | tuple):
        return item
    if id(item) not in done:
        if isinstance(item, _Tensor | _Array):
            done[id(item)] = item.build()
        elif isinstance(item, dict):
            done[id(item)] = {key: _realise(value, done) for key, value in item.items()}
        else:
            done[id(item)] = type(item)(_realise(value, done) for value in item)
    return done[id(item)]
