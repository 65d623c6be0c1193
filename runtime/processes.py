"""The actor and the learner as services. Segments pass between them through the buffer, not the driver.

Each does its work in `start` rather than `__init__`, where Ray would turn an error into a dead process.
"""

from typing import NamedTuple

from callboard.actors.actor import Actor
from callboard.actors.episodes import Episode
from callboard.actors.evaluation import Evaluation, Outcome, Player, Recording
from callboard.actors.lanes import Sums
from callboard.actors.sources import Source
from callboard.core import machine, wire
from callboard.core.errors import RunError
from callboard.core.experiment import Task, shares
from callboard.core.interfaces import Algorithm, Compilation, Progress
from callboard.core.messages import Weights
from callboard.core.networks import PolicyNetwork, one_thread
from callboard.core.specs import PolicySpec
from callboard.runtime.feed import Feed
from callboard.runtime.hosts import Process


class Published(NamedTuple):
    """A version of the weights, and what the learner did to reach it."""

    frame: wire.Frame
    progress: Progress


class Collected(NamedTuple):
    steps: int
    episodes: list[Episode]
    infos: list[Sums]


class ActorProcess:
    @one_thread()
    def start(
        self, shards: list[Process], algorithm: Algorithm, source: Source, task: Task, lanes: list[range]
    ) -> tuple[str, dict[str, str]]:
        """Says what the actor's arithmetic depends on."""
        self.actor = Actor(source, task, algorithm.policy(task), algorithm.buffer(task), lanes)
        self.shards = [
            (shard, envs)
            for shard, envs in zip(shards, shares(range(task.envs), len(shards)), strict=True)
            if envs.start < lanes[-1].stop and lanes[0].start < envs.stop
        ]
        return machine.processor(), machine.versions()

    @one_thread()
    def collect(self, round: int, published: Published) -> Collected:
        segments, episodes = self.actor.collect(round, wire.decode(published.frame, Weights))
        calls = []
        for shard, envs in self.shards:
            parts = [segment.of(envs) for segment in segments]
            calls.append((shard, shard.call("add", [wire.encode(part) for part in parts if part.envs])))
        for shard, call in calls:
            shard.result(call)
        return Collected(
            sum(int(segment.valid.sum()) for segment in segments), episodes, self.actor.take_infos()
        )

    def close(self) -> None:
        if hasattr(self, "actor"):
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
    def start(self, shards: list[Process], algorithm: Algorithm, task: Task, device: str) -> Compilation:
        self.learner, self.feed = algorithm.learner(task, device), Feed(shards, algorithm.buffer(task).batch)
        return self.learner.compilation

    def first_version(self) -> Published:
        return self._publish(0, Progress(0, {}))

    @one_thread()
    def update(self, round: int) -> Published:
        """The round's metrics are those of its last batch."""
        updates = 0
        for batch in self.feed.batches(round):
            try:
                progress = self.learner.update(batch)
            except RunError as error:
                raise RunError(f"The learner stopped in round {round}. {error}") from None
            updates += progress.updates
            if progress.priorities is not None:
                self.feed.priorities[round].append(progress.priorities)
        return self._publish(round + 1, Progress(updates, progress.metrics))

    def _publish(self, version: int, progress: Progress) -> Published:
        return Published(wire.encode(Weights(version, self.learner.weights())), progress)
