"""The actor and the learner as services. Segments pass between them through the buffer, not the driver.

Each does its work in `start` rather than `__init__`, where Ray would turn an error into a dead process.
"""

from typing import Any, NamedTuple

from callboard.actors.actor import Actor
from callboard.actors.episodes import Episode
from callboard.core import machine, wire
from callboard.core.errors import RunError
from callboard.core.experiment import Task
from callboard.core.interfaces import Algorithm, Compilation, Progress
from callboard.core.messages import Segment, Weights
from callboard.core.networks import one_thread
from callboard.runtime.hosts import Process


class Published(NamedTuple):
    """A version of the weights, and what the learner did to reach it."""

    frame: wire.Frame
    progress: Progress


class Collected(NamedTuple):
    steps: int
    episodes: list[Episode]


class ActorProcess:
    @one_thread()
    def start(self, buffer: Process, *args: Any) -> tuple[str, dict[str, str]]:
        """Build `Actor(*args)`, and say what its arithmetic depends on."""
        self.buffer, self.actor = buffer, Actor(*args)
        return machine.processor(), machine.versions()

    @one_thread()
    def collect(self, round: int, published: Published) -> Collected:
        segments, episodes = self.actor.collect(round, wire.decode(published.frame, Weights))
        self.buffer.result(self.buffer.call("add", [wire.encode(segment) for segment in segments]))
        return Collected(sum(int(segment.valid.sum()) for segment in segments), episodes)

    def close(self) -> None:
        self.actor.close()


class LearnerProcess:
    @one_thread()
    def start(self, buffer: Process, algorithm: Algorithm, task: Task, device: str) -> Compilation:
        self.buffer, self.learner = buffer, algorithm.learner(task, device)
        self.next_batch = buffer.call("take", 0)
        return self.learner.compilation

    def first_version(self) -> Published:
        return self._publish(0, Progress(0, {}))

    @one_thread()
    def update(self, round: int) -> Published:
        batch = wire.decode(self.buffer.result(self.next_batch), Segment)
        self.next_batch = self.buffer.call("take", round + 1)  # It travels while this round trains.
        try:
            return self._publish(round + 1, self.learner.update(batch))
        except RunError as error:
            raise RunError(f"The learner stopped in round {round}. {error}") from None

    def _publish(self, version: int, progress: Progress) -> Published:
        return Published(wire.encode(Weights(version, self.learner.weights())), progress)
