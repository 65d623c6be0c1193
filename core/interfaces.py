"""The contracts between an algorithm, the buffers and the runtime."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Protocol

from callboard.core.experiment import Task
from callboard.core.messages import Segment
from callboard.core.spaces import Array
from callboard.core.specs import PolicySpec, RolloutSpec


@dataclass(frozen=True)
class Progress:
    """What a learner did in one round."""

    updates: int  # Optimiser steps that changed the weights.
    metrics: dict[str, float]


@dataclass(frozen=True)
class Compilation:
    """Whether a learner's update is compiled, and if it should have been and is not, why."""

    compiled: bool
    obstacle: str = ""


class Buffer(Protocol):
    def add(self, segment: Segment) -> None:
        """Stage a segment. Neither the order of arrival nor a repeat changes what `take` gives."""

    def take(self, round: int) -> Segment | None:
        """The learner's batch for `round`, or None while some of it is missing. Never blocks."""


class Learner(Protocol):
    @property
    def compilation(self) -> Compilation: ...

    def update(self, batch: Segment) -> Progress:
        """Do one round's updates. Raise `RunError` rather than keep weights that are not finite."""

    def weights(self) -> dict[str, Array]:
        """The state of the policy network, as it is now."""


class Algorithm(Protocol):
    """A frozen dataclass of settings, made with `core.settings.settings`."""

    name: ClassVar[str]
    metrics: ClassVar[Mapping[str, str]]  # What its learner reports, with a description of each.

    def policy(self, task: Task) -> PolicySpec: ...

    def buffer(self, task: Task) -> RolloutSpec: ...

    def learner(self, task: Task, device: str) -> Learner:
        """A learner whose every result follows from these settings, `task` and the batches it is given."""
