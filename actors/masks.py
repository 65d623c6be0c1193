"""Action masks, in the three places where environments put them."""

from typing import Any

from callboard.actors.sources import Env
from callboard.core.spaces import MASK_KEY, Array, MaskPlace, flat_mask

METHOD = "action_masks"


def find(env: Env, info: dict[str, Any]) -> MaskPlace:
    """Where a reset environment has its mask, unless that is in the observation, which its space shows."""
    if MASK_KEY in info:
        return "info"
    return "method" if env.has_wrapper_attr(METHOD) else ""


def read(place: MaskPlace, env: Env, observation: Any, info: dict[str, Any]) -> Array:
    if place == "method":
        return flat_mask(env.get_wrapper_attr(METHOD)())
    return flat_mask((info if place == "info" else observation)[MASK_KEY])
