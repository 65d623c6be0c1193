"""What a run keeps while its processes come and go: its plan and place, and whether it is still exact."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from callboard.actors import checkup, moving
from callboard.core.errors import LaneFault, RunError
from callboard.core.messages import LaneState
from callboard.runtime.display import Display
from callboard.runtime.health import Health
from callboard.runtime.learner_process import Started
from callboard.runtime.placement import Cluster, Placement, Recovery
from callboard.runtime.planning import Plan
from callboard.runtime.seating import Seats
from callboard.runtime.signals import Ending

REPEATS = 5  # Of one loss at one place, after which it counts as a fault.


@dataclass
class Stage:
    plan: Plan
    where: Cluster
    placement: Placement
    recovery: Recovery
    seats: Seats
    display: Display
    ending: Ending
    health: Health
    arithmetic: dict[str, str] = field(default_factory=dict)  # What each role's has depended on.
    has_replayed: bool = False  # Whether a lane has been rebuilt from a later episode than its first.
    most_actors: int = 0  # At one time.

    def describe(self, started: Started, progress: int) -> None:
        """Say how the run is laid out."""
        task, say, seats = self.plan.task, self.display.say, self.seats
        lanes, cpus = len(task.lanes()), seats.cpus
        learner = f"{'compiled' if started.compilation.compiled else 'eager'} learner on {started.device}"
        if task.demonstrations:
            say(f"{task.demonstrations:,} demonstrations, {learner}")
        else:
            place, usable = "in this process", ""
            if self.where.actors != 0:
                place = f"on {seats.actors} actor{'s' * (seats.actors > 1)}"
                usable = f"; the run can use {min(task.most_lanes() + 1, cpus)} of {cpus} CPUs"
            say(f"{task.envs} environments in {lanes} lane{'s' * (lanes > 1)} {place}, {learner}{usable}")
            if (wanted := self.where.actors or 0) > seats.most_actors:
                remedy = "Raise --envs, or lower --tile," if task.native else "Raise --envs"
                self.display.warn(f"An actor needs a lane of its own. {remedy} to use {wanted} actors.")
            elif wanted > seats.actors:
                self.display.warn(f"The other {wanted - seats.actors} actors will join when CPUs are free.")
        if progress:
            say(f"Going on from {progress:,} {self.display.unit}.")
        if task.horizon < task.steps:
            say(f"Schedules end at {task.horizon:,}, the run's horizon.")
        if seats.has_gpu and started.device == "cpu":
            self.display.warn("The learner's node has a GPU, but its torch can't use it.")
        if started.compilation.obstacle:
            self.display.warn(f"Training uncompiled, because {started.compilation.obstacle}")

    def begin(self, started: Started) -> None:
        task, compilation = self.plan.task, started.compilation
        arithmetic = f"{started.fingerprint} {started.device} {compilation.compiled} {compilation.precision}"
        self.compare("learner", arithmetic, "its learner's device, processor, versions or compiler changed")
        if not (self.plan.repeats or task.demonstrations):
            self.doubt("the environment does not repeat under a seed")
        if task.max_lag:
            self.doubt("its pacing is free")

    def doubt(self, reason: str) -> None:
        if reason not in self.health.inexact:
            self.health.inexact.append(reason)
            self.display.warn(f"This run is not exactly repeatable, because {reason}.")

    def compare(self, role: str, arithmetic: str, reason: str) -> None:
        if self.arithmetic.setdefault(role, arithmetic) != arithmetic:
            self.doubt(reason)

    def joined(self, fingerprint: str, is_late: bool) -> None:
        actors = self.health.actors
        self.most_actors = max(self.most_actors, actors)
        self.compare("actors", fingerprint, "its actors differ in processor or library versions")
        if is_late:
            self.display.say(f"An actor joined, which makes {actors}.")

    def rebuilt(self, states: Sequence[LaneState | None], obstacles: list[str]) -> None:
        self.has_replayed |= any(
            state["snapshot"] is not None and moving.needs_replay(state) for state in states if state
        )
        for obstacle in obstacles:
            self.doubt(
                f"a lane of {self.plan.subject} could not be rebuilt, and began a new episode: {obstacle}"
            )

    def break_lanes(self, fault: LaneFault) -> None:
        """Raises, unless the user has allowed another restart."""
        allowed, restarts = self.recovery.env_restarts, self.health.restarts
        if self.recovery.on_env_error == "stop":
            raise fault
        if restarts["environments"] >= allowed:
            raise LaneFault(f"{fault}\nThat is one fault more than --env-restarts {allowed}.")
        restarts["environments"] += 1
        lines = str(fault).splitlines()
        cause = " ".join([lines[0], lines[-1].strip()] if lines[0].endswith(":") else lines[:1])
        self.display.warn(f"Restart {restarts['environments']} of {allowed}. {cause}")
        self.doubt("an environment failed, and was restarted")

    def review(self) -> None:
        """A rebuilt lane can look right and part ways later. Whole episodes show that better."""
        if self.has_replayed and self.plan.source and not self.health.inexact:
            try:
                rebuilds = checkup.examine(self.plan.source).rebuilds
            except RunError:  # Random play can break an environment that the policy did not.
                return
            if not rebuilds:
                self.doubt(f"lanes were rebuilt, and {self.plan.subject} keeps state across its resets")

    def save(self) -> dict[str, Any]:
        return {
            "inexact": self.health.inexact,
            "arithmetic": self.arithmetic,
            "has_replayed": self.has_replayed,
        }

    def restore(self, saved: dict[str, Any] | None) -> None:
        """What has happened since then is undone."""
        saved = saved or {"inexact": [], "arithmetic": {}, "has_replayed": False}
        self.health.inexact, self.arithmetic = list(saved["inexact"]), dict(saved["arithmetic"])
        self.has_replayed = saved["has_replayed"]
