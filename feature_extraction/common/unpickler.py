"""An unpickler whose time and memory are bounded by the file's size, however it is damaged."""

import io
import pickle
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

MAX_GROWTH = 100
_MAX_KEY_PARTS = 100
_MAX_ARGUMENTS = 16
# Plain data needs none of these. They make objects, or take a size on trust.
_REFUSED = ("INST", "OBJ", "NEWOBJ", "NEWOBJ_EX", "EXT1", "EXT2", "EXT4", "BYTEARRAY8", "LONG4")


class LimitError(Exception):
    """Says which limit a file is past, in words that follow its name."""


class Budget:
    """The bytes and items that a file may grow to. A pickle can use one part many times."""

    def __init__(self, file_size: int) -> None:
        self.left = MAX_GROWTH * file_size

    def spend(self, amount: int) -> None:
        self.left -= amount
        if self.left < 0:
            raise LimitError(f"would grow to over {MAX_GROWTH} times its size")


def check_keys(keys: Iterable[Any]) -> None:
    """Refuses huge keys. Hashing a deep tuple overflows the stack, or takes for ever."""
    for key in keys:
        if isinstance(key, tuple | frozenset):
            parts: list[Any] = [key]
            for part in parts:
                if isinstance(part, tuple | frozenset):
                    if len(parts) + len(part) > _MAX_KEY_PARTS + 1:
                        raise LimitError(f"has a key of more than {_MAX_KEY_PARTS} parts")
                    parts.extend(part)


def _guarded(opcode: bytes, check: Callable[[Any], None]) -> dict[int, Callable[[Any], None]]:
    load: Any = pickle._Unpickler.dispatch[opcode[0]]

    def check_and_load(unpickler: Any) -> None:
        check(unpickler)
        load(unpickler)

    return {opcode[0]: check_and_load}


def _check_call(unpickler: Any) -> None:
    arguments = unpickler.stack[-1]
    if not isinstance(arguments, tuple) or len(arguments) > _MAX_ARGUMENTS:
        raise ValueError("a call's arguments are not a short tuple")
    unpickler.budget.spend(sum(len(a) for a in arguments if isinstance(a, str | bytes | list)))


def _check_state(unpickler: Any) -> None:
    if not hasattr(unpickler.stack[-2], "__setstate__"):
        raise ValueError("it sets attributes on plain data")


class _Instructions(dict):
    def __missing__(self, opcode: int) -> None:
        raise ValueError(f"byte {opcode:#04x} is no instruction for plain data")


class BoundedUnpickler(pickle._Unpickler):
    """The Python unpickler, as it can be checked at each step. For one wrong byte in a memo index,
    the C one fills gigabytes. Subclasses must restrict `find_class`.
    """

    dispatch: ClassVar[dict[int, Any]] = _Instructions(
        {
            opcode: load
            for opcode, load in pickle._Unpickler.dispatch.items()
            if bytes([opcode]) not in [getattr(pickle, name) for name in _REFUSED]
        }
        # After a mark, the stack holds only what has come since.
        | _guarded(pickle.SETITEM, lambda reader: check_keys(reader.stack[-2:-1]))
        | _guarded(pickle.SETITEMS, lambda reader: check_keys(reader.stack[::2]))
        | _guarded(pickle.DICT, lambda reader: check_keys(reader.stack[::2]))
        | _guarded(pickle.ADDITEMS, lambda reader: check_keys(reader.stack))
        | _guarded(pickle.FROZENSET, lambda reader: check_keys(reader.stack))
        | _guarded(pickle.REDUCE, _check_call)
        | _guarded(pickle.BUILD, _check_state)
    )

    def __init__(self, file: io.BytesIO, budget: Budget) -> None:
        # The encoding is for text pickled by Python 2, as the field's oldest files are.
        super().__init__(file, encoding="utf-8")
        self.budget = budget
