"""The actor and the learner as services. Segments pass between them through the buffer, not the driver.

Each does its work in `start` rather than `__init__`, where Ray would turn an error into a dead process.
"""

import time
from typing import NamedTuple

import torch

from callboard.actors.actor import Actor, Arrival, Collected
from callboard.actors.evaluation import Evaluation, Outcome, Player, Recording
from callboard.actors.sources import Source
from callboard.core import machine, wire
from callboard.core.errors import InputError, RunError
from callboard.core.experiment import Task
from callboard.core.interfaces import Algorithm, Compilation
from callboard.core.messages import Priorities, Weights
from callboard.core.networks import PolicyNetwork, one_thread
from callboard.core.specs import PolicySpec
from callboard.learner import state
from callboard.runtime import feed
from callboard.runtime.buffer_process import Served
from callboard.runtime.hosts import Process


class Effort(NamedTuple):
    learner_seconds: float = 0
    buffer_seconds: float = 0
    bytes: int = 0  # Of the batches.


class Learned(NamedTuple):
    """A round's outcome. Its metrics are those of its last batch."""

    weights: wire.Frame
    updates: int
    metrics: dict[str, float]
    priorities: list[Priorities]
    effort: Effort


class Started(NamedTuple):
    weights: wire.Frame
    device: str
    compilation: Compilation
    fingerprint: str


class ActorProcess:
    @one_thread()
    def start(self, shards: list[Process], algorithm: Algorithm, source: Source, task: Task) -> str:
        self.actor, self.shards = Actor(source, task, algorithm.policy(task), algorithm.buffer(task)), shards
        return machine.fingerprint()

    def host(self, arrivals: list[Arrival], seconds: float) -> list[str]:
        return self.actor.host(arrivals, seconds)

    def release(self, starts: list[int]) -> None:
        self.actor.release(starts)

    @one_thread()
    def collect(
        self, ticket: int, lanes: list[range], portions: dict[int, list[int]], weights: wire.Frame
    ) -> Collected:
        """`portions` are the environments that go to each shard. It returns once they are there."""
        segments, collected = self.actor.collect(lanes, wire.decode(weights, Weights))
        calls, size = [], weights.size
        for index, envs in portions.items():
            parts = [segment.of(set(envs)) for segment in segments]
            frames = [wire.encode(part) for part in parts if part.envs]
            calls.append((self.shards[index], self.shards[index].call("add", ticket, frames)))
            size += sum(frame.size for frame in frames)
        for shard, call in calls:
            shard.result(call)
        return collected._replace(bytes=size)

    def close(self) -> None:
        self.actor.close()


class PlayingActor:
    """Plays whole episodes on request, with whatever weights it is given."""

    def start(self, source: Source, policy: PolicySpec, native: bool, plan: Evaluation) -> list[range]:
        """Gives the lanes that there are to play."""
        self.player, self.network = Player(source, policy.spaces, native, plan), PolicyNetwork(policy)
        return self.player.task.lanes()

    def outcomes(self, weights: wire.Frame, lanes: list[range]) -> list[Outcome]:
        self.network.load(wire.decode(weights, Weights).arrays)
        return self.player.outcomes(self.network, lanes)

    def recordings(self, weights: wire.Frame, lanes: list[range]) -> list[Recording]:
        self.network.load(wire.decode(weights, Weights).arrays)
        return self.player.recordings(self.network, lanes)


class LearnerProcess:
    @one_thread()
    def start(
        self, shards: list[Process], algorithm: Algorithm, task: Task, device: str, saved: wire.Frame | None
    ) -> Started:
        """`auto` is for a node that Ray says has a GPU."""
        if device == "cuda" and not torch.cuda.is_available():
            raise InputError(
                f"The learner's node has a GPU, but its torch {torch.__version__} can't use it. "
                "Install a CUDA build there, or try --device cpu."
            )
        device = "cuda" if device != "cpu" and torch.cuda.is_available() else "cpu"
        self.learner, self.shards, self.kind = (
            algorithm.learner(task, device),
            shards,
            algorithm.buffer(task).batch,
        )
        if saved is not None:
            state.restore(self.learner, wire.unpack(saved), device)
        return Started(self._weights(0), device, self.learner.compilation, machine.fingerprint())

    @one_thread()
    def update(self, round: int, *replies: Served) -> Learned:
        updates, priorities, effort = 0, [], Effort()
        for batch, served in feed.batches(self.shards, replies, self.kind):
            start = time.monotonic()
            try:
                progress = self.learner.update(batch)
            except RunError as error:
                raise RunError(f"The learner stopped in round {round}. {error}") from None
            effort = Effort(
                effort.learner_seconds + time.monotonic() - start,
                effort.buffer_seconds + sum(each.seconds for each in served),
                effort.bytes + sum(each.frame.size for each in served),
            )
            updates += progress.updates
            if progress.priorities is not None:
                priorities.append(progress.priorities)
        return Learned(self._weights(round + 1), updates, progress.metrics, priorities, effort)

    def save(self) -> wire.Frame:
        return wire.pack(state.save(self.learner))

    def _weights(self, version: int) -> wire.Frame:
        return wire.encode(Weights(version, self.learner.weights()))
