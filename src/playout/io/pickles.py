"""Pickles of plain data and NumPy arrays, which some public data sets are.

Loading a pickle can call anything that the file names. Here every name is refused but the few
that NumPy writes, and those get stand-ins that check their arguments. The unpickler is the
standard library's Python one: its C twin allocates whatever a damaged file asks for, and has
no place to stop a key whose hash would take for ever.
"""

import io
import math
import pickle
import re
from collections.abc import Callable
from functools import lru_cache, partial
from typing import IO, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from playout.errors import InputError, brief
from playout.io import limits

_POINTER = 8  # bytes
_LEAVES = frozenset({int, float, bool, type(None)})
_STEPS = pickle._Unpickler.dispatch
_KEYS = {
    pickle.SETITEM[0]: slice(-2, -1),
    **dict.fromkeys(pickle.SETITEMS + pickle.DICT, slice(0, None, 2)),
    **dict.fromkeys(pickle.ADDITEMS + pickle.FROZENSET, slice(None)),
}
"""For each step that hashes, where on the stack its keys are."""
# Instances, extensions, outside buffers, persistent ids, and integers of hundreds of digits.
_UNPLAIN = b"\x81\x92io\x82\x83\x84\x97\x98PQ\x8b"


def load_pickle(
    file: IO[bytes], where: object, room: limits.Size, array: Callable[[NDArray[Any]], Any] = np.asarray
) -> Any:
    """The file's data, with `array` applied to each array. Each use of a part counts towards `room`."""
    try:
        unpickler = _Unpickler(file.read(), where, room, array)
        return unpickler.settle(unpickler.load())
    except InputError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        known = isinstance(error, pickle.UnpicklingError)
        cause = str(error)[:200] if known else "it is cut short, damaged or something else"
        raise InputError(f"{where} is not a pickle of plain data: {cause}") from None


class _Pending:
    """A dtype or an array, which a pickle makes empty and then gives its state."""

    def __init__(self, code: str | None) -> None:
        self.code = code
        self.value: Any = None


@lru_cache(maxsize=64)
def _dtype(code: str) -> np.dtype[Any]:
    if not re.fullmatch(r"[<>=|]([biufSU][1-9]\d{0,3}|O[48]?)", code):
        raise pickle.UnpicklingError(f"it holds an array of {brief(code)}, where numbers were expected")
    return np.dtype(object if code[1] == "O" else code)


def _hashing(step: Callable[[Any], None], keys: slice, unpickler: Any) -> None:
    for key in unpickler.stack[keys]:
        _key(key)
    step(unpickler)


def _key(value: Any, depth: int = 0) -> Any:
    """`value`, once it is known to be quick to hash."""
    if type(value) is tuple:
        if depth >= 2 or len(value) > limits.NESTING:
            raise pickle.UnpicklingError("it has a key that is a long or deeply nested tuple")
        for part in value:
            _key(part, depth + 1)
    return value


class _Unpickler(pickle._Unpickler):
    stack: list[Any]

    def __init__(self, data: bytes, where: object, room: limits.Size, array: Callable[[Any], Any]) -> None:
        super().__init__(io.BytesIO(data), encoding="latin-1")  # Python 2 wrote bytes as text
        self.where, self.room, self.array, self.spent = where, room, array, 0
        self.settled: dict[int, tuple[Any, Any, int]] = {}

    def find_class(self, module: str, name: str) -> Any:
        stand_ins = {
            "numpy.dtype": lambda code, *flags: _Pending(str.strip(code)),
            "numpy.ndarray": None,
            "numpy.core.multiarray._reconstruct": lambda *empty: _Pending(None),
            "numpy.core.multiarray.scalar": lambda dtype, data: self._numbers(data, dtype).item(),
            "numpy.core.numeric._frombuffer": self._from_buffer,
            "_codecs.encode": lambda text, encoding: text,
            "__builtin__.bytes": lambda: b"",
            "collections.OrderedDict": lambda pairs=(): {_key(key): value for key, value in pairs},
        }
        if (key := f"{module}.{name}".replace("numpy._core", "numpy.core")) not in stand_ins:
            raise pickle.UnpicklingError(f"it asks for {brief(f'{module}.{name}')}, which is not plain data")
        return stand_ins[key]

    def _build(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        if not isinstance(target, _Pending):
            raise pickle.UnpicklingError("it sets the state of something that is no array")
        if target.code is not None:
            target.value = _dtype(str.strip(state[1]) + target.code)  # the byte order comes first
            return
        shape, dtype, fortran, data = state[-4:]
        if dtype.value.hasobject:
            target.value = shape, data
        else:
            target.value = self._from_buffer(data, dtype, shape, "F" if fortran else "C").value

    dispatch: ClassVar[dict[int, Any]] = {
        **{code: step for code, step in _STEPS.items() if code not in _UNPLAIN},
        **{code: partial(_hashing, _STEPS[code], keys) for code, keys in _KEYS.items()},
        pickle.BUILD[0]: _build,
        pickle.BYTEARRAY8[0]: _STEPS[pickle.BINBYTES8[0]],  # which allocates no more than there is to read
    }

    def _numbers(self, data: bytes | str, dtype: _Pending) -> NDArray[Any]:
        if isinstance(data, str):
            self._spend(len(data))
            data = data.encode("latin-1")
        if not isinstance(dtype.value, np.dtype):
            raise pickle.UnpicklingError("it holds an array with no type")
        return np.frombuffer(data, dtype.value)

    def _from_buffer(self, data: bytes | str, dtype: _Pending, shape: Any, order: Any) -> _Pending:
        made = _Pending(None)
        made.value = self._numbers(data, dtype).reshape(_sizes(shape), order=order)
        return made

    def _spend(self, size: int) -> None:
        self.spent += size
        self.room.check(self.spent, self.where)

    def settle(self, value: Any, depth: int = 0) -> Any:
        """`value` with its arrays in place. A part that occurs twice is made once, and paid for twice."""
        if type(value) in _LEAVES:
            return value
        if isinstance(value, str | bytes):
            self._spend(len(value.encode() if isinstance(value, str) else value))  # half a pair fails here
            return value
        if depth >= limits.NESTING:
            raise limits.too_deep(self.where)
        if (known := self.settled.get(id(value))) is not None:
            self._spend(known[2])
            return known[1]
        before = self.spent
        made = self._array(value.value, depth) if isinstance(value, _Pending) else self._parts(value, depth)
        self.settled[id(value)] = value, made, self.spent - before
        return made

    def _parts(self, value: Any, depth: int) -> Any:
        if not isinstance(value, dict | list | tuple | set | frozenset):
            raise pickle.UnpicklingError("it holds a function or a class")
        self._spend(_POINTER * (len(value) + 7))
        if isinstance(value, dict):
            return {self.settle(key, depth + 1): self.settle(part, depth + 1) for key, part in value.items()}
        if _LEAVES.issuperset(map(type, value)):
            return value
        return type(value)([self.settle(part, depth + 1) for part in value])

    def _array(self, state: Any, depth: int) -> Any:
        if isinstance(state, np.dtype):
            return state
        if isinstance(state, tuple):
            parts = self.settle(state[1], depth + 1)
            state = np.fromiter(parts, object, len(parts)).reshape(_sizes(state[0]))
        self._spend(max(state.itemsize, _POINTER) * math.prod(max(size, 1) for size in state.shape))
        return self.array(state)


def _sizes(shape: Any) -> tuple[int, ...]:
    if type(shape) is not tuple or not all(type(size) is int for size in shape):
        raise pickle.UnpicklingError("it holds an array with no shape")
    return shape
