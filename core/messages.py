"""What actors, buffer and learner send to each other."""

import dataclasses
from collections.abc import Container
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

import numpy as np

from callboard.core.spaces import Array

STEP_FIELDS = ("actions", "log_probs", "rewards", "terminated", "truncated", "valid")


class LaneState(TypedDict):
    """What it takes to rebuild a lane as it stood at the end of a segment. Lists have an entry for each env.

    An environment is built and seeded, given its `snapshot`, reset, and made to repeat its `actions`.
    A snapshot that holds an observation is of the segment's end, and needs neither reset nor actions.
    """

    noise: Any  # The state of the generator behind the lane's actions.
    seed: int
    snapshot: dict[str, Any] | None  # None in the first episode, and where a vector's state can't be read.
    actions: list[bytes]  # Of the current episode, in pieces.
    has_earlier_actions: bool  # Whether those in the state before this one come first.
    steps: list[int]
    episode_lengths: list[int]
    episode_returns: list[float]
    checksum: int  # CRC-32 of the last observations.


@dataclass
class Segment:
    """T steps of N environments, each under one version of the weights.

    Row t leads from `observations[t]` to `observations[t + 1]`, unless it ends an episode. A truncated row
    leads to its entry in `final_observations`, and a terminated row leads nowhere. A row that is not `valid`
    is no transition: it is a vector environment's autoreset step, or padding after a whole episode.
    """

    version: int  # The oldest.
    envs: list[int]
    follows: Array  # [N], whether the column goes on where it ended in the segment before.
    observations: list[Array]  # [T + 1, N, ...] for each leaf, raw.
    actions: Array  # [T, N, D], as the network gave them.
    log_probs: Array  # [T, N], under the acting policy.
    rewards: Array  # [T, N], the environment's own.
    terminated: Array  # [T, N]
    truncated: Array  # [T, N], never together with terminated.
    valid: Array  # [T, N]
    final_observations: list[Array]  # [K, ...] for each leaf, in the order of `truncated.nonzero()`.

    def of(self, envs: Container[int]) -> Segment:
        """The part that concerns `envs`, which may be empty."""
        return self.columns([column for column, env in enumerate(self.envs) if env in envs])

    def columns(self, order: list[int]) -> Segment:
        if order == list(range(len(self.envs))):
            return self
        finals = self.truncated.cumsum().reshape(self.truncated.shape) - 1
        kept = finals[:, order][self.truncated[:, order]]
        return dataclasses.replace(
            self,
            envs=[self.envs[column] for column in order],
            follows=self.follows[order],
            observations=[leaf.take(np.array(order, int), axis=1) for leaf in self.observations],
            final_observations=[leaf[kept] for leaf in self.final_observations],
            **{name: getattr(self, name).take(np.array(order, int), axis=1) for name in STEP_FIELDS},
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
    rows: Array | None = None  # [M], sent in place of those two to a learner that holds the dataset.


class Priorities(NamedTuple):
    """What a learner sends back about the samples that it has used."""

    ids: Array
    values: Array  # Above 0.


class Census(NamedTuple):
    """What one shard tells the others, so that together they sample like one buffer."""

    steps: int  # Transitions that it has ever been given.
    mass: float  # The sum of its sampling weights.


class Piece(NamedTuple):
    """A bounded part of a buffer's state. Restoring all that are still needed, in order, gives the whole."""

    content: dict[str, Any]
    until: int = 0  # Later checkpoints need it too, while the buffer holds positions below this.


@dataclass
class Weights:
    """All that acting needs: the policy network with its normaliser, after `version` rounds of learning."""

    version: int
    arrays: dict[str, Array]
