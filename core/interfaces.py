"""The contracts between an algorithm, the buffers and the runtime."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from callboard.core.experiment import Task
from callboard.core.messages import Census, Priorities
from callboard.core.spaces import Array
from callboard.core.specs import BufferSpec, PolicySpec


@dataclass(frozen=True)
class Progress:
    """What a learner did with one batch from the buffer."""

    updates: int  # Optimiser steps that changed the weights.
    metrics: dict[str, float]
    priorities: Priorities | None = None


@dataclass(frozen=True)
class Compilation:
    """Whether a learner's update is compiled, and if it should have been and is not, why."""

    compiled: bool
    obstacle: str = ""


class Buffer(Protocol):
    """One shard of the buffer service. It never blocks."""

    def add(self, segment: Any) -> None:
        """Stage a segment, or demonstrations. Neither their order nor a repeat changes what `take` gives."""

    def settle(self, round: int, priorities: Sequence[Priorities]) -> Census | None:
        """Apply `priorities`, and then the segments of `round`. While some are missing, do nothing."""

    def take(self, censuses: Sequence[Census]) -> tuple[Any, bool]:
        """This shard's share of the settled round's next batch, and whether that batch is its last."""


class Learner(Protocol):
    @property
    def compilation(self) -> Compilation: ...

    def update(self, batch: Any) -> Progress:
        """Learn from a `BufferSpec.batch`. Raise `RunError` rather than keep weights that are not finite."""

    def weights(self) -> dict[str, Array]:
        """The state of the policy network, as it is now."""


class Algorithm(Protocol):
    """A frozen dataclass of settings, made with `core.settings.settings`."""

    name: ClassVar[str]
    metrics: ClassVar[Mapping[str, str]]  # What its learner reports, with a description of each.
    defaults: ClassVar[Mapping[str, Any]]  # Its own defaults for the settings that all algorithms share.

    def policy(self, task: Task) -> PolicySpec: ...

    def buffer(self, task: Task) -> BufferSpec: ...

    def learner(self, task: Task, device: str) -> Learner:
        """A learner whose every result follows from these settings, `task` and the batches it is given."""
