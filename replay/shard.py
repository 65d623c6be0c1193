"""One shard of the replay service. It holds the recent steps of some neighbouring environments."""

from collections.abc import Iterator, Sequence
from typing import Any

import numba
import numpy as np

from callboard.core import seeds
from callboard.core.experiment import Task, shares
from callboard.core.messages import Census, Piece, Priorities, Segment, Transitions
from callboard.core.spaces import Array
from callboard.core.specs import ReplaySpec
from callboard.replay import sizes
from callboard.replay.frames import Frames
from callboard.replay.sum_tree import SumTree

GOES_ON, TERMINATED, TRUNCATED = 0, 1, 2
PIECE_BYTES = 32 * 2**20


class ReplayShard:
    """Step t of its environment n, out of N, is at position t · N + n, and in slot position mod size.

    All shards draw the same random numbers over their joint mass, and each serves those that fall to it.
    """

    def __init__(self, spec: ReplaySpec, task: Task, index: int) -> None:
        self.spec, self.index = spec, index
        self.envs, rows = len(shares(range(task.envs), spec.shards)[index]), sizes.rows(spec, task)
        self.size, self.head = rows * self.envs, 0  # `head` is the next position to write.
        self.steps, self.piece = 0, max(PIECE_BYTES * self.size // sizes.shard_bytes(spec, task), 1)
        leaves = zip(task.spaces.observation, task.stack_axes, strict=True)
        self.observations = [Frames(leaf, axis, rows, self.envs) for leaf, axis in leaves]
        self.actions = task.spaces.blank_actions(self.size)
        self.rewards, self.endings = np.zeros(self.size, np.float32), np.zeros(self.size, np.uint8)
        self.tree, self.heaviest = SumTree(self.size), 1.0
        self.generator = seeds.generator(task.seed, seeds.Stream.SAMPLING)
        self.batches, self.most_batches = 0, sizes.batches_per_reply(task.spaces, 2 * spec.batch_size)

    def settle(self, segment: Segment, priorities: Sequence[Priorities]) -> Census:
        for each in priorities:
            self._prioritise(each)
        self._cut(np.flatnonzero(~segment.follows))
        self._write(segment)
        return Census(self.steps, self.tree.total)

    def take(self, censuses: Sequence[Census]) -> tuple[Transitions, bool]:
        steps, edges = sum(each.steps for each in censuses), np.cumsum([0, *(each.mass for each in censuses)])
        total, start, stop = edges[-1], edges[self.index], edges[self.index + 1]
        owed = sizes.batches_after(self.spec, steps) - self.batches if total else 0
        count = min(owed, self.most_batches)
        self.batches += count
        targets = self.generator.random(count * self.spec.batch_size) * total
        places = ((start <= targets) & (targets < stop)).nonzero()[0]
        slots = self.tree.find(targets[places] - start)
        positions, lasts, rewards, discounts, truncated = _windows(
            slots, self.rewards, self.endings, self.envs, self.head, self.spec.n_step, self.spec.gamma
        )
        following = self.observations if self.spec.gamma else []
        return Transitions(
            steps=steps,
            places=places,
            ids=positions * self.spec.shards + self.index,
            probabilities=self.tree.weights[slots] / (total or 1),
            observations=[frames.read(positions) for frames in self.observations],
            actions=self.actions.take(slots, axis=0),
            rewards=rewards,
            discounts=discounts,
            next_observations=[frames.read_after(lasts, truncated) for frames in following],
        ), count == owed

    def held(self) -> range:
        return range(max(self.head - self.size, 0), self.head)

    def save(self, since: int) -> Iterator[Piece]:
        """Steps never change once the row after them is written. Priorities do, so all go each time."""
        for start in range(max(since - self.envs, self.held().start), self.head, self.piece):
            stop = min(start + self.piece, self.head)
            slots = np.arange(start, stop) % self.size
            columns = {name: getattr(self, name)[slots] for name in ("actions", "rewards", "endings")}
            truncated = start + np.flatnonzero(columns["endings"] == TRUNCATED)
            frames = [each.save(start, stop, truncated) for each in self.observations]
            yield Piece(
                {"start": start, "weights": self.tree.weights[slots], "frames": frames, **columns}, stop
            )
        if self.spec.priority_exponent:
            weights, most = self.tree.weights[: self.head], PIECE_BYTES // self.tree.weights.itemsize
            for start in range(0, len(weights), most):
                yield Piece({"start": start, "weights": weights[start : start + most]})
        counters = {name: getattr(self, name) for name in ("head", "steps", "heaviest", "batches")}
        yield Piece({"counters": counters, "generator": self.generator.bit_generator.state})

    def restore(self, content: dict[str, Any]) -> None:
        if "counters" in content:
            self.head, self.steps, self.heaviest, self.batches = content["counters"].values()
            self.generator.bit_generator.state = content["generator"]
            return
        slots = (content["start"] + np.arange(len(content["weights"]))) % self.size
        self.tree.set(slots, content["weights"].copy())  # Numba would compile anew for a read-only array.
        if "frames" in content:
            for name in ("actions", "rewards", "endings"):
                getattr(self, name)[slots] = content[name]
            for frames, saved in zip(self.observations, content["frames"], strict=True):
                frames.restore(saved)

    def _cut(self, columns: Array) -> None:
        """Something else comes next in these columns, so their episodes are truncated where they stand."""
        if self.head and len(columns):
            lasts = self.head - self.envs + columns
            lasts = lasts[self.endings[lasts % self.size] == GOES_ON]
            self.endings[lasts % self.size] = TRUNCATED
            for frames in self.observations:
                frames.truncate(lasts)

    def _prioritise(self, priorities: Priorities) -> None:
        """Every shard is sent all priorities, so that they agree on the weight of a new transition."""
        weights = priorities.values.astype(np.float64) ** self.spec.priority_exponent
        self.heaviest = max(self.heaviest, float(weights.max()))
        positions, shards = np.divmod(priorities.ids, self.spec.shards)
        is_held = (shards == self.index) & (positions >= self.head - self.size)
        self.tree.set(positions[is_held] % self.size, weights[is_held])

    def _write(self, segment: Segment) -> None:
        slots = np.arange(self.head, self.head + segment.valid.size) % self.size
        truncated = segment.truncated.ravel()
        self.actions[slots] = segment.actions.reshape(len(slots), -1)
        self.rewards[slots] = segment.rewards.ravel()
        self.endings[slots] = np.where(truncated, TRUNCATED, segment.terminated.ravel())
        self.tree.set(slots, segment.valid.ravel() * self.heaviest)
        for frames, *leaf in zip(
            self.observations, segment.observations, segment.final_observations, strict=True
        ):
            frames.write(self.head, leaf[0], segment.follows, truncated.nonzero()[0], leaf[1])
        self.head, self.steps = self.head + len(slots), self.steps + int(np.count_nonzero(segment.valid))


@numba.njit(cache=True)
def _windows(
    slots: Array, rewards: Array, endings: Array, envs: int, head: int, n_step: int, gamma: float
) -> tuple[Array, Array, Array, Array, Array]:
    """From each slot, up to `n_step` steps, but never past an episode's end or the write position.

    Gives their first and last positions, returns and discounts, and the indices of the truncated ones.
    """
    size, count = len(rewards), len(slots)
    positions = head - head % size + slots - size * (slots >= head % size)
    lasts, is_truncated = np.empty(count, np.int64), np.empty(count, np.bool_)
    returns, discounts = np.empty(count, np.float32), np.empty(count, np.float32)
    for i in range(count):
        slot, last, total, discount = slots[i], positions[i], np.float64(rewards[slots[i]]), gamma
        for _ in range(n_step - 1):
            if endings[slot] != GOES_ON or last + envs >= head:
                break
            slot, last = (slot + envs) % size, last + envs
            total, discount = total + discount * rewards[slot], discount * gamma
        lasts[i], returns[i], is_truncated[i] = last, total, endings[slot] == TRUNCATED
        discounts[i] = discount * (endings[slot] != TERMINATED)
    return positions, lasts, returns, discounts, is_truncated.nonzero()[0]
