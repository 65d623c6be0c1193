"""The wire format: a dataclass of plain values and arrays as one msgpack frame.

A frame is a `uint8` array, because Ray shares those between processes and copies `bytes`.
"""

from typing import Any

import msgpack
import numpy as np

from callboard.core.errors import RunError
from callboard.core.spaces import Array

Frame = Array
_ARRAY, _SCALAR, _TUPLE, _BIG_INTEGER = "~array", "~scalar", "~tuple", "~integer"


def encode(message: Any) -> Frame:
    return pack(vars(message))


def decode[T](frame: Frame, kind: type[T]) -> T:
    """The message in `frame`. Its arrays are read-only, and do not keep the frame alive."""
    try:
        return kind(**unpack(frame))
    except (ValueError, TypeError) as error:
        raise RunError(f"A frame of {frame.size:,} bytes is no whole {kind.__name__}: {error}") from error


def pack(value: Any) -> Frame:
    """Numbers, text, bytes and arrays, in lists, tuples and dicts. Anything else is a TypeError."""
    return np.frombuffer(msgpack.packb(value, default=_pack, strict_types=True), np.uint8)


def unpack(frame: Frame) -> Any:
    return msgpack.unpackb(frame.data, object_hook=_unpack, strict_map_key=False)


def _pack(value: Any) -> Any:
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return {_ARRAY: [value.dtype.str, list(value.shape), value.ravel().view(np.uint8).data]}
    if isinstance(value, np.generic):
        return {_SCALAR: np.asarray(value)}
    if isinstance(value, tuple):
        return {_TUPLE: list(value)}
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, int):  # Beyond 64 bits, as in a generator's state.
        return {_BIG_INTEGER: hex(value)}
    raise TypeError(f"{type(value).__name__} has no wire form")


def _unpack(value: dict[Any, Any]) -> Any:
    if _ARRAY in value:
        dtype, shape, data = value[_ARRAY]
        return np.frombuffer(data, dtype).reshape(shape)
    if _SCALAR in value:
        return value[_SCALAR][()]
    if _TUPLE in value:
        return tuple(value[_TUPLE])
    if _BIG_INTEGER in value:
        return int(value[_BIG_INTEGER], 16)
    return value
