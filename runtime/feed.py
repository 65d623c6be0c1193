"""The learner's end of the buffer service. Each batch travels while the one before it trains."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from callboard.core import wire
from callboard.core.messages import Priorities, Transitions
from callboard.runtime.hosts import Pending, Process, results

PRIORITY_LAG = 2  # Round k is sampled while round k − 1 trains, so it can't wait for that one's priorities.


class Feed:
    def __init__(self, shards: list[Process], kind: type) -> None:
        self.shards, self.kind = shards, kind
        self.priorities: defaultdict[int, list[Priorities]] = defaultdict(list)  # By round, until sent.
        self.pending = self._open(0)

    def batches(self, round: int) -> Iterator[Any]:
        is_last = False
        while not is_last:
            replies = results(self.shards, self.pending)
            is_last = replies[0][1]
            self.pending = self._open(round + 1) if is_last else [shard.call("take") for shard in self.shards]
            parts: list[Any] = [wire.decode(frame, self.kind) for frame, _ in replies]
            yield parts[0] if len(parts) == 1 else merge(parts)

    def _open(self, round: int) -> list[Pending]:
        priorities = self.priorities.pop(round - PRIORITY_LAG, [])
        if len(self.shards) == 1:
            return [self.shards[0].call("settle_and_open", round, priorities)]
        censuses = [shard.call("settle", round, priorities) for shard in self.shards]
        return [shard.call("open", *censuses) for shard in self.shards]


def merge(parts: list[Transitions]) -> Transitions:
    """The samples of all shards, in the order in which they were drawn."""
    order = np.concatenate([part.places for part in parts]).argsort()

    def merged(values: Any) -> Any:
        if isinstance(values[0], list):
            return [merged(leaf) for leaf in zip(*values, strict=True)]
        return np.concatenate(values)[order] if isinstance(values[0], np.ndarray) else values[0]

    return Transitions(**{name: merged([getattr(part, name) for part in parts]) for name in vars(parts[0])})
