"""Play a policy's episodes on seeds that training never uses, to score or to record them."""

import contextlib
import dataclasses
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from callboard.actors.episodes import Episode, in_sequence
from callboard.actors.sources import Source
from callboard.actors.survey import describe
from callboard.actors.tiles import Tile
from callboard.core import seeds
from callboard.core.errors import InputError
from callboard.core.experiment import Task
from callboard.core.networks import PolicyNetwork, threads
from callboard.core.settings import setting, settings
from callboard.core.spaces import ActionMap, Array, Spaces

WIDTH = 20  # Episodes played side by side.


@settings
class Evaluation:
    episodes: int = setting(20, "episodes to play", min=1, max=1_000_000)
    seed: int = setting(0, "seed of the environments", min=0, max=10**15)
    max_steps: int = setting(50_000, "steps after which an endless episode is cut", min=1, max=10**9)
    sample: bool = setting(False, "draw each action from the policy, rather than take its best")


@dataclass(frozen=True)
class Score:
    mean_return: float
    std_return: float  # The population deviation.
    episodes: int
    mean_length: float
    cut_episodes: int  # Those that had not ended at `max_steps`. They count with their return so far.


class Outcome(NamedTuple):
    total_reward: float
    length: int
    is_cut: bool


class Recording(NamedTuple):
    """One episode of T steps, as the environment saw it."""

    seed: int
    observations: list[Array]  # [T + 1, ...] for each leaf.
    actions: Array
    rewards: Array
    terminated: Array
    truncated: Array


class Player:
    """Environment i plays episode i, and no other. Taking whichever end first would favour short ones."""

    def __init__(self, source: Source, spaces: Spaces, native: bool, plan: Evaluation) -> None:
        """`spaces` are the policy's."""
        theirs, native = describe(source, native)
        self.source, self.plan, self.to_environment = source, plan, action_map(spaces, theirs, source.name)
        observation = (*spaces.features, *theirs.observation[len(theirs.features) :])
        self.task = Task(
            spaces=dataclasses.replace(spaces, observation=observation, mask=theirs.mask),
            seed=plan.seed,
            envs=plan.episodes,
            native=native,
            tile=WIDTH,
            steps=plan.max_steps,
            horizon=plan.max_steps,
            lag=0,
            compile=False,
        )

    def outcomes(self, network: PolicyNetwork, lanes: list[range]) -> list[Outcome]:
        outcomes = []
        for tile in self._tiles(lanes):
            ended = {each.env: each for _, some in tile.play(network, self.plan.max_steps) for each in some}
            so_far = map(
                Episode,
                tile.envs,
                tile.episodes.returns.tolist(),
                tile.episodes.lengths.tolist(),
                strict=True,
            )
            outcomes += [Outcome(*ended.get(each.env, each)[1:], each.env not in ended) for each in so_far]
        return outcomes

    def recordings(self, network: PolicyNetwork, lanes: list[range]) -> list[Recording]:
        recordings = []
        for tile in self._tiles(lanes):
            played = in_sequence([segment for segment, _ in tile.play(network, self.plan.max_steps)])
            for row, length in enumerate(played.valid.sum(0)):
                terminated = played.terminated[:length, row]
                recordings.append(
                    Recording(
                        seeds.environment_seed(self.plan.seed, tile.envs[row], evaluation=True),
                        [leaf[: length + 1, row] for leaf in played.observations],
                        self.to_environment(played.actions[:length, row]),
                        played.rewards[:length, row],
                        terminated,
                        (np.arange(length) == length - 1) & ~terminated,  # By its own limit, or by ours.
                    )
                )
        return recordings

    def _tiles(self, lanes: list[range]) -> Iterator[Tile]:
        options: dict[str, Any] = {"greedy": not self.plan.sample, "to_environment": self.to_environment}
        for hosted in self.task.tiles(lanes):
            with (
                threads(1),
                contextlib.closing(Tile(self.source, self.task, hosted, evaluation=True, **options)) as tile,
            ):
                for column in tile.ranges:
                    tile.open(column)
                yield tile


def score(outcomes: list[Outcome]) -> Score:
    returns, lengths, cuts = zip(*outcomes, strict=True)
    return Score(
        statistics.fmean(returns),
        statistics.pstdev(returns),
        len(returns),
        statistics.fmean(lengths),
        sum(cuts),
    )


def action_map(policy: Spaces, env: Spaces, name: str) -> ActionMap:
    """Refuses an environment that the policy does not fit. A clone may know less than all of it."""
    layouts = [{leaf.path: leaf.shape for leaf in spaces.features} for spaces in (policy, env)]
    ours, theirs = policy.action, env.action
    fits = layouts[0] == layouts[1] and (ours.kind, ours.size) == (theirs.kind, theirs.size)
    if fits and ours.kind == "choice":
        is_within = np.all(np.greater_equal(ours.low, theirs.low) & np.less_equal(ours.high, theirs.high))
        fits = bool(is_within) and (not env.mask or ours.options == theirs.options)
    if not fits:
        raise InputError(f"The policy has {policy}. {name} has other spaces: {env}.")
    return ActionMap(ours, within=theirs)
