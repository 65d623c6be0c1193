"""A run's actors, buffer and learner, and the rounds that they go through."""

import contextlib
import dataclasses
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from callboard.core import wire
from callboard.core.experiment import shares
from callboard.core.interfaces import Compilation
from callboard.replay import sizes
from callboard.runtime.buffer_process import BufferProcess
from callboard.runtime.hosts import Pending, results
from callboard.runtime.planning import Plan
from callboard.runtime.processes import ActorProcess, Collected, LearnerProcess
from callboard.runtime.seating import Seats


@dataclass(frozen=True)
class Standing:
    """Where a run stands after a round. `collected` and `metrics` are that round's alone."""

    steps: int
    updates: int
    progress: int  # Towards the task's length: steps, or with a dataset the batches handed out.
    weights: wire.Frame
    collected: list[Collected]
    metrics: dict[str, float]


class Team:
    def __init__(self, seats: Seats, plan: Plan) -> None:
        """With a dataset, the actors' seats go to evaluation. The learner reserves a CPU if one is left."""
        self.plan, self.task, self.spec = plan, plan.task, plan.algorithm.buffer(plan.task)
        host, self.device = seats.host, seats.device
        self.learner = host.start(
            LearnerProcess, cpus=int(host.cpus() > seats.actors), gpus=int(self.device == "cuda")
        )
        self.actors = [
            host.start(ActorProcess, cpus=1) for _ in range(0 if self.task.demonstrations else seats.actors)
        ]
        memory = sizes.shard_bytes(self.spec, self.task)
        self.shards = [
            host.start(BufferProcess, cpus=0, memory=memory, threads=BufferProcess.THREADS)
            for _ in range(self.spec.shards)
        ]
        self.is_calm = False

    def start(self) -> None:
        algorithm, task, shards = self.plan.algorithm, self.task, self.shards
        bare = dataclasses.replace(task, encoder=None, initial=None)  # Either would load torch.
        starting = [shard.call("start", self.spec, bare, index) for index, shard in enumerate(shards)]
        acting = [
            actor.call("start", shards, algorithm, self.plan.source, task, lanes)
            for actor, lanes in zip(self.actors, shares(task.lanes(), len(self.actors)), strict=True)
        ]
        results(shards, starting)
        learning = self.learner.call("start", shards, algorithm, task, self.device)
        while self.plan.blocks:
            shards[0].result(shards[0].call("add", [wire.encode(self.plan.blocks.pop())]))
        machines = results(self.actors, acting)
        self.actors_alike = all(machine == machines[0] for machine in machines)
        self.compilation: Compilation = self.learner.result(learning)

    def rounds(self) -> Iterator[Standing]:
        """The standing at the start, and after each round until the run has its length.

        Round k acts with version k − lag, and makes version k + 1. Calls are queued ahead with the pending
        weights as an argument, so no process waits for the driver, and nothing learned depends on timing.
        """
        lag, first = self.task.lag, self.learner.call("first_version")
        versions = deque([first] * (lag + 1), maxlen=lag + 1)
        queued: deque[tuple[list[Pending], Pending]] = deque()
        round = steps = updates = progress = 0
        length = sizes.round_length(self.spec, self.task)
        yield Standing(0, 0, 0, self.learner.result(first).frame.copy(), [], {})
        while progress < self.task.steps:
            while len(queued) < lag + 2 and progress + len(queued) * length < self.task.steps:
                acting = [actor.call("collect", round, versions[0]) for actor in self.actors]
                versions.append(self.learner.call("update", round))
                queued.append((acting, versions[-1]))
                round += 1
            acting, learning = queued.popleft()
            collected = results(
                self.actors, acting
            )  # First, since the learner would wait for a failed actor.
            frame, done = self.learner.result(learning)
            if collected:
                length = sum(each.steps for each in collected)  # It is also the guess at the next round's.
                steps += length
            updates, progress = updates + done.updates, progress + length
            self.is_calm = progress >= self.task.steps
            yield Standing(steps, updates, progress, frame.copy(), collected, done.metrics)

    def close(self) -> None:
        """Close the environments. Without a learner, the calls that are queued before that fail at once."""
        self.learner.kill()
        calls = [actor.call("close") for actor in self.actors]
        if self.is_calm:
            results(self.actors, calls)
        for actor, call in zip(self.actors, calls, strict=True):
            with contextlib.suppress(Exception):  # The first fault is the one to report.
                actor.has_ended(call)
