"""Learn what a run must know of an environment, by playing the first steps of an episode twice."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from callboard.actors import faults, masks
from callboard.actors.lanes import one_by_one
from callboard.actors.sources import Source
from callboard.core.errors import InputError
from callboard.core.spaces import MASK_KEY, ActionMap, Array, Spaces

FEWEST_STEPS, MOST_STEPS = 4, 40  # A game's picture can stand still for a while.
NARROWEST_VECTOR = 8  # Below it, a cheap vector's overhead costs more than its separate environments would.


@dataclass(frozen=True)
class Survey:
    spaces: Spaces
    native: bool
    repeats: bool  # Whether two environments with one seed begin alike.
    stack_axes: tuple[int | None, ...]


class Trial:
    """One environment, or a native vector of one, played by hand with random valid actions."""

    def __init__(self, source: Source, env: Any, native: bool) -> None:
        self.source, self.env, self.native, self.steps = source, env, native, 0
        self.generator = np.random.default_rng(0)
        self.reset(seed=0)
        if native:
            self.spaces = Spaces.describe(env.single_observation_space, env.single_action_space)
        elif hasattr(env, "observation_space") and hasattr(env, "action_space"):
            self.spaces = Spaces.describe(env.observation_space, env.action_space, masks.find(env, self.info))
        else:
            raise InputError(f"{source.name} must have an observation_space and an action_space.")
        self.to_environment = ActionMap(self.spaces.action)

    def reset(self, seed: int | None = None) -> None:
        with self.watched():
            result, self.reward = self.env.reset(seed=seed), 0.0
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise InputError(f"The reset of {self.source.name} must return an observation and an info dict.")
        self.observation, self.info = result

    def step(self, action: Any) -> bool:
        """Whether the episode has ended."""
        with self.watched():
            self.observation, self.reward, terminated, truncated, self.info = self.env.step(action)
            self.steps += 1
            if MASK_KEY in self.info and not self.spaces.mask and self.spaces.action.kind == "choice":
                raise InputError(
                    f"{self.source.name} puts {MASK_KEY} in the info of step. Put it in reset's too."
                )
            return bool(terminated or truncated)

    def leaves(self, *, with_mask: bool = True) -> list[Array]:
        """The current observation, as a run would store it. A terminal one need not have a mask."""
        with self.watched():
            arrays = [np.array(leaf.pick(self.observation), leaf.dtype) for leaf in self.spaces.features]
            arrays = [array[0] for array in arrays] if self.native else arrays
            if self.spaces.mask and with_mask:
                arrays.append(masks.read(self.spaces.mask, self.env, self.observation, self.info))
            for leaf, array in zip(self.spaces.observation, arrays, strict=False):
                if array.shape != leaf.shape:
                    raise faults.Breach(leaf.misshapen(array))
        return arrays

    def random_action(self) -> Any:
        """None where no action is valid."""
        action = self.spaces.action
        if action.kind != "choice":
            actions = self.generator.uniform(-1, 1, (1, action.size))
        elif self.spaces.mask:
            parts = np.split(self.leaves()[-1], np.cumsum(action.options)[:-1])
            if not all(part.any() for part in parts):
                return None
            actions = np.array([[self.generator.choice(part.nonzero()[0]) for part in parts]])
        else:
            actions = np.array([self.generator.integers(action.options)])
        mapped = self.to_environment(actions)
        return mapped if self.native else one_by_one(mapped)[0]

    def watched(self) -> contextlib.AbstractContextManager[None]:
        where = f"in a trial of environment 0 at its step {self.steps}"
        return faults.named(self.source.name, self.source.step_timeout, lambda: where)


@contextlib.contextmanager
def trial(source: Source, native: bool) -> Iterator[Trial]:
    with source.opened(native) as env:
        yield Trial(source, env, native)


def survey(source: Source, native: bool | None, envs: int) -> Survey:
    is_narrow = native is None and envs < NARROWEST_VECTOR
    spaces, native = describe(source, native is not False, only_for_images=is_narrow)
    first, second = (list(_opening(source, native)) for _ in range(2))
    bits = [[array.tobytes() for step in opening for array in step] for opening in (first, second)]
    histories = [np.stack([step[index] for step in first]) for index in range(len(spaces.observation))]
    return Survey(spaces, native, bits[0] == bits[1], tuple(map(_stack_axis, histories)))


def describe(source: Source, native: bool, *, only_for_images: bool = False) -> tuple[Spaces, bool]:
    """The spaces, and whether the native vector form is used. With an action mask it is not."""
    native = source.vector_only or (native and source.make_vector is not None)
    if not source.vector_only:
        with trial(source, native=False) as single:
            if single.spaces.mask or not native or (only_for_images and not single.spaces.has_images):
                return single.spaces, False
    with trial(source, native=True) as vector:
        if vector.spaces.mask or MASK_KEY in vector.info:
            raise InputError(
                f"{source.name} has an action mask in its vector form. Give single environments."
            )
        return vector.spaces, True


def _opening(source: Source, native: bool) -> Iterator[list[Array]]:
    """The leaves of each observation, and then the reward that came with it."""
    with trial(source, native) as played:
        first = played.leaves()
        still = {index for index, array in enumerate(first) if array.ndim > 1}
        while played.steps < MOST_STEPS:
            arrays = played.leaves()
            yield [*arrays, np.asarray(played.reward)]
            still = {index for index in still if np.array_equal(arrays[index], first[index])}
            if played.steps >= FEWEST_STEPS and not still:
                return
            if (action := played.random_action()) is None or played.step(action):
                return


def _stack_axis(history: Array) -> int | None:
    """The axis, first or last, along which each of `[T, ...]` is the one before it, moved up by one."""
    if history.ndim > 2 and (history[1:] != history[:-1]).any():
        for axis in (0, history.ndim - 2):
            frames = np.moveaxis(history, axis + 1, 1)
            if frames.shape[1] > 1 and np.array_equal(frames[1:, :-1], frames[:-1, 1:]):
                return axis
    return None
