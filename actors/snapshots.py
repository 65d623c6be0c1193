"""Read an environment's state as plain data, and give it to another one of its kind."""

import copy
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv

from callboard.core import wire

Snapshot = dict[str, Any]
# All that these wrappers remember is the episode's length.
PLAIN_WRAPPERS = wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker


class Snapshots:
    """A snapshot has the state of `np_random`, and what `get_state` gives where there is a `set_state` too.

    `is_whole` says that it holds everything, and so may be taken in the middle of an episode.
    """

    def __init__(self, env: Any) -> None:
        self.env, self.keeper, self.is_whole = env, None, False
        if isinstance(env, CartPoleVectorEnv):
            self.keeper, self.is_whole = _Arrays(env), True
            return
        layers = list(_layers(env))
        for depth, layer in enumerate(layers):
            if hasattr(layer, "get_state") and hasattr(layer, "set_state") and _gives_plain_data(layer):
                self.keeper = layer
                self.is_whole = all(type(outer) in PLAIN_WRAPPERS for outer in layers[:depth])
                return

    def take(self) -> Snapshot:
        """Older environments hold NumPy's legacy generator, which has no public bit generator."""
        snapshot, generator = {}, self.env.unwrapped.np_random
        if isinstance(generator, np.random.Generator):
            snapshot["generator"] = generator.bit_generator.state
        return snapshot if self.keeper is None else {**snapshot, "own": wire.pack(self.keeper.get_state())}

    def give(self, snapshot: Snapshot, episode_length: int = 0) -> None:
        if self.keeper is not None and "own" in snapshot:
            self.keeper.set_state(copy.deepcopy(wire.unpack(snapshot["own"])))  # The copy is writable.
        if "generator" in snapshot:
            self.env.unwrapped.np_random.bit_generator.state = snapshot["generator"]
        for layer in _layers(self.env):
            if isinstance(layer, wrappers.TimeLimit):
                vars(layer).update(_elapsed_steps=episode_length)


class _Arrays:
    """CartPole's native vector keeps its state in arrays. Others may keep it where Python can't see it."""

    def __init__(self, env: Any) -> None:
        self.env = env

    def get_state(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self.env).items() if isinstance(value, np.ndarray)}

    def set_state(self, arrays: dict[str, Any]) -> None:
        vars(self.env).update(arrays)


def _layers(env: Any) -> Iterator[Any]:
    yield env
    if isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        yield from _layers(env.env)


def _gives_plain_data(env: Any) -> bool:
    """Many a `get_state` serves another purpose, and takes arguments or gives objects."""
    try:
        wire.unpack(wire.pack(env.get_state()))
    except TypeError, ValueError, NotImplementedError:
        return False
    return True
