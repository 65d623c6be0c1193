"""Step environments, and write what happens into a segment in one form, whatever their autoreset mode."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from gymnasium.vector import AutoresetMode

from callboard.actors import masks
from callboard.actors.faults import Breach
from callboard.actors.snapshots import Snapshot, Snapshots
from callboard.actors.sources import Env, Source
from callboard.core.messages import Segment
from callboard.core.spaces import Array, Spaces

Sums = dict[str, list[float]]  # For each metric, the sum of its values and their number.


def one_by_one(actions: Array) -> Any:
    """Each environment's action. Spaces check Python's ints fastest, and a Box of no axes wants an array."""
    if actions.ndim > 1:
        return actions
    return actions.tolist() if actions.dtype == np.int64 else [np.asarray(action) for action in actions]


class Observer:
    """Holds each environment's current observation, as a copy, since an environment may reuse its array."""

    def __init__(self, spaces: Spaces, current: list[Array], info_keys: tuple[str, ...]) -> None:
        """`current` is `[N, ...]` for each leaf."""
        self.spaces, self.current, self.info_keys = spaces, current, info_keys
        self.pairs = list(zip(spaces.features, current, strict=False))
        self.finals: list[list[Array]] = [[] for _ in current]
        self.infos: Sums = defaultdict(lambda: [0.0, 0])

    def see(self, row: int, observation: Any) -> None:
        for leaf, array in self.pairs:
            value = leaf.pick(observation) if leaf.path else observation
            # NumPy would broadcast some wrong shapes without a word.
            if getattr(value, "shape", None) != leaf.shape and np.shape(value) != leaf.shape:
                raise Breach(leaf.misshapen(value))
            array[row] = value

    def see_all(self, observations: Any) -> None:
        for leaf, array in self.pairs:
            array[:] = leaf.pick(observations)

    def see_mask(self, row: int, env: Env, observation: Any, info: dict[str, Any]) -> None:
        mask, leaf = masks.read(self.spaces.mask, env, observation, info), self.spaces.observation[-1]
        if mask.shape != leaf.shape:
            raise Breach(leaf.misshapen(mask))
        self.current[-1][row] = mask

    def see_info(self, info: dict[str, Any], is_final: bool) -> None:
        for key in self.info_keys:
            if key in info:
                value = np.asarray(info[key])
                if value.size != 1 or value.dtype.kind not in "biuf":
                    raise Breach(f"an info[{key!r}] that is no number, but {info[key]!r}")
                if np.isfinite(value):
                    for name in (f"info_{key}", f"final_{key}") if is_final else (f"info_{key}",):
                        self.infos[name][0] += value.item()
                        self.infos[name][1] += 1

    def truncate(self, segment: Segment, t: int, row: int) -> None:
        """Mark an episode as truncated, with the current observation as its last."""
        segment.truncated[t, row] = True
        for finals, array in zip(self.finals, self.current, strict=True):
            finals.append(array[row].copy())

    def take_finals(self) -> list[Array]:
        finals, self.finals = self.finals, [[] for _ in self.current]
        return [
            np.array(rows, leaf.dtype).reshape(len(rows), *leaf.shape)
            for leaf, rows in zip(self.spaces.observation, finals, strict=True)
        ]

    def take_infos(self) -> Sums:
        infos = dict(self.infos)
        self.infos.clear()
        return infos


@dataclass
class Lane:
    """An environment, or a native vector of them, with what stays its own whichever tile steps it."""

    env: Any
    seed: int
    noise: np.random.Generator
    snapshots: Snapshots
    before_reset: Snapshot | None = None  # None in its first episode.


class Stepper(Protocol):
    """Steps some lanes together. An environment's row is its place among theirs."""

    row: int  # The environment that is being stepped.
    resetting: Array  # [N], whose next step is an autoreset.

    def open(self, row: int, source: Source, seed: int, noise: np.random.Generator) -> Lane:
        """Build and reset the lane that begins at `row`."""

    def step(self, actions: Array, segment: Segment, t: int, playing: Array | None) -> None:
        """Take `actions`, fill row `t` of the rewards and flags, and show the observer what came of them.

        With `playing`, `[N]`, only those environments count, and each is taken off it at its episode's end.
        """

    def restart(self) -> None:
        """Begin new episodes, after the last ones were played to their end."""


@contextlib.contextmanager
def _closed_on_failure(env: Any) -> Iterator[Any]:
    try:
        yield env
    except BaseException:
        env.close()
        raise


