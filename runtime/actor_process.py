"""Actors as services. Their segments go to the buffer, and not through the driver.

Each does its work in `start` rather than `__init__`, where Ray would turn an error into a dead process.
"""

from callboard.actors.actor import Actor, Arrival, Collected
from callboard.actors.evaluation import Evaluation, Outcome, Player, Recording
from callboard.actors.sources import Source
from callboard.core import machine, wire
from callboard.core.experiment import Task
from callboard.core.interfaces import Algorithm
from callboard.core.messages import Weights
from callboard.core.networks import PolicyNetwork, threads
from callboard.core.specs import PolicySpec
from callboard.runtime.hosts import Process


class ActorProcess:
    @threads(1)
    def start(self, shards: list[Process], algorithm: Algorithm, source: Source, task: Task) -> str:
        self.actor, self.shards = Actor(source, task, algorithm.policy(task), algorithm.buffer(task)), shards
        return machine.fingerprint()

    def host(self, arrivals: list[Arrival], seconds: float) -> list[str]:
        return self.actor.host(arrivals, seconds)

    def release(self, starts: list[int]) -> None:
        self.actor.release(starts)

    @threads(1)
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
