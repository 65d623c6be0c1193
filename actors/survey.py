"""Learn what a run must know of an environment, by playing the first steps of an episode twice."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from callboard.actors import masks
from callboard.actors.sources import Source
from callboard.core.errors import InputError
from callboard.core.spaces import MASK_KEY, ActionMap, Array, Leaf, Spaces

FEWEST_STEPS, MOST_STEPS = 4, 40  # A game's picture can stand still for a while.


@dataclass(frozen=True)
class Survey:
    spaces: Spaces
    native: bool
    repeats: bool  # Whether two environments with one seed begin alike.
    stack_axes: tuple[int | None, ...]


def survey(source: Source, native: bool) -> Survey:
    """An environment that can't begin at all is refused."""
    spaces, native = describe(source, native)
    first, second = (list(_opening(source, native, spaces)) for _ in range(2))
    repeats = [[array.tobytes() for array in step] for step in first] == [
        [array.tobytes() for array in step] for step in second
    ]
    histories = [np.stack([step[index] for step in first]) for index in range(len(spaces.observation))]
    return Survey(spaces, native, repeats, tuple(map(_stack_axis, histories)))


def describe(source: Source, native: bool) -> tuple[Spaces, bool]:
    """The spaces, and whether the native vector form is used. With an action mask it is not."""
    native = native and source.make_vector is not None
    if not (native and source.vector_only):
        with source.opened(native=False) as env:
            spaces = Spaces.describe(
                env.observation_space, env.action_space, masks.find(env, env.reset(seed=0)[1])
            )
        if spaces.mask or not native:
            return spaces, False
    with source.opened(native=True) as env:
        spaces = Spaces.describe(env.single_observation_space, env.single_action_space)
        if spaces.mask or MASK_KEY in env.reset(seed=0)[1]:
            raise InputError(
                f"{source.name} has an action mask in its vector form. Give single environments."
            )
    return spaces, True


def _opening(source: Source, native: bool, spaces: Spaces) -> Iterator[list[Array]]:
    """The leaves of each observation under random actions, and then the reward that came with it."""
    generator, to_environment = np.random.default_rng(0), ActionMap(spaces.action)
    with source.opened(native) as env:
        (observation, info), reward = env.reset(seed=0), 0.0
        first: list[Array] = []
        still = {index for index, leaf in enumerate(spaces.features) if len(leaf.shape) > 1}
        for step in range(MOST_STEPS):
            arrays = [np.array(leaf.pick(observation), leaf.dtype) for leaf in spaces.features]
            arrays = [array[0] for array in arrays] if native else arrays
            if spaces.mask:
                arrays.append(masks.read(spaces.mask, env, observation, info))
            elif MASK_KEY in info and spaces.action.kind == "choice":
                raise InputError(f"{source.name} puts {MASK_KEY} in the info of step. Put it in reset's too.")
            for leaf, array in zip(spaces.observation, arrays, strict=True):
                if array.shape != leaf.shape:
                    raise InputError(
                        f"{source.name}: {leaf.label} has shape {array.shape}, "
                        f"and its space says {leaf.shape}."
                    )
            yield [*arrays, np.asarray(reward)]

            first = first or arrays
            still = {index for index in still if np.array_equal(arrays[index], first[index])}
            is_stuck = spaces.mask and spaces.observation[-1].unusable(arrays[-1])  # Training will name it.
            if is_stuck or (step + 1 >= FEWEST_STEPS and not still):
                return
            actions = to_environment(
                _random_action(spaces.action, arrays[-1] if spaces.mask else None, generator)
            )
            observation, reward, terminated, truncated, info = env.step(actions if native else actions[0])
            if terminated or truncated:
                return


def _random_action(action: Leaf, mask: Array | None, generator: np.random.Generator) -> Array:
    if action.kind != "choice":
        return generator.uniform(-1, 1, (1, action.size))
    if mask is None:
        return np.array([generator.integers(action.options)])
    parts = np.split(mask, np.cumsum(action.options)[:-1])
    return np.array([[generator.choice(part.nonzero()[0]) for part in parts]])


def _stack_axis(history: Array) -> int | None:
    """The axis, first or last, along which each of `[T, ...]` is the one before it, moved up by one."""
    if history.ndim > 2 and (history[1:] != history[:-1]).any():
        for axis in (0, history.ndim - 2):
            frames = np.moveaxis(history, axis + 1, 1)
            if frames.shape[1] > 1 and np.array_equal(frames[1:, :-1], frames[:-1, 1:]):
                return axis
    return None
