"""A run's learner, buffer and actors, and the rounds that they go through. It lasts until a part is lost."""

import dataclasses
import functools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from callboard.actors.actor import Collected
from callboard.core import wire
from callboard.core.messages import LaneState, Priorities
from callboard.replay import sizes
from callboard.runtime.buffer_process import BufferProcess
from callboard.runtime.checkpoints import Checkpoint, Checkpoints, Stored
from callboard.runtime.crew import Crew
from callboard.runtime.hosts import Pending, Process, Reply, Seat, results
from callboard.runtime.learner_process import Effort, Learned, LearnerProcess, Started
from callboard.runtime.pacing import Free, Lockstep, Takings, Ticket
from callboard.runtime.stage import Stage

# Rounds that the learner has at a time. One is sampled while the one before it trains, so it gets the
# priorities from this many rounds back.
DEPTH = 2


@dataclass(frozen=True)
class Standing:
    """Where a run stands after some rounds. What follows `weights` is of the last one alone."""

    rounds: int
    steps: int
    updates: int
    progress: int  # Towards the task's length: steps, or with a dataset the batches handed out.
    weights: wire.Frame
    collected: list[Collected] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    effort: Effort = field(default_factory=Effort)


@dataclass(eq=False)
class Lesson:
    """A round that the learner has been given."""

    call: Pending
    steps: int
    length: int
    tickets: list[Ticket]
    lag: int


