"""Gymnasium spaces as plain data, so that a stored policy needs no environment.

An observation travels as a list of arrays, one for each leaf of its space, in the leaf's own dtype.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self, get_args

import numpy as np
from numpy.typing import NDArray

from callboard.core.errors import InputError

if TYPE_CHECKING:
    import gymnasium

Array = NDArray[Any]
Path = tuple[str | int, ...]
Kind = Literal["real", "image", "choice", "mask"]
MaskPlace = Literal["", "observation", "info", "method"]
MASK_KEY = "action_mask"
MAX_LEAVES, MAX_NUMBERS, MAX_OPTIONS = 1_024, 50_000_000, 1_000_000
SMALLEST_IMAGE = 36  # The Nature CNN leaves nothing of a smaller one.


@dataclass(frozen=True)
class Leaf:
    """One array of a space.

    `low` and `high` are flat and inclusive. Discrete, MultiDiscrete and MultiBinary are all choices among
    the whole numbers between them. Real observations and images keep no bounds, since nothing reads them.
    An action mask has the bounds of the action, and a flag for each option of each component.
    """

    path: Path
    kind: Kind
    shape: tuple[int, ...]
    dtype: str
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()

    def __str__(self) -> str:
        bounds = [
            np.array2string(np.array(b if len(set(b)) > 1 else b[0]), threshold=6)
            for b in (self.low, self.high)
            if b
        ]
        return f"{self.kind} {self.shape}" + (f" from {bounds[0]} to {bounds[1]}" if bounds else "")

    @functools.cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def options(self) -> list[int]:
        """How many values each component of a choice has."""
        return [int(high - low) + 1 for low, high in zip(self.low, self.high, strict=True)]

    @property
    def bytes(self) -> int:
        return self.size * np.dtype(self.dtype).itemsize

    @property
    def label(self) -> str:
        if self.kind == "mask":
            return "action mask"
        return "observation" + "".join(f"[{key!r}]" for key in self.path)

    def misshapen(self, value: Any) -> str:
        return f"an {self.label} of shape {np.shape(value)}, where its space says {self.shape}"

    def pick(self, observation: Any) -> Any:
        for key in self.path:
            observation = observation[key]
        return observation

    def unusable(self, values: Array) -> Array:
        """Which of `[..., *shape]` are not finite, not among the choices, or allow no action: `[...]`."""
        flat = values.reshape(*values.shape[: values.ndim - len(self.shape)], self.size)
        if self.kind == "mask":
            starts = list(itertools.accumulate(self.options[:-1], initial=0))
            return np.asarray(~np.logical_or.reduceat(flat, starts, axis=-1).all(-1))
        if self.kind == "choice":
            return np.asarray(((flat < self.low) | (flat > self.high)).any(-1))
        if values.dtype.kind != "f":
            return np.zeros(flat.shape[:-1], bool)
        return np.asarray(~np.isfinite(flat).all(-1))


@dataclass(frozen=True)
class Spaces:
    """Where the environment has an action mask, it travels as one more leaf of the observation, the last."""

    observation: tuple[Leaf, ...]
    action: Leaf
    mask: MaskPlace = ""

    def __post_init__(self) -> None:
        leaves = (*self.features, self.action)
        for what, count, limit in (
            ("parts", len(leaves), MAX_LEAVES),
            ("numbers", sum(leaf.size for leaf in leaves), MAX_NUMBERS),
            (
                "options",
                sum(len(leaf.low) * max(leaf.options, default=0) for leaf in leaves if leaf.kind == "choice"),
                MAX_OPTIONS,
            ),
        ):
            if count > limit:
                raise InputError(f"The spaces have {count:,} {what}, and the limit is {limit:,}.")

    def __str__(self) -> str:
        return f"{', '.join(f'{leaf.label} {leaf}' for leaf in self.features)}; action {self.action}"

    @property
    def features(self) -> tuple[Leaf, ...]:
        """The leaves that a network reads."""
        return self.observation[:-1] if self.mask else self.observation

    @property
    def has_images(self) -> bool:
        return any(leaf.kind == "image" for leaf in self.observation)

    @classmethod
    def describe(
        cls, observation: gymnasium.Space[Any], action: gymnasium.Space[Any], mask: MaskPlace = ""
    ) -> Self:
        leaves = tuple(leaf for leaf in _leaves(observation, "observation") if leaf.size)
        actions = list(_leaves(action, "action"))
        if not leaves:
            raise InputError(f"The observation space {observation} is empty. A policy needs an input.")
        if len(actions) == 1 and not actions[0].size:
            raise InputError(f"The action space {action} is empty. A policy needs something to choose.")
        if len(actions) != 1 or actions[0].path:
            raise InputError(f"The action space {action} is nested. Wrap it into one Box or MultiDiscrete.")
        if any(leaf.path[:1] == (MASK_KEY,) for leaf in leaves):
            mask = "observation"
        if mask and actions[0].kind == "choice":
            return cls((*leaves, mask_leaf(actions[0])), actions[0], mask)
        return cls(leaves, actions[0])

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        """Raises ValueError or the like over what `describe` could not have made."""

        def leaf(fields: dict[str, Any]) -> Leaf:
            made = Leaf(**{k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()})  # type: ignore[arg-type]
            if len(made.shape) > 64 or not all(type(side) is int and side > 0 for side in made.shape):
                raise ValueError("a shape is not one")
            if np.dtype(made.dtype).kind not in "biuf" or made.kind not in get_args(Kind):
                raise ValueError("a space is of no known kind")
            is_bounded = made.kind == "choice" or fields is data["action"]
            if is_bounded and not (
                len(made.low) == len(made.high) == made.size and np.less_equal(made.low, made.high).all()
            ):
                raise ValueError("a space's bounds don't fit it")
            return made

        try:
            return cls(tuple(map(leaf, data["observation"])), leaf(data["action"]), data["mask"])
        except InputError as error:
            raise ValueError(str(error)) from None

    def blank_observations(self, *leading: int) -> list[Array]:
        """Valid observations of no meaning, `[*leading, ...]` for each leaf."""
        arrays = [np.zeros((*leading, *leaf.shape), leaf.dtype) for leaf in self.observation]
        for leaf, array in zip(self.observation, arrays, strict=True):
            if leaf.kind == "choice":
                array[...] = np.reshape(leaf.low, leaf.shape)
            elif leaf.kind == "mask":
                array[...] = True
        return arrays

    def blank_actions(self, *leading: int) -> Array:
        """Actions as a network gives them, `[*leading, D]`: indices of options, or unbounded reals."""
        return np.zeros(
            (*leading, self.action.size), np.int64 if self.action.kind == "choice" else np.float32
        )


def is_image(shape: tuple[int, ...], dtype: Any) -> bool:
    """Rows and columns, with or without channels before or after them, and perhaps in a stack."""
    return dtype == np.uint8 and 2 <= len(shape) <= 4 and sorted(shape[-3:])[-2] >= SMALLEST_IMAGE


def mask_leaf(action: Leaf) -> Leaf:
    return Leaf((), "mask", (sum(action.options),), "bool", action.low, action.high)


def flat_mask(mask: Any) -> Array:
    """A mask as flags. Gymnasium writes that of a MultiDiscrete space as one array for each component."""
    if isinstance(mask, tuple | list) and len(mask) and np.ndim(mask[0]):
        mask = np.concatenate(mask, axis=None)
    return np.asarray(np.ravel(mask) != 0)


class ActionMap:
    """From a network's actions, `[N, D]`, to actions that the environment's space contains, `[N, *shape]`.

    Each bounded real dimension is stretched from [−1, 1] onto its own range. A policy that has learned its
    range from a dataset is held `within` that of the environment.
    """

    def __init__(self, leaf: Leaf, within: Leaf | None = None) -> None:
        within = within or leaf
        self.shape, self.dtype = (-1, *within.shape), np.dtype(within.dtype)
        self.is_choice = leaf.kind == "choice"
        low, high = np.array(leaf.low, float), np.array(leaf.high, float)
        # Some environments write "unbounded" as the largest float.
        self.bounded = (np.abs(low) < 1e15) & (np.abs(high) < 1e15)
        start, stop = np.where(self.bounded, low, -1), np.where(self.bounded, high, 1)
        self.scale = np.ones(leaf.size) if self.is_choice else (stop - start) / 2
        self.centre = low.astype(int) if self.is_choice else np.clip((stop + start) / 2, low, high)
        self.low, self.high = np.clip([low, high], np.array(within.low, float), np.array(within.high, float))

    def __call__(self, actions: Array) -> Array:
        return np.asarray(self.values(actions, np), self.dtype).reshape(self.shape)

    def values(self, actions: Any, library: Any) -> Any:
        """Before they get their dtype and shape. `library` is NumPy, or for an export torch."""
        if self.is_choice:
            return actions + library.asarray(self.centre)
        mapped = actions * library.asarray(self.scale) + library.asarray(self.centre)
        mapped = library.minimum(
            library.maximum(mapped, library.asarray(self.low)), library.asarray(self.high)
        )
        return mapped if self.dtype.kind == "f" else mapped.round()

    def inverse(self, actions: Array) -> Array:
        """The network's actions, `[N, D]`, that come nearest to the environment's."""
        held = np.clip(actions.reshape(len(actions), -1), self.low, self.high)
        return np.asarray((held - self.centre) / np.where(self.scale, self.scale, 1))


def _leaves(space: gymnasium.Space[Any], role: str, path: Path = ()) -> Iterator[Leaf]:
    from gymnasium import spaces

    def leaf(kind: Any, *bounds: Any) -> Leaf:
        shape = tuple(map(int, space.shape or ()))
        flat = (tuple(np.broadcast_to(bound, shape).ravel().tolist()) for bound in bounds)
        return Leaf(path, kind, shape, np.dtype(space.dtype).name, *flat)

    match space:
        case spaces.Dict() | spaces.Tuple():
            for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
                yield from _leaves(part, role, (*path, key))
        case spaces.Discrete():
            yield leaf("choice", space.start, int(space.start) + int(space.n) - 1)
        case spaces.MultiDiscrete():
            yield leaf("choice", space.start, space.start.astype(np.int64) + space.nvec - 1)
        case spaces.MultiBinary():
            yield leaf("choice", 0, 1)
        case spaces.Box() if role == "action":
            yield leaf("real", space.low, space.high)
        case spaces.Box():
            yield leaf("image" if is_image(space.shape, space.dtype) else "real")
        case _:
            raise InputError(
                f"The {role} space holds a {type(space).__name__}, which has no fixed array form. "
                "Wrap the environment so that it uses Box, Discrete, MultiDiscrete or MultiBinary."
            )
