"""A learner's state as plain data, found by walking its attributes, so that no algorithm can forget a part.

Kept are numbers, text, arrays, tensors and NumPy generators, alone or in containers and ordinary objects.
Whatever has `state_dict` and `load_state_dict`, as a module does, is asked instead. Functions and frozen
dataclasses, such as settings, never change. The attributes' names are part of the checkpoint format.
"""

import copy
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor

_TENSOR = "~tensor"
_PLAIN = type(None), bool, int, float, str, bytes, np.ndarray, np.generic


def save(thing: Any, above: tuple[int, ...] = ()) -> Any:
    """`above` are the objects that lead to it. A reference back to one of them is left as it is."""
    if isinstance(thing, _PLAIN):
        return thing
    if isinstance(thing, Tensor):
        return {_TENSOR: thing.detach().cpu().numpy()}
    if isinstance(thing, np.random.Generator):
        return thing.bit_generator.state
    if hasattr(thing, "load_state_dict"):
        return save(thing.state_dict())
    if isinstance(thing, dict):
        return {key: save(value, above) for key, value in thing.items()}
    if isinstance(thing, list | tuple | deque):
        return [save(item, above) for item in thing]
    return None if id(thing) in above or _is_fixed(thing) else save(vars(thing), (*above, id(thing)))


def restore(thing: Any, saved: Any, device: str) -> Any:
    """`thing`, as newly made, in the state that was `saved`. Where it can be, it is changed in place."""
    if isinstance(saved, dict) and _TENSOR in saved:
        return _restore_tensor(thing, saved[_TENSOR], device)
    if isinstance(thing, np.random.Generator):
        thing.bit_generator.state = saved
    elif hasattr(thing, "load_state_dict"):
        thing.load_state_dict(restore(None, saved, device))
    elif isinstance(saved, list):
        return _restore_items(thing, saved, device)
    elif isinstance(saved, dict):
        thing = {} if thing is None else thing
        entries = thing if isinstance(thing, dict) else vars(thing)
        entries.update({key: restore(entries.get(key), value, device) for key, value in saved.items()})
    elif saved is not None or isinstance(thing, (*_PLAIN, Tensor)):
        return copy.copy(saved)  # The copy of an array is writable.
    return thing


def _restore_tensor(thing: Any, array: Any, device: str) -> Tensor:
    if isinstance(thing, Tensor) and thing.requires_grad:  # An optimiser may refer to it.
        thing.data.copy_(torch.tensor(array))
        return thing
    return torch.tensor(array, device=thing.device if isinstance(thing, Tensor) else device)


def _restore_items(thing: Any, saved: list[Any], device: str) -> Any:
    own = list(thing or ())
    items = [restore(own[i] if i < len(own) else None, each, device) for i, each in enumerate(saved)]
    if isinstance(thing, deque):
        return deque(items, thing.maxlen)
    return getattr(thing, "_make", tuple)(items) if isinstance(thing, tuple) else items


def _is_fixed(thing: Any) -> bool:
    is_frozen = getattr(getattr(thing, "__dataclass_params__", None), "frozen", False)
    return is_frozen or callable(thing) or not hasattr(thing, "__dict__")
