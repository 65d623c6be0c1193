"""A run's actors, buffer and learner, and the rounds that they go through."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from callboard.actors.episodes import Episode
from callboard.actors.sources import Source
from callboard.core import wire
from callboard.core.experiment import Task, shares
from callboard.core.interfaces import Algorithm, Compilation
from callboard.replay import sizes
from callboard.runtime.buffer_process import BufferProcess
from callboard.runtime.hosts import Host, Pending
from callboard.runtime.processes import ActorProcess, LearnerProcess


@dataclass(frozen=True)
class Standing:
    """Where a run stands after a round. `episodes` and `metrics` are that round's alone."""

    steps: int
    updates: int
    weights: wire.Frame
    episodes: list[Episode]
    metrics: dict[str, float]


class Team:
    def __init__(
        self, host: Host, algorithm: Algorithm, source: Source, task: Task, actors: int, device: str
    ) -> None:
        spec = algorithm.buffer(task)
        self.task, self.round_steps = task, spec.steps * task.envs
        self.learner = host.start(LearnerProcess, cpus=int(host.cpus() > actors), gpus=int(device == "cuda"))
        self.actors = [host.start(ActorProcess, cpus=1) for _ in range(actors)]
        memory = sizes.shard_bytes(spec, task)
        shards = [
            host.start(BufferProcess, cpus=0, memory=memory, threads=BufferProcess.THREADS)
            for _ in range(spec.shards)
        ]
        starting = [shard.call("start", spec, task, index) for index, shard in enumerate(shards)]
        acting = [
            actor.call("start", shards, algorithm, source, task, lanes)
            for actor, lanes in zip(self.actors, shares(task.lanes(), actors), strict=True)
        ]
        for shard, call in zip(shards, starting, strict=True):
            shard.result(call)
        learning = self.learner.call("start", shards, algorithm, task, device)
        machines = self._from_actors(acting)
        self.actors_alike = all(machine == machines[0] for machine in machines)
        self.compilation: Compilation = self.learner.result(learning)

    def rounds(self) -> Iterator[Standing]:
        """The standing at the start, and after each round until the run has its steps.

        Round k acts with version k − lag, and makes version k + 1. Calls are queued ahead with the pending
        weights as an argument, so no process waits for the driver, and nothing learned depends on timing.
        """
        lag, first = self.task.lag, self.learner.call("first_version")
        versions = deque([first] * (lag + 1), maxlen=lag + 1)
        queued: deque[tuple[list[Pending], Pending]] = deque()
        round = steps = updates = 0
        yield Standing(0, 0, self.learner.result(first).frame.copy(), [], {})
        while steps < self.task.steps:
            while len(queued) < lag + 2 and steps + len(queued) * self.round_steps < self.task.steps:
                acting = [actor.call("collect", round, versions[0]) for actor in self.actors]
                versions.append(self.learner.call("update", round))
                queued.append((acting, versions[-1]))
                round += 1
            acting, learning = queued.popleft()
            collected = self._from_actors(acting)  # First, since the learner would wait for a failed actor.
            frame, progress = self.learner.result(learning)
            self.round_steps = sum(each.steps for each in collected)  # A guess at the next one's.
            steps += self.round_steps
            updates += progress.updates
            episodes = [episode for each in collected for episode in each.episodes]
            yield Standing(steps, updates, frame.copy(), episodes, progress.metrics)

    def close_environments(self) -> None:
        self._from_actors([actor.call("close") for actor in self.actors])

    def _from_actors(self, calls: list[Pending]) -> list[Pending]:
        return [actor.result(call) for actor, call in zip(self.actors, calls, strict=True)]
