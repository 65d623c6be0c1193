"""The contracts between an algorithm, the buffers and the runtime."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from callboard.core.experiment import Task
from callboard.core.messages import Census, Piece, Priorities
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
    """How a learner's update runs. Each of the first three changes its last bits."""

    compiled: bool
    precision: str = "float32"
    threads: int = 1
    obstacle: str = ""  # Why it is not compiled, where it should have been.


class Buffer(Protocol):
    """One shard of the buffer service. It never blocks."""

    def settle(self, segment: Any, priorities: Sequence[Priorities]) -> Census:
        """Begin a round: apply `priorities`, and then its share of the round's segments, if there are any."""

    def take(self, censuses: Sequence[Census]) -> tuple[Any, bool]:
        """This shard's share of the round's next batch, and whether that batch is its last."""

    def held(self) -> range:
        """The positions, counted from the run's start, of the steps that it holds between rounds."""

    def save(self, since: int) -> Iterator[Piece]:
        """Its state between two rounds, less what an earlier checkpoint has of positions below `since`."""

    def restore(self, content: dict[str, Any]) -> None: ...


class Learner(Protocol):
    """Checkpoints keep its attributes, by the rules in `learner/state.py`."""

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
