"""Step environments, and write what happens into a segment in one form, whatever their autoreset mode."""

from typing import Any, Protocol

import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AutoresetMode

from callboard.actors import masks
from callboard.actors.sources import Env, Vector
from callboard.core.messages import Segment
from callboard.core.spaces import Array, Spaces


class Observer:
    """Holds each environment's current observation, as a copy, since an environment may reuse its array."""

    def __init__(self, spaces: Spaces, current: list[Array]) -> None:
        """`current` is `[N, ...]` for each leaf."""
        self.spaces, self.current = spaces, current
        self.pairs = list(zip(spaces.features, current, strict=False))
        self.finals: list[list[Array]] = [[] for _ in current]

    def see(self, rows: int | slice, observation: Any) -> None:
        for leaf, array in self.pairs:
            array[rows] = leaf.pick(observation) if leaf.path else observation

    def see_mask(self, row: int, env: Env, observation: Any, info: dict[str, Any]) -> None:
        self.current[-1][row] = masks.read(self.spaces.mask, env, observation, info)

    def keep_final(self, row: int) -> None:
        """Note the current observation as the last one of a truncated episode."""
        for finals, array in zip(self.finals, self.current, strict=True):
            finals.append(array[row].copy())

    def take_finals(self) -> list[Array]:
        finals, self.finals = self.finals, [[] for _ in self.current]
        return [
            np.array(rows, leaf.dtype).reshape(len(rows), *leaf.shape)
            for leaf, rows in zip(self.spaces.observation, finals, strict=True)
        ]


class Lanes(Protocol):
    """Neighbouring lanes, stepped together."""

    def step(self, actions: Array, segment: Segment, t: int, playing: Array | None) -> None:
        """Take `actions`, fill row `t` of the rewards and flags, and show the observer what came of them.

        With `playing`, `[N]`, only those environments count, and each is taken off it at its episode's end.
        """

    def restart(self) -> None:
        """Begin new episodes, after the last ones were played to their end."""

    def states(self) -> list[Any]:
        """`LaneState.environment` of each lane."""

    def close(self) -> None: ...


class SeparateLanes:
    """One environment in each lane. An episode's end and the next one's reset share a step."""

    def __init__(self, envs: list[Env], first_seed: int, observer: Observer) -> None:
        self.envs, self.observer = envs, observer
        self.before_reset: list[Any] = [None] * len(envs)
        for row, env in enumerate(envs):
            self._show(row, *env.reset(seed=first_seed + row))

    def step(self, actions: Array, segment: Segment, t: int, playing: Array | None) -> None:
        rewards, show = segment.rewards[t], self._show
        is_number = actions.ndim == 1 and actions.dtype == np.int64  # Spaces check Python's ints fastest.
        each = actions.tolist() if is_number else actions
        for row in range(len(each)) if playing is None else playing.nonzero()[0].tolist():
            observation, rewards[row], terminated, truncated, info = self.envs[row].step(each[row])
            if terminated:
                segment.terminated[t, row] = True
            else:
                show(row, observation, info)
                if not truncated:
                    continue
                segment.truncated[t, row] = True
                self.observer.keep_final(row)
            if playing is None:
                self._reset(row)
            else:
                playing[row] = False
                self.observer.see(row, observation)  # A terminal state need not have a mask.

    def restart(self) -> None:
        for row in range(len(self.envs)):
            self._reset(row)

    def states(self) -> list[Any]:
        return list(self.before_reset)

    def close(self) -> None:
        for env in self.envs:
            env.close()

    def _reset(self, row: int) -> None:
        self.before_reset[row] = self.envs[row].unwrapped.np_random.bit_generator.state
        self._show(row, *self.envs[row].reset())

    def _show(self, row: int, observation: Any, info: dict[str, Any]) -> None:
        self.observer.see(row, observation)
        if self.observer.spaces.mask:
            self.observer.see_mask(row, self.envs[row], observation, info)


class NativeLane:
    """One lane that is a native vector of environments."""

    def __init__(self, env: Vector, first_seed: int, observer: Observer) -> None:
        self.env, self.observer = env, observer
        # Atari writes its mode into metadata that all vector environments share, so an attribute comes first.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self.mode = AutoresetMode(getattr(env, "autoreset_mode", declared))
        self.resetting = np.zeros(env.num_envs, bool)
        observer.see(slice(None), env.reset(seed=first_seed)[0])

    def step(self, actions: Array, segment: Segment, t: int, playing: Array | None) -> None:
        observations, segment.rewards[t], terminated, truncated, info = self.env.step(actions)
        ended = counted = np.logical_or(terminated, truncated)
        if playing is not None:  # A vector can't leave an environment out, so its steps go to waste.
            counted = ended & playing
            playing &= ~ended
        elif self.mode is AutoresetMode.NEXT_STEP:
            segment.valid[t], self.resetting = ~self.resetting, ended
        segment.terminated[t] = np.logical_and(counted, terminated)
        segment.truncated[t] = counted > segment.terminated[t]
        truncations = segment.truncated[t].nonzero()[0]
        if self.mode is AutoresetMode.SAME_STEP:
            for row in truncations:
                self.observer.see(row, info["final_obs"][row])
                self.observer.keep_final(row)
        self.observer.see(slice(None), observations)
        if self.mode is not AutoresetMode.SAME_STEP:
            for row in truncations:
                self.observer.keep_final(row)
        if self.mode is AutoresetMode.DISABLED and ended.any():
            self.observer.see(slice(None), self.env.reset(options={"reset_mask": ended})[0])

    def restart(self) -> None:
        self.observer.see(slice(None), self.env.reset()[0])

    def states(self) -> list[Any]:
        env = self.env
        if not isinstance(env, CartPoleVectorEnv):  # Others may keep state where Python can't see it.
            return [None]
        arrays = {name: value.copy() for name, value in vars(env).items() if isinstance(value, np.ndarray)}
        return [{"arrays": arrays, "generator": env.np_random.bit_generator.state}]

    def close(self) -> None:
        self.env.close()
