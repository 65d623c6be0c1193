"""Segments from their arrival until their round, and the rollout buffer, which hands each round on whole."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from callboard.core.messages import STEP_FIELDS, Census, Piece, Priorities, Segment
from callboard.core.spaces import Array

Roster = list[tuple[int, list[int]]]  # Tickets, each with those of its environments that a round takes.


class Staging:
    """Segments wait under the number of the ticket that asked for them.

    Only tickets that a roster names count. So an actor that has been replaced can do no harm.
    """

    def __init__(self) -> None:
        self.waiting: dict[int, list[Segment]] = {}
        self.cancelled: set[int] = set()

    def add(self, ticket: int, segments: list[Segment]) -> None:
        if ticket not in self.cancelled:
            self.waiting[ticket] = segments

    def cancel(self, tickets: Iterable[int]) -> None:
        for ticket in tickets:
            self.cancelled.add(ticket)
            self.waiting.pop(ticket, None)

    def take(self, roster: Roster) -> Segment:
        parts = []
        for ticket, envs in roster:
            segments, wanted = self.waiting.pop(ticket), set(envs)
            parts += [each.of(wanted) for each in segments if not wanted.isdisjoint(each.envs)]
            if rest := [each.of(left) for each in segments if (left := set(each.envs) - wanted)]:
                self.waiting[ticket] = rest
        return join(parts)


class RolloutBuffer:
    """It holds nothing between rounds."""

    def settle(self, segment: Segment, priorities: Sequence[Priorities]) -> Census:
        self.settled = [segment]
        return Census(0, 0.0)

    def take(self, censuses: Sequence[Census]) -> tuple[Segment, bool]:
        return self.settled.pop(), True

    def held(self) -> range:
        return range(0)

    def save(self, since: int) -> Iterator[Piece]:
        return iter(())

    def restore(self, content: dict[str, Any]) -> None:
        raise ValueError("A rollout buffer has no state.")


def join(parts: list[Segment]) -> Segment:
    """Segments side by side, in the order of their environments."""
    if len(parts) == 1:
        return parts[0]
    parts = sorted(parts, key=lambda part: part.envs[0])
    observations = zip(*(part.observations for part in parts), strict=True)
    finals = zip(*(part.final_observations for part in parts), strict=True)
    by_time = np.concatenate([part.truncated.nonzero()[0] for part in parts]).argsort(kind="stable")
    joined = Segment(
        version=min(part.version for part in parts),
        envs=[env for part in parts for env in part.envs],
        follows=np.concatenate([part.follows for part in parts]),
        observations=[_side_by_side(leaf, "edge") for leaf in observations],
        final_observations=[np.concatenate(leaf)[by_time] for leaf in finals],
        **{name: _side_by_side([getattr(part, name) for part in parts], "constant") for name in STEP_FIELDS},
    )
    return joined.columns(np.argsort(joined.envs, kind="stable").tolist())


def _side_by_side(arrays: Sequence[Array], padding: Any) -> Array:
    """Whole episodes differ in length. Padding is never `valid`, and its observations lie in their space."""
    longest = max(map(len, arrays))
    padded = [
        np.pad(array, [(0, longest - len(array))] + [(0, 0)] * (array.ndim - 1), padding)
        if len(array) < longest
        else array
        for array in arrays
    ]
    return np.concatenate(padded, axis=1)
