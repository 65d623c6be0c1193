"""One leaf of the observations in replay: each stored once, and of a stack only its newest frame.

Step t of environment n, out of N, is at position t · N + n. Positions only grow, and the arrays are rings.
"""

from collections import OrderedDict
from typing import Any

import numpy as np

from callboard.core.spaces import Array, Leaf


class Frames:
    """An observation that is no stack is a stack of one frame.

    What is read is always what was written. A stack that does not follow from the one before it, as at an
    episode's start, has its older frames kept on the side, unless they only repeat its newest.
    """

    def __init__(self, leaf: Leaf, stack_axis: int | None, rows: int, envs: int) -> None:
        self.axis, self.envs = stack_axis, envs
        self.depth, *frame = self._stacked(np.empty((0, *leaf.shape))).shape[1:]
        self.size = (rows + self.depth) * envs  # The oldest row's older frames, and the row after the last.
        self.frames = np.zeros((self.size, *frame), leaf.dtype)
        self.ages = np.zeros(self.size, np.min_scalar_type(self.depth))  # Older frames that are in the ring.
        self.starts: OrderedDict[int, Array] = OrderedDict()
        self.finals: OrderedDict[int, Array] = OrderedDict()

    def write(self, first: int, observations: Array, goes_on: Array, truncated: Array, finals: Array) -> None:
        """A segment's `[T + 1, N, ...]` from position `first` on, and the finals of its `truncated` rows.

        In the columns where it `goes_on`, its first row was the last of the segment before.
        """
        stacks = self._stacked(observations.reshape(-1, *observations.shape[2:]))
        positions = np.arange(first, first + len(stacks))
        self.frames[positions % self.size] = stacks[:, -1]
        if self.depth > 1:
            self._link(positions, stacks, goes_on & bool(first))
        for row, final in zip(truncated.tolist(), self._stacked(finals), strict=True):
            follows = np.array_equal(final[:-1], stacks[row, 1:])
            self.finals[first + row] = (final[-1:] if follows else final).copy()
        for side in (self.starts, self.finals):
            while side and next(iter(side)) <= positions[-1] - self.size:
                side.popitem(last=False)

    def truncate(self, positions: Array) -> None:
        """Keep what the steps at `positions`, in the last row, led to. It is about to be overwritten."""
        ages = self.ages[(positions + self.envs) % self.size]
        for position, age, stack in zip(
            positions.tolist(), ages, self._stacks(positions + self.envs), strict=True
        ):
            self.finals[position] = (stack[-1:] if age else stack).copy()

    def save(self, start: int, stop: int, truncated: Array) -> dict[str, Any]:
        """All that reading the positions from `start` to `stop` needs."""
        positions = np.arange(max(start - (self.depth - 1) * self.envs, 0), stop + self.envs)
        ages = self.ages[positions % self.size]
        beginnings = positions[ages == 0].tolist() if self.starts else []
        return {
            "first": int(positions[0]),
            "frames": self.frames[positions % self.size],
            "ages": ages,
            "starts": {each: self.starts[each] for each in beginnings if each in self.starts},
            "finals": {each: self.finals[each] for each in truncated.tolist()},
        }

    def restore(self, saved: dict[str, Any]) -> None:
        positions = saved["first"] + np.arange(len(saved["ages"]))
        self.frames[positions % self.size], self.ages[positions % self.size] = saved["frames"], saved["ages"]
        for position in positions[: (self.depth + 1) * self.envs].tolist():  # An earlier piece had these too.
            self.starts.pop(position, None)
        self.starts.update(saved["starts"])
        self.finals.update(saved["finals"])

    def read(self, positions: Array) -> Array:
        return self._unstacked(self._stacks(positions))

    def read_after(self, positions: Array, truncated: Array) -> Array:
        """What the steps at `positions` led to. Those at the indices `truncated` ended their episodes."""
        stacks = self._stacks(positions + self.envs)
        if len(truncated):
            last = positions[truncated]
            for index, position, stack in zip(truncated, last.tolist(), self._stacks(last), strict=True):
                final = self.finals[position]
                stacks[index, : -len(final)], stacks[index, -len(final) :] = stack[len(final) :], final
        return self._unstacked(stacks)

    def _link(self, positions: Array, stacks: Array, is_known: Array) -> None:
        envs = self.envs
        follows = np.zeros(len(stacks), bool)
        follows[:envs] = is_known
        follows[envs:] = (stacks[envs:, :-1] == stacks[:-envs, 1:]).reshape(len(stacks) - envs, -1).all(1)
        self.ages[positions[:envs][~is_known] % self.size] = 0
        for row in range(envs, len(stacks), envs):
            slots = positions[row : row + envs] % self.size
            older = np.minimum(self.ages[slots - envs] + 1, self.depth - 1)
            self.ages[slots] = np.where(follows[row : row + envs], older, 0)
        for row in np.flatnonzero(~follows).tolist():
            self.starts.pop(int(positions[row]), None)
            frames = stacks[row, :-1]
            if (frames != stacks[row, -1]).any():
                kept = frames.copy() if frames.any() else np.broadcast_to(frames.dtype.type(0), frames.shape)
                self.starts[int(positions[row])] = kept

    def _stacks(self, positions: Array) -> Array:
        if self.depth == 1:
            return np.asarray(self.frames.take(positions % self.size, axis=0)[:, None])
        ages = self.ages[positions % self.size].astype(np.int64)
        back = np.minimum(np.arange(self.depth)[::-1], ages[:, None])
        stacks: Array = self.frames.take((positions[:, None] - back * self.envs) % self.size, axis=0)
        for index in np.flatnonzero(ages < self.depth - 1):
            older = self.starts.get(int(positions[index] - ages[index] * self.envs))
            if older is not None:
                stacks[index, : len(older) - ages[index]] = older[ages[index] :]
        return stacks

    def _stacked(self, observations: Array) -> Array:
        """`[M, ...]` as `[M, depth, *frame]`."""
        return observations[:, None] if self.axis is None else np.moveaxis(observations, self.axis + 1, 1)

    def _unstacked(self, stacks: Array) -> Array:
        return stacks[:, 0] if self.axis is None else np.moveaxis(stacks, 1, self.axis + 1)
