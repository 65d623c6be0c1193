"""What actors, buffer and learner send to each other."""

from dataclasses import dataclass
from typing import Any, TypedDict

from callboard.core.spaces import Array


class LaneState(TypedDict):
    """What it takes to rebuild a lane as it stood at the end of a segment.

    A single environment is rebuilt by giving it the generator state `environment` (or, in its first
    episode, where that is None, its seed), resetting it, and replaying its last `episode_lengths[0]`
    actions. For a native vector, `environment` is its whole state, or None if that can't be read.
    """

    first_env: int
    noise: Any  # The state of the generator behind the lane's actions.
    environment: Any
    episode_lengths: list[int]
    episode_returns: list[float]
    checksum: int  # CRC-32 of the last observations.


@dataclass
class Segment:
    """T steps of N neighbouring environments, all under one version of the weights.

    Row t leads from `observations[t]` to `observations[t + 1]`, unless it ends an episode. A truncated row
    leads to its entry in `final_observations`, and a terminated row leads nowhere. A row that is not `valid`
    is a vector environment's autoreset step, and no transition.
    """

    round: int
    version: int
    first_env: int
    observations: list[Array]  # [T + 1, N, ...] for each leaf, raw.
    actions: Array  # [T, N, D], as the network gave them.
    log_probs: Array  # [T, N], under the acting policy.
    rewards: Array  # [T, N], the environment's own.
    terminated: Array  # [T, N]
    truncated: Array  # [T, N], never together with terminated.
    valid: Array  # [T, N]
    final_observations: list[Array]  # [K, ...] for each leaf, in the order of `truncated.nonzero()`.
    lanes: list[LaneState]

    @property
    def envs(self) -> range:
        return range(self.first_env, self.first_env + self.rewards.shape[1])


@dataclass
class Weights:
    """All that acting needs: the policy network with its normaliser, after `version` rounds of learning."""

    version: int
    arrays: dict[str, Array]