class SeparateLanes:
    """One environment in each lane. An episode's end and the next one's reset share a step."""

    def __init__(self, lanes: dict[int, Lane], observer: Observer) -> None:
        """`lanes` are by row."""
        self.lanes, self.observer, self.row = lanes, observer, 0
        self.resetting = np.zeros(len(observer.current[0]), bool)

    def open(self, row: int, source: Source, seed: int, noise: np.random.Generator) -> Lane:
        self.row = row
        with _closed_on_failure(source.make()) as env:
            self.show(row, env, *env.reset(seed=seed))
            return Lane(env, seed, noise, Snapshots(env))

    def step(self, actions: Array, segment: Segment, t: int, playing: Array | None) -> None:
        rewards, each, observer = segment.rewards[t], one_by_one(actions), self.observer
        for row in range(len(each)) if playing is None else playing.nonzero()[0].tolist():
            self.row, env = row, self.lanes[row].env
            observation, rewards[row], terminated, truncated, info = env.step(each[row])
            if observer.info_keys:
                observer.see_info(info, bool(terminated or truncated))
            if terminated:
                segment.terminated[t, row] = True
            else:
                self.show(row, env, observation, info)
                if not truncated:
                    continue
                observer.truncate(segment, t, row)
            if playing is None:
                self.reset(row)
            else:
                playing[row] = False
                observer.see(row, observation)  # A terminal state need not have a mask.

    def restart(self) -> None:
        for row in sorted(self.lanes):
            self.row = row
            self.reset(row)

    def reset(self, row: int) -> None:
        lane = self.lanes[row]
        if not lane.snapshots.is_whole:
            lane.before_reset = lane.snapshots.take()
        self.show(row, lane.env, *lane.env.reset())

    def show(self, row: int, env: Env, observation: Any, info: dict[str, Any]) -> None:
        self.observer.see(row, observation)
        if self.observer.spaces.mask:
            self.observer.see_mask(row, env, observation, info)


class NativeLane:
    """One lane that is a native vector of environments."""

    def __init__(self, lanes: dict[int, Lane], observer: Observer) -> None:
        self.observer, self.row, self.resetting = observer, 0, np.zeros(len(observer.current[0]), bool)

    def open(self, row: int, source: Source, seed: int, noise: np.random.Generator) -> Lane:
        assert source.make_vector
        with _closed_on_failure(source.make_vector(len(self.resetting))) as env:
            # Atari writes its mode into metadata that all vector environments share, so an attribute wins.
            declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
            self.env, self.mode = env, AutoresetMode(getattr(env, "autoreset_mode", declared))
            self.observer.see_all(env.reset(seed=seed)[0])
            return Lane(env, seed, noise, Snapshots(env))

    def step(self, actions: Array, segment: Segment, t: int, playing: Array | None) -> None:
        observations, segment.rewards[t], terminated, truncated, info = self.env.step(actions)
        ended = counted = np.logical_or(terminated, truncated)
        if playing is not None:  # A vector can't leave an environment out, so its steps go to waste.
            counted = ended & playing
            playing &= ~ended
        elif self.mode is AutoresetMode.NEXT_STEP:
            segment.valid[t], self.resetting = ~self.resetting, ended
        segment.terminated[t] = np.logical_and(counted, terminated)
        if self.observer.info_keys:
            self._see_infos(info, segment.valid[t], ended)
        truncations = (counted > segment.terminated[t]).nonzero()[0]
        if self.mode is AutoresetMode.SAME_STEP:
            for row in truncations:
                self.observer.see(row, info["final_obs"][row])
                self.observer.truncate(segment, t, row)
        self.observer.see_all(observations)
        if self.mode is not AutoresetMode.SAME_STEP:
            for row in truncations:
                self.observer.truncate(segment, t, row)
        if self.mode is AutoresetMode.DISABLED and ended.any():
            self.observer.see_all(self.env.reset(options={"reset_mask": ended})[0])

    def restart(self) -> None:
        self.observer.see_all(self.env.reset()[0])

    def _see_infos(self, info: dict[str, Any], valid: Array, ended: Array) -> None:
        """A vector's info holds a column for each key, and under `_key` the rows that have a value."""
        for row in valid.nonzero()[0]:
            columns = info.get("final_info", info) if ended[row] else info
            keys = (
                key
                for key in self.observer.info_keys
                if key in columns and columns.get(f"_{key}", valid)[row]
            )
            self.observer.see_info({key: columns[key][row] for key in keys}, bool(ended[row]))
