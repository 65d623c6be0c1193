"""The buffer service. It has a module to itself, so that its process never loads torch."""

import threading

from callboard.core import wire
from callboard.core.interfaces import Buffer
from callboard.core.messages import Segment
from callboard.replay.rollout import RolloutBuffer


class BufferProcess:
    THREADS = 2  # One waits in `take` for the learner, while the other serves the actors.

    def start(self, envs: int) -> None:
        self.buffer: Buffer = RolloutBuffer(envs)
        self.arrival = threading.Condition()

    def add(self, frames: list[wire.Frame]) -> None:
        with self.arrival:
            for frame in frames:
                self.buffer.add(wire.decode(frame, Segment))
            self.arrival.notify()

    def take(self, round: int) -> wire.Frame:
        with self.arrival:
            batch = self.arrival.wait_for(lambda: self.buffer.take(round))
        return wire.encode(batch)
