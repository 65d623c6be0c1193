"""The rollout buffer: one round's segments, joined in the order of their environments."""

from collections import defaultdict

import numpy as np

from callboard.core.messages import Segment


class RolloutBuffer:
    def __init__(self, envs: int) -> None:
        self.envs = envs
        self.staged: defaultdict[int, dict[int, Segment]] = defaultdict(dict)
        self.next_round = 0

    def add(self, segment: Segment) -> None:
        if segment.round >= self.next_round:
            self.staged[segment.round][segment.first_env] = segment

    def take(self, round: int) -> Segment | None:
        segments = self.staged[round]
        if sum(len(segment.envs) for segment in segments.values()) < self.envs:
            return None
        del self.staged[round]
        self.next_round = round + 1
        return join([segments[first_env] for first_env in sorted(segments)])


def join(parts: list[Segment]) -> Segment:
    """Neighbouring segments of one round, side by side. The learner has no use for lane states."""
    columns = {
        name: np.concatenate([getattr(part, name) for part in parts], axis=1)
        for name in ("actions", "log_probs", "rewards", "terminated", "truncated", "valid")
    }
    observations = zip(*(part.observations for part in parts), strict=True)
    finals = zip(*(part.final_observations for part in parts), strict=True)
    by_time = np.concatenate([part.truncated.nonzero()[0] for part in parts]).argsort(kind="stable")
    return Segment(
        round=parts[0].round,
        version=parts[0].version,
        first_env=parts[0].first_env,
        observations=[np.concatenate(leaf, axis=1) for leaf in observations],
        final_observations=[np.concatenate(leaf)[by_time] for leaf in finals],
        lanes=[],
        **columns,
    )