class Team:
    """The driver hands out tickets, and tells the buffer which of them make a round. No data passes it."""

    def __init__(self, stage: Stage) -> None:
        self.stage, self.plan, self.task, self.host = stage, stage.plan, stage.plan.task, stage.seats.host
        self.spec = self.plan.algorithm.buffer(self.task)
        self.lessons: deque[Lesson] = deque()
        self.services: list[Process] = []
        self.crew: Crew | None = None
        self.is_seated = False
        self.is_steady = False  # Whether its state could be saved, once the learner has caught up.

    def start(self, checkpoint: Checkpoint | None, store: Checkpoints, seated: Callable[[], None]) -> Started:
        """`seated` is called once others may take whatever CPUs are free."""
        saved = checkpoint.state["team"] if checkpoint else {}
        round, steps, updates, progress = saved.get("standing", (0, 0, 0, 0))
        self._seat()
        self.host.await_seats(self.services)  # Once they have begun to start, this would wait for that too.
        self.is_seated = True
        self.pacing = (Free if self.task.max_lag else Lockstep)(self.task, len(self.shards), round)
        self.states: dict[int, LaneState] = saved.get("lanes", {})
        bare = dataclasses.replace(self.task, encoder=None, initial=None)  # Either would load torch.
        starting = [shard.call("start", self.spec, bare, i, round) for i, shard in enumerate(self.shards)]
        device = self.stage.placement.device if self.stage.seats.has_gpu else "cpu"
        learning = self.learner.call(
            "start", self.shards, self.plan.algorithm, self.task, device, round, saved.get("learner")
        )
        seated()
        self.crew = Crew(self.stage, self.shards, self.pacing, round, self.states)
        results(self.shards, starting)
        may_hold = self.task.demonstrations and self.stage.seats.has_gpu
        keeper = self.learner if may_hold and self.learner.result(learning).wants_dataset else self.shards[0]
        for block in self.plan.take_blocks():
            keeper.result(keeper.call("fill", wire.encode(block)))
        self.stored = checkpoint.shards if checkpoint else [Stored(0, []) for _ in self.shards]
        for shard, stored in zip(self.shards, self.stored, strict=True):
            for name, _ in stored.pieces:
                shard.result(shard.call("restore", store.read_piece(name)))
        started: Started = self.learner.result(learning)

        self.frames: dict[int, wire.Frame] = saved.get("versions") or {0: started.weights.copy()}
        self.versions = {version: self.host.share(frame) for version, frame in self.frames.items()}
        self.priorities = {
            r: [Priorities(*each) for each in some] for r, some in saved.get("priorities", {}).items()
        }
        self.standing = Standing(round, steps, updates, progress, self.frames[round])
        self.length, self.is_steady = sizes.round_length(self.spec, self.task), True
        return started

    def rounds(self) -> Iterator[Standing]:
        """The standing after each round, until the run has its length."""
        assert self.crew
        while self.standing.progress < self.task.steps:
            self.stage.ending.check()
            while len(self.lessons) < DEPTH and self._left() > 0 and (takings := self.pacing.admit()):
                self._teach(takings)
                self.crew.reconsider()
            rounds = self.standing.rounds + len(self.lessons) + -(-max(self._left(), 0) // self.length)
            self.crew.supply(self.versions, rounds)
            for tag, reply in self.host.replies():
                if not isinstance(tag, Lesson):
                    tag(reply)
                elif self.lessons and tag is self.lessons[0]:
                    standing = self._finish(reply)
                    self.crew.supply(self.versions, rounds)
                    yield standing

    def catch_up(self) -> Iterator[Standing]:
        """The rounds that the learner has already. They need no actor."""
        while self.lessons:
            yield self._finish(functools.partial(self.learner.result, self.lessons[0].call))

    def checkpoint(self, store: Checkpoints, beside: dict[str, Any]) -> None:
        """Once the learner has caught up. What the actors bring meanwhile is not part of it."""
        learner, stored = self.learner.call("save"), []
        for shard, (since, earlier) in zip(self.shards, self.stored, strict=True):
            held = shard.result(shard.call("save", since))
            pieces, following = [each for each in earlier if each[1] > held.start], shard.call("next_piece")
            while piece := shard.result(following):
                following = shard.call("next_piece")
                try:
                    pieces.append((store.write_piece(piece[0]), piece[1]))
                except BaseException:
                    shard.result(following)  # It must not run beside the next round.
                    raise
            stored.append(Stored(held.stop, pieces))
        standing = self.standing
        own = {
            "standing": (standing.rounds, standing.steps, standing.updates, standing.progress),
            "versions": self.frames,
            "priorities": self.priorities,
            "lanes": self.states,
            "learner": self.learner.result(learner),
        }
        store.write(standing.rounds, Checkpoint({"team": own, **beside}, stored))
        self.stored = stored

    def close(self) -> None:
        """An actor that waits for a buffer gets to its environments' closing once that is gone."""
        is_calm = self.is_steady and self.standing.progress >= self.task.steps and not self.task.max_lag
        crew, self.crew, self.stage.health.actors = self.crew, None, 0
        self.host.end(self.services)
        if crew:
            crew.close(patiently=is_calm)

    def _seat(self) -> None:
        """The learner reserves a CPU, unless that would leave the actors none or make it wait."""
        placement, gpus = self.stage.placement, int(self.stage.seats.has_gpu)
        fitting = [node for node in self.host.nodes(placement.learner_on) if node.get("GPU", 0) >= gpus]
        cpus = int(self.host.cpus() > 1 and any(node.get("CPU", 0) >= 1 for node in fitting))
        # Ray scatters processes that ask for nothing. One byte keeps them near the driver, where that fits.
        seat = Seat(
            "the learner", cpus, gpus, 1, placement.learner_on, LearnerProcess.GPU_THREADS if gpus else 1
        )
        self.learner = self.host.start(LearnerProcess, seat)
        memory = max(sizes.shard_bytes(self.spec, self.task), 1)
        seat = Seat(
            "a buffer", 0, 0, memory, placement.buffers_on, BufferProcess.THREADS, runs_users_code=False
        )
        self.shards = [self.host.start(BufferProcess, seat) for _ in range(self.spec.shards)]
        self.services = [self.learner, *self.shards]

    def _left(self) -> int:
        return self.task.steps - self.standing.progress - sum(lesson.length for lesson in self.lessons)

    def _teach(self, takings: Takings) -> None:
        assert self.crew
        round = self.standing.rounds + len(self.lessons)
        rest = self.crew.cancelled, self.priorities.pop(round - DEPTH, [])
        self.crew.cancelled, method = [], "settle" if len(self.shards) > 1 else "settle_and_open"
        replies = [
            shard.call(method, round, [(ticket.number, envs) for ticket, envs in taken], *rest)
            for shard, taken in zip(self.shards, takings, strict=True)
        ]
        if len(self.shards) > 1:
            replies = [shard.call("open", *replies) for shard in self.shards]
        parts = [part for taken in takings for part in taken]
        steps = sum(ticket.steps[env] for ticket, envs in parts for env in envs)
        self.length = steps or self.length  # It is also the guess at the next round's.
        lesson = Lesson(
            self.learner.call("update", round, *replies),
            steps,
            min(self.length, self._left()) if self.task.demonstrations else steps,
            sorted({ticket for ticket, _ in parts}, key=lambda ticket: ticket.number),
            max((round - ticket.version for ticket, _ in parts), default=0),
        )
        self.lessons.append(lesson)
        self.host.expect(self.learner, lesson.call, lesson)

    def _finish(self, reply: Reply) -> Standing:
        self.is_steady = False
        learned: Learned = reply()
        lesson, before, collected = self.lessons.popleft(), self.standing, []
        for ticket in lesson.tickets:
            if ticket.collected:  # With free pacing, two rounds may share a ticket. It counts for the first.
                collected.append(ticket.collected)
                self.states |= {
                    start: each for start, each in ticket.states.items() if start < self.task.envs
                }
                ticket.collected = None
        version, frame = before.rounds + 1, learned.weights.copy()
        self.frames[version], self.versions[version] = frame, self.host.share(frame)
        for kept in (self.frames, self.versions):
            kept.pop(version - self.task.lag - 1, None)
        self.priorities[before.rounds] = [
            Priorities(*(a.copy() for a in each)) for each in learned.priorities
        ]
        counts = (
            before.steps + lesson.steps,
            before.updates + learned.updates,
            before.progress + lesson.length,
        )
        metrics = learned.metrics | ({"policy_lag": lesson.lag} if lesson.tickets else {})
        self.standing = Standing(version, *counts, frame, collected, metrics, learned.effort)
        self.is_steady = True
        return self.standing
