"""The buffer service. It has a module to itself, so that its process never loads torch."""

import threading
from collections.abc import Sequence

from callboard.core import wire
from callboard.core.experiment import Task
from callboard.core.interfaces import Buffer
from callboard.core.messages import Census, Demonstrations, Priorities, Segment
from callboard.core.specs import BufferSpec, DemonstrationSpec, ReplaySpec
from callboard.replay.demonstrations import DemonstrationBuffer
from callboard.replay.rollout import RolloutBuffer


class BufferProcess:
    THREADS = 2  # One waits for the learner's next round, while the other serves the actors.

    def start(self, spec: BufferSpec, task: Task, shard: int) -> None:
        self.buffer: Buffer
        self.arriving: type = Segment
        if isinstance(spec, ReplaySpec):
            from callboard.replay.shard import ReplayShard  # Numba takes a while to load.

            self.buffer = ReplayShard(spec, task, shard)
        elif isinstance(spec, DemonstrationSpec):
            self.buffer, self.arriving = DemonstrationBuffer(spec, task), Demonstrations
        else:
            self.buffer = RolloutBuffer(task.envs)
        self.arrival = threading.Condition()

    def add(self, frames: list[wire.Frame]) -> None:
        with self.arrival:
            for frame in frames:
                self.buffer.add(wire.decode(frame, self.arriving))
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
