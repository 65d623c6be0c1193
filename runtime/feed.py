"""The learner's end of the buffer service. Each batch travels while the one before it trains."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from callboard.core import wire
from callboard.core.messages import Transitions
from callboard.runtime.buffer_process import Served
from callboard.runtime.hosts import Process, results


def batches(
    shards: list[Process], replies: Sequence[Served], kind: type
) -> Iterator[tuple[Any, Sequence[Served]]]:
    """All of a round's, with the replies that each came in, given each shard's first."""
    while True:
        is_last = replies[0].is_last
        following = [] if is_last else [shard.call("take") for shard in shards]
        parts: list[Any] = [wire.decode(reply.frame, kind) for reply in replies]
        yield parts[0] if len(parts) == 1 else merge(parts), replies
        if is_last:
            return
        replies = results(shards, following)


def merge(parts: list[Transitions]) -> Transitions:
    """The samples of all shards, in the order in which they were drawn."""
    order = np.concatenate([part.places for part in parts]).argsort()

    def merged(values: Any) -> Any:
        if isinstance(values[0], list):
            return [merged(leaf) for leaf in zip(*values, strict=True)]
        return np.concatenate(values)[order] if isinstance(values[0], np.ndarray) else values[0]

    return Transitions(**{name: merged([getattr(part, name) for part in parts]) for name in vars(parts[0])})
