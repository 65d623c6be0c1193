"""The rollout buffer: one round's segments, joined in the order of their environments."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from callboard.core.messages import STEP_FIELDS, Census, Priorities, Segment
from callboard.core.spaces import Array


class RolloutBuffer:
    def __init__(self, envs: int) -> None:
        self.envs, self.steps, self.next_round = envs, 0, 0
        self.staged: defaultdict[int, dict[int, Segment]] = defaultdict(dict)
        self.settled: list[Segment] = []

    def add(self, segment: Segment) -> None:
        if segment.round >= self.next_round:
            self.staged[segment.round][segment.first_env] = segment

    def settle(self, round: int, priorities: Sequence[Priorities] = ()) -> Census | None:
        segments = self.staged[round]
        if sum(len(segment.envs) for segment in segments.values()) < self.envs:
            return None
        del self.staged[round]
        self.next_round, self.settled = round + 1, [segments[first_env] for first_env in sorted(segments)]
        self.steps += sum(int(np.count_nonzero(segment.valid)) for segment in self.settled)
        return Census(self.steps, 0.0)

    def take(self, censuses: Sequence[Census] = ()) -> tuple[Segment, bool]:
        parts, self.settled = self.settled, []
        return join(parts), True


def join(parts: list[Segment]) -> Segment:
    """Neighbouring segments of one round, side by side. The learner has no use for lane states."""
    if len(parts) == 1:
        return dataclasses.replace(parts[0], lanes=[])
    observations = zip(*(part.observations for part in parts), strict=True)
    finals = zip(*(part.final_observations for part in parts), strict=True)
    by_time = np.concatenate([part.truncated.nonzero()[0] for part in parts]).argsort(kind="stable")
    return Segment(
        round=parts[0].round,
        version=parts[0].version,
        first_env=parts[0].first_env,
        observations=[_side_by_side(leaf, "edge") for leaf in observations],
        final_observations=[np.concatenate(leaf)[by_time] for leaf in finals],
        lanes=[],
        **{name: _side_by_side([getattr(part, name) for part in parts], "constant") for name in STEP_FIELDS},
    )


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
