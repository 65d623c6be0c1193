"""Step environments, and write what happens into a segment in one form, whatever their autoreset mode."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AutoresetMode

from callboard.actors.sources import Env, Vector
from callboard.core.messages import Segment
from callboard.core.spaces import Array, Leaf


@dataclass
class Observer:
    """Holds each environment's current observation, as a copy, since an environment may reuse its array."""

    leaves: tuple[Leaf, ...]
    current: list[Array]  # [N, ...] for each leaf.

    def __post_init__(self) -> None:
        self.pairs = list(zip(self.leaves, self.current, strict=True))
        self.finals: list[list[Array]] = [[] for _ in self.leaves]

    def see(self, rows: int | slice, observation: Any) -> None:
        for leaf, array in self.pairs:
            array[rows] = leaf.pick(observation) if leaf.path else observation

    def keep_final(self, observation: Any, row: int | tuple[()] = ()) -> None:
        """Note the last observation of a truncated episode: `observation`, or its `row` if it is a batch."""
        for leaf, finals in zip(self.leaves, self.finals, strict=True):
            finals.append(np.array(np.asarray(leaf.pick(observation))[row], leaf.dtype))

    def take_finals(self) -> list[Array]:
        finals, self.finals = self.finals, [[] for _ in self.leaves]
        return [
            np.array(rows, leaf.dtype).reshape(len(rows), *leaf.shape)
            for leaf, rows in zip(self.leaves, finals, strict=True)
        ]


class Lanes(Protocol):
    """Neighbouring lanes, stepped together."""

    def step(self, actions: Array, segment: Segment, t: int) -> None:
        """Take `actions`, fill row `t` of the rewards and flags, and show the observer what came of them."""

    def states(self) -> list[Any]:
        """`LaneState.environment` of each lane."""

    def close(self) -> None: ...


class SeparateLanes:
    """One environment in each lane. An episode's end and the next one's reset share a step."""

    def __init__(self, envs: list[Env], first_seed: int, observer: Observer) -> None:
        self.envs, self.observer = envs, observer
        self.before_reset: list[Any] = [None] * len(envs)
        for row, env in enumerate(envs):
            observer.see(row, env.reset(seed=first_seed + row)[0])

    def step(self, actions: Array, segment: Segment, t: int) -> None:
        rewards, see = segment.rewards[t], self.observer.see
        is_number = actions.ndim == 1 and actions.dtype == np.int64  # Spaces check Python's ints fastest.
        for row, action in enumerate(actions.tolist() if is_number else actions):
            env = self.envs[row]
            observation, rewards[row], terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                if terminated:
                    segment.terminated[t, row] = True
                else:
                    segment.truncated[t, row] = True
                    self.observer.keep_final(observation)
                self.before_reset[row] = env.unwrapped.np_random.bit_generator.state
                observation, _ = env.reset()
            see(row, observation)

    def states(self) -> list[Any]:
        return list(self.before_reset)

    def close(self) -> None:
        for env in self.envs:
            env.close()


class NativeLane:
    """One lane that is a native vector of environments."""

    def __init__(self, env: Vector, first_seed: int, observer: Observer) -> None:
        self.env, self.observer = env, observer
        # Atari writes its mode into metadata that all vector environments share, so an attribute comes first.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self.mode = AutoresetMode(getattr(env, "autoreset_mode", declared))
        self.resetting = np.zeros(env.num_envs, bool)
        observer.see(slice(None), env.reset(seed=first_seed)[0])

    def step(self, actions: Array, segment: Segment, t: int) -> None:
        observations, segment.rewards[t], terminated, truncated, info = self.env.step(actions)
        ended = np.logical_or(terminated, truncated)
        segment.terminated[t] = terminated
        segment.truncated[t] = ended > segment.terminated[t]
        for row in segment.truncated[t].nonzero()[0]:
            if self.mode is AutoresetMode.SAME_STEP:
                self.observer.keep_final(info["final_obs"][row])
            else:
                self.observer.keep_final(observations, row)
        if self.mode is AutoresetMode.NEXT_STEP:
            segment.valid[t], self.resetting = ~self.resetting, ended
        elif self.mode is AutoresetMode.DISABLED and ended.any():
            observations, _ = self.env.reset(options={"reset_mask": ended})
        self.observer.see(slice(None), observations)

    def states(self) -> list[Any]:
        env = self.env
        if not isinstance(env, CartPoleVectorEnv):  # Others may keep state where Python can't see it.
            return [None]
        arrays = {name: value.copy() for name, value in vars(env).items() if isinstance(value, np.ndarray)}
        return [{"arrays": arrays, "generator": env.np_random.bit_generator.state}]

    def close(self) -> None:
        self.env.close()
