"""The buffer service. It has a module to itself, so that its process never loads torch."""

import threading
from collections.abc import Sequence

from callboard.core import wire
from callboard.core.experiment import Task
from callboard.core.interfaces import Buffer
from callboard.core.messages import Census, Priorities, Segment
from callboard.core.specs import BufferSpec, ReplaySpec
from callboard.replay.rollout import RolloutBuffer


class BufferProcess:
    THREADS = 2  # One waits for the learner's next round, while the other serves the actors.

    def start(self, spec: BufferSpec, task: Task, shard: int) -> None:
        self.buffer: Buffer = RolloutBuffer(task.envs)
        if isinstance(spec, ReplaySpec):
            from callboard.replay.shard import ReplayShard  # Numba takes a while to load.

            self.buffer = ReplayShard(spec, task, shard)
        self.arrival = threading.Condition()

    def add(self, frames: list[wire.Frame]) -> None:
        with self.arrival:
            for frame in frames:
                self.buffer.add(wire.decode(frame, Segment))
            self.arrival.notify()

    def settle(self, round: int, priorities: Sequence[Priorities]) -> Census:
        with self.arrival:
            while (census := self.buffer.settle(round, priorities)) is None:
                self.arrival.wait()
        return census

    def open(self, *censuses: Census) -> tuple[wire.Frame, bool]:
        """The first batch of a round that all shards have settled."""
        self.censuses = censuses
        return self.take()

    def settle_and_open(self, round: int, priorities: Sequence[Priorities]) -> tuple[wire.Frame, bool]:
        """A lone shard needs no census but its own, which saves a call."""
        return self.open(self.settle(round, priorities))

    def take(self) -> tuple[wire.Frame, bool]:
        batch, is_last = self.buffer.take(self.censuses)
        return wire.encode(batch), is_last
