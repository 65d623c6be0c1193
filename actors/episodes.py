"""Follow episodes across the edges of segments."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from callboard.core.messages import STEP_FIELDS, Segment


class Episode(NamedTuple):
    env: int
    total_reward: float
    length: int


class Episodes:
    """The return and length so far of each environment's current episode."""

    def __init__(self, envs: int) -> None:
        self.returns, self.lengths = np.zeros(envs), np.zeros(envs, np.int64)

    def finished_in(self, segment: Segment) -> list[Episode]:
        """The episodes that end in `segment`, earliest first."""
        returns = self.returns + np.where(segment.valid, segment.rewards, 0).cumsum(0)
        lengths = self.lengths + segment.valid.cumsum(0)
        spent_return, spent_length = np.zeros_like(self.returns), np.zeros_like(self.lengths)
        episodes = []
        for t, row in np.argwhere(segment.terminated | segment.truncated).tolist():
            total, length = returns[t, row] - spent_return[row], lengths[t, row] - spent_length[row]
            episodes.append(Episode(segment.envs[row], float(total), int(length)))
            spent_return[row], spent_length[row] = returns[t, row], lengths[t, row]
        self.returns, self.lengths = returns[-1] - spent_return, lengths[-1] - spent_length
        return episodes


def in_sequence(parts: Sequence[Segment]) -> Segment:
    """Segments that follow each other in time as one, up to its last valid step."""
    length = np.concatenate([part.valid for part in parts]).nonzero()[0][-1] + 1
    observations = zip(*(part.observations for part in parts), strict=True)
    finals = zip(*(part.final_observations for part in parts), strict=True)
    columns: dict[str, Any] = {
        name: np.concatenate([getattr(part, name) for part in parts])[:length] for name in STEP_FIELDS
    }
    return dataclasses.replace(
        parts[0],
        observations=[
            np.concatenate([leaf[0][:1], *(each[1:] for each in leaf)])[: length + 1] for leaf in observations
        ],
        final_observations=[np.concatenate(leaf) for leaf in finals],
        **columns,
    )
