"""What actors, buffer and learner send to each other."""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

from callboard.core.spaces import Array

STEP_FIELDS = ("actions", "log_probs", "rewards", "terminated", "truncated", "valid")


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
    is no transition: it is a vector environment's autoreset step, or padding after a whole episode.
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

    def of(self, envs: range) -> "Segment":
        """The part that concerns `envs`, which may be empty. A lane's state goes with its first env."""
        if envs.start <= self.envs.start and self.envs.stop <= envs.stop:
            return self
        start, stop = (max(edge - self.first_env, 0) for edge in (envs.start, envs.stop))
        truncated_envs = self.truncated.nonzero()[1]
        kept = (start <= truncated_envs) & (truncated_envs < stop)
        return Segment(
            round=self.round,
            version=self.version,
            first_env=self.first_env + start,
            observations=[leaf[:, start:stop] for leaf in self.observations],
            final_observations=[leaf[kept] for leaf in self.final_observations],
            lanes=[lane for lane in self.lanes if lane["first_env"] in envs],
            **{name: getattr(self, name)[:, start:stop] for name in STEP_FIELDS},
        )


@dataclass
class Transitions:
    """M samples from replay, for a whole number of batches. Each is a window of up to n steps."""

    steps: int  # Transitions collected so far, which schedules run on.
    places: Array  # [M], where each belongs among the samples of all shards.
    ids: Array  # [M], never used twice in a run.
    probabilities: Array  # [M], of drawing it.
    observations: list[Array]  # [M, ...] for each leaf, raw.
    actions: Array  # [M, D]
    rewards: Array  # [M], the window's discounted sum.
    discounts: Array  # [M], γ to the window's length, or 0 if it ends in a termination.
    next_observations: list[Array]  # [M, ...] after the window. With γ = 0 the list is empty.


@dataclass
class Demonstrations:
    """M observations, each with the action that was shown for it."""

    first: int  # Rows that came before these.
    observations: list[Array]  # [M, ...] for each leaf, raw. They have no action mask.
    actions: Array  # [M, D], as a network would give them.


class Priorities(NamedTuple):
    """What a learner sends back about the samples that it has used."""

    ids: Array
    values: Array  # Above 0.


class Census(NamedTuple):
    """What one shard tells the others, so that together they sample like one buffer."""

    steps: int  # Transitions that it has ever been given.
    mass: float  # The sum of its sampling weights.


@dataclass
class Weights:
    """All that acting needs: the policy network with its normaliser, after `version` rounds of learning."""

    version: int
    arrays: dict[str, Array]
