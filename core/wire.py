"""The wire format: a dataclass of plain values and arrays as one msgpack frame.

A frame is a `uint8` array, because Ray shares those between processes and copies `bytes`.
"""

from typing import Any, TypeVar

import msgpack
import numpy as np

from callboard.core.errors import RunError
from callboard.core.spaces import Array

T = TypeVar("T")
Frame = Array
_ARRAY, _BIG_INTEGER = "~array", "~integer"


def encode(message: Any) -> Frame:
    return np.frombuffer(msgpack.packb(vars(message), default=_pack), np.uint8)


def decode(frame: Frame, kind: type[T]) -> T:
    """The message in `frame`. Its arrays are read-only, and do not keep the frame alive."""
    try:
        return kind(**msgpack.unpackb(frame.data, object_hook=_unpack))
    except (ValueError, TypeError) as error:
        raise RunError(f"A frame of {frame.size:,} bytes is no whole {kind.__name__}: {error}") from error


def _pack(value: Any) -> Any:
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return {_ARRAY: [value.dtype.str, value.shape, value.ravel().view(np.uint8).data]}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, int):  # Beyond 64 bits, as in a generator's state.
        return {_BIG_INTEGER: hex(value)}
    raise TypeError(f"{type(value).__name__} has no wire form")


def _unpack(value: dict[str, Any]) -> Any:
    if _ARRAY in value:
        dtype, shape, data = value[_ARRAY]
        return np.frombuffer(data, dtype).reshape(shape)
    if _BIG_INTEGER in value:
        return int(value[_BIG_INTEGER], 16)
    return value
