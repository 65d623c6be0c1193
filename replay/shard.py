"""One shard of the replay service. It holds the recent steps of some neighbouring environments."""

from collections.abc import Sequence

import numba
import numpy as np

from callboard.core import seeds
from callboard.core.experiment import Task, shares
from callboard.core.messages import Census, Priorities, Segment, Transitions
from callboard.core.spaces import Array
from callboard.core.specs import ReplaySpec
from callboard.replay import sizes
from callboard.replay.frames import Frames
from callboard.replay.rollout import RolloutBuffer
from callboard.replay.sum_tree import SumTree

GOES_ON, TERMINATED, TRUNCATED = 0, 1, 2


class ReplayShard:
    """Step t of its environment n, out of N, is at position t · N + n, and in slot position mod size.

    All shards draw the same random numbers over their joint mass, and each serves those that fall to it.
    """

    def __init__(self, spec: ReplaySpec, task: Task, index: int) -> None:
        self.spec, self.index = spec, index
        self.envs, rows = len(shares(range(task.envs), spec.shards)[index]), sizes.rows(spec, task)
        self.size, self.head = rows * self.envs, 0  # `head` is the next position to write.
        self.staging = RolloutBuffer(self.envs)
        leaves = zip(task.spaces.observation, task.stack_axes, strict=True)
        self.observations = [Frames(leaf, axis, rows, self.envs) for leaf, axis in leaves]
        self.actions = task.spaces.blank_actions(self.size)
        self.rewards, self.endings = np.zeros(self.size, np.float32), np.zeros(self.size, np.uint8)
        self.tree, self.heaviest = SumTree(self.size), 1.0
        self.generator = seeds.generator(task.seed, seeds.Stream.SAMPLING)
        self.batches, self.most_batches = 0, sizes.batches_per_reply(task.spaces, 2 * spec.batch_size)

    def add(self, segment: Segment) -> None:
        self.staging.add(segment)

    def settle(self, round: int, priorities: Sequence[Priorities]) -> Census | None:
        if self.staging.settle(round) is None:
            return None
        for each in priorities:
            self._prioritise(each)
        self._write(self.staging.take()[0])
        return Census(self.staging.steps, self.tree.total)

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

    def _prioritise(self, priorities: Priorities) -> None:
        """Every shard is sent all priorities, so that they agree on the weight of a new transition."""
        weights = priorities.values.astype(np.float64) ** self.spec.priority_exponent
        self.heaviest = max(self.heaviest, float(weights.max()))
        positions, shards = np.divmod(priorities.ids, self.spec.shards)
        is_held = (shards == self.index) & (positions >= self.head - self.size)
        self.tree.set(positions[is_held] % self.size, weights[is_held])

    def _write(self, segment: Segment) -> None:
        slots, truncated = (
            np.arange(self.head, self.head + segment.valid.size) % self.size,
            segment.truncated.ravel(),
        )
        self.actions[slots] = segment.actions.reshape(len(slots), -1)
        self.rewards[slots] = segment.rewards.ravel()
        self.endings[slots] = np.where(truncated, TRUNCATED, segment.terminated.ravel())
        self.tree.set(slots, segment.valid.ravel() * self.heaviest)
        for frames, *leaf in zip(
            self.observations, segment.observations, segment.final_observations, strict=True
        ):
            frames.write(self.head, leaf[0], truncated.nonzero()[0], leaf[1])
        self.head += len(slots)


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
