"""Reads `torch.save` files, zip and legacy, without PyTorch and without running their code.

A pickle can reach code only through the names that it imports. Here every allowed name maps to a
stand-in that builds plain data, and any other name is refused.
"""

import dataclasses
import io
import math
import pickle
import re
import sys
import zipfile
from collections.abc import Callable
from typing import Any

import numpy as np
from etils import epath

from feature_extraction.common.errors import InputError, first_line
from feature_extraction.common.unpickler import BoundedUnpickler, Budget, LimitError, check_keys

# The field's files are 2 deep, and a training checkpoint about 5.
_MAX_DEPTH = 100
_POINTER_SIZE = 8
_ZIP_START = b"PK\x03\x04"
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
    """Returns the saved object, with every tensor as a NumPy array."""
    if not path.exists() or path.is_dir():
        raise InputError(f"There is no file {path}.")
    with path.open("rb") as file:
        start = file.read(4)
    is_known = start.startswith((_ZIP_START, pickle.PROTO))
    # The file is read whole, so that no length in it can ask for more than there is.
    content = path.read_bytes() if is_known else b""
    try:
        if not is_known:
            raise ValueError("it is neither a zip archive nor a pickle")
        budget = Budget(len(content))
        read = _read_zip if start == _ZIP_START else _read_legacy
        saved = read(io.BytesIO(content), budget)
        del content
        return _realise([saved], budget, _MAX_DEPTH)[0]
    except _ForbiddenNameError as error:
        raise InputError(
            f"{path} asks for {first_line(error)[:100]}, which is not plain data, so it was not "
            "loaded. Save only tensors, arrays, lists, dicts, text and numbers."
        ) from None
    except LimitError as error:
        raise InputError(
            f"{path} {error}, which is past the limit. If it is not damaged, save the data "
            "flat and uncompressed."
        ) from None
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise InputError(
            f"{path} is damaged or was not written by torch.save: {first_line(error)[:200]}."
        ) from error


class _ForbiddenNameError(Exception):
    pass


@dataclasses.dataclass
class _Storage:
    """A tensor's memory. The legacy form gives the bytes only after the pickle."""

    code: str
    content: bytes = b""
    byte_order: str = "<"


def _sizes(numbers: Any) -> tuple[int, ...]:
    """Returns the numbers if they are sizes. Unchecked, a list times a number could be huge."""
    if len(numbers) > 64 or not all(isinstance(n, int) and 0 <= n < 2**63 for n in numbers):
        raise ValueError("an array's shape is not a few whole numbers")
    return tuple(numbers)


class _Tensor:
    def __init__(
        self, storage: _Storage, offset: int, shape: tuple, strides: tuple, *_: Any
    ) -> None:
        self.view = storage, offset, shape, strides

    def build(self) -> np.ndarray:
        storage, offset, shape, strides = self.view
        values = np.frombuffer(storage.content, storage.byte_order + storage.code)
        if math.prod(_sizes(shape)) > values.size:
            raise ValueError("a tensor is larger than its storage")
        start, *steps = (n * values.itemsize for n in (*_sizes([offset]), *_sizes(strides)))
        # Python's integers cannot overflow, as NumPy's own check can.
        last = start + sum((n - 1) * step for n, step in zip(shape, steps, strict=True))
        if all(shape) and last >= values.nbytes:
            raise ValueError("a tensor reaches outside its storage")
        view = np.ndarray(shape, values.dtype, values, start, steps)
        if storage.code == "u2":  # bfloat16 is the upper half of a float32.
            return np.asarray(view.astype(np.uint32) << 16).view(np.float32)
        return view.astype(values.dtype.newbyteorder("="))


class _Dtype:
    """Stands in for NumPy's dtype, whose pickled state can declare raw bytes to be pointers."""

    def __init__(self, code: str, *_: Any) -> None:
        if not re.fullmatch(r"[biufUSO]\d{1,9}", code):
            raise _ForbiddenNameError(f"the NumPy type {code}")
        self.dtype = np.dtype("O" if code[0] == "O" else code)

    def values(self, content: bytes) -> np.ndarray:
        is_text = self.dtype.kind == "U"
        if is_text and np.any(np.frombuffer(content, self.dtype.str[0] + "u4") > sys.maxunicode):
            raise ValueError("its text is not Unicode")
        return np.frombuffer(content, self.dtype)

    def __setstate__(self, state: tuple) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    def __init__(self, *_: Any) -> None:
        self.state: tuple = ()

    def __setstate__(self, state: tuple) -> None:
        self.state = state

    def build(self, realise: Callable[[list], list]) -> np.ndarray:
        _, shape, stand_in, is_fortran, content = self.state
        if isinstance(content, list):
            return np.fromiter(realise(content), object).reshape(_sizes(shape))
        return stand_in.values(content).reshape(_sizes(shape), order="F" if is_fortran else "C")


