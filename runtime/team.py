"""A run's actors, buffer and learner, and the rounds that they go through."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from callboard.actors.episodes import Episode
from callboard.actors.sources import Source
from callboard.core import wire
from callboard.core.experiment import Task
from callboard.core.interfaces import Algorithm, Compilation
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
        lanes, steps = task.lanes(), algorithm.buffer(task).steps
        self.task, self.most_steps_per_round = task, steps * task.envs
        self.learner = host.start(LearnerProcess, cpus=int(host.cpus() > actors), gpus=int(device == "cuda"))
        self.actors = [host.start(ActorProcess, cpus=1) for _ in range(actors)]
        buffer = host.start(BufferProcess, cpus=0, threads=BufferProcess.THREADS)
        buffer.result(buffer.call("start", task.envs))

        learning = self.learner.call("start", buffer, algorithm, task, device)
        shares = [lanes[i * len(lanes) // actors : (i + 1) * len(lanes) // actors] for i in range(actors)]
        acting = [
            actor.call("start", buffer, source, task, algorithm.policy(task), steps, share)
            for actor, share in zip(self.actors, shares, strict=True)
        ]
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
            while len(queued) < lag + 2 and steps + len(queued) * self.most_steps_per_round < self.task.steps:
                acting = [actor.call("collect", round, versions[0]) for actor in self.actors]
                versions.append(self.learner.call("update", round))
                queued.append((acting, versions[-1]))
                round += 1
            acting, learning = queued.popleft()
            collected = self._from_actors(acting)  # First, since the learner would wait for a failed actor.
            frame, progress = self.learner.result(learning)
            steps += sum(each.steps for each in collected)
            updates += progress.updates
            episodes = [episode for each in collected for episode in each.episodes]
            yield Standing(steps, updates, frame.copy(), episodes, progress.metrics)

    def close_environments(self) -> None:
        self._from_actors([actor.call("close") for actor in self.actors])

    def _from_actors(self, calls: list[Pending]) -> list[Pending]:
        return [actor.result(call) for actor, call in zip(self.actors, calls, strict=True)]