class _Mapping(dict):
    def __init__(self, items: list | None = None) -> None:
        """Takes an OrderedDict's items, as Python 2 pickled them."""
        if not isinstance(items, list | None):
            raise ValueError("a mapping's items are not a list")
        check_keys(key for key, _ in items or [])
        super().__init__(items or [])

    def __setstate__(self, state: Any) -> None:
        """Drops the `_metadata` attribute of a state dict."""


def _scalar(stand_in: _Dtype, content: bytes) -> Any:
    return stand_in.values(content)[0].item() if content else ""


_SIZED = (str, bytes, set, frozenset)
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
    # Pickle protocol 2 spells bytes with these two.
    "_codecs.encode": lambda text, _: text.encode("latin-1"),
    "__builtin__.bytes": lambda: b"",
}


class _Unpickler(BoundedUnpickler):
    def __init__(self, file: io.BytesIO, budget: Budget) -> None:
        super().__init__(file, budget)
        self.storages: dict[str | int, _Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _STORAGE_TYPES:
            return _STORAGE_TYPES[name]
        stand_in = _ALLOWED.get(f"{module}.{name}")
        if stand_in is None:
            raise _ForbiddenNameError(f"{module}.{name}")
        # The class itself is not returned, since a pickle could call its __setstate__.
        return lambda *arguments: stand_in(*arguments)

    def persistent_load(self, pid: Any) -> _Storage:
        _, code, key, _, _, *view = pid[:7]
        if code not in _STORAGE_TYPES.values() or any(view) or not isinstance(key, str | int):
            raise ValueError("a storage is of an unknown kind")
        return self.storages.setdefault(key, _Storage(code))


def _read_zip(file: io.BytesIO, budget: Budget) -> Any:
    with zipfile.ZipFile(file) as archive:
        members = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}

        def read(name: str) -> bytes:
            if name not in members:
                raise ValueError(f"the archive has no {name}")
            entry = members[name]
            # zipfile bounds what the other methods give only after it has it all.
            if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError("its compression is not one that PyTorch reads")
            budget.spend(entry.file_size)
            with archive.open(entry) as member:
                return member.read(entry.file_size)

        unpickler = _Unpickler(io.BytesIO(read("data.pkl")), budget)
        is_big = "byteorder" in members and read("byteorder") == b"big"
        saved = unpickler.load()
        for key, storage in unpickler.storages.items():
            storage.content = read(f"data/{key}")
            storage.byte_order = ">" if is_big else "<"
    return saved


def _read_legacy(file: io.BytesIO, budget: Budget) -> Any:
    magic = _Unpickler(file, budget).load()
    if not isinstance(magic, int) or magic != _LEGACY_MAGIC:
        raise ValueError("it lacks PyTorch's header")
    for _ in ("protocol version", "system information"):
        _Unpickler(file, budget).load()
    unpickler = _Unpickler(file, budget)
    saved = unpickler.load()
    for key in _Unpickler(file, budget).load():
        check_keys([key])
        storage = unpickler.storages[key]
        count = file.read(8)
        size = int.from_bytes(count, "little") * np.dtype(storage.code).itemsize
        storage.content = file.read(size)
        if len(count) < 8 or len(storage.content) < size:
            raise EOFError("it ends in the middle of a tensor")
    return saved


def _realise(items: Any, budget: Budget, depth_left: int) -> list:
    """Turns stand-ins into arrays. A shared part is built anew, and paid for, at each use."""
    if depth_left < 0:
        raise LimitError(f"is nested more than {_MAX_DEPTH} deep")
    budget.spend(sum(_POINTER_SIZE + (len(i) if isinstance(i, _SIZED) else 0) for i in items))
    built = []
    for item in items:
        if isinstance(item, dict):
            item = dict(zip(item, _realise(item.values(), budget, depth_left - 1), strict=True))
        elif isinstance(item, list | tuple):
            item = type(item)(_realise(item, budget, depth_left - 1))
        elif isinstance(item, _Tensor):
            item = item.build()
            budget.spend(item.nbytes)
        elif isinstance(item, _Array):
            item = item.build(lambda objects: _realise(objects, budget, depth_left - 1))
            budget.spend(item.nbytes)
        built.append(item)
    return built
