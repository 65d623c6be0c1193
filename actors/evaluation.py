"""Score a policy: greedy episodes, on seeds that training never uses."""

import contextlib
import statistics
from dataclasses import dataclass

from callboard.actors.episodes import Episode
from callboard.actors.sources import Source
from callboard.actors.survey import describe
from callboard.actors.tiles import Tile
from callboard.core.errors import InputError
from callboard.core.experiment import Task
from callboard.core.networks import PolicyNetwork, one_thread
from callboard.core.policy import Policy
from callboard.core.settings import setting, settings

WIDTH = 20  # Episodes played side by side.


@settings
class Evaluation:
    episodes: int = setting(20, "episodes to play", min=1, max=1_000_000)
    seed: int = setting(0, "seed of the environments", min=0, max=10**15)
    max_steps: int = setting(50_000, "steps after which an endless episode is cut", min=1, max=10**9)


@dataclass(frozen=True)
class Score:
    mean_return: float
    std_return: float  # The population deviation.
    episodes: int
    mean_length: float
    cut_episodes: int  # Those that had not ended at `max_steps`. They count with their return so far.


def evaluate(policy: Policy, source: Source, evaluation: Evaluation) -> Score:
    """Each environment plays one episode. Taking whichever end first would favour short ones."""
    spaces, native = describe(source, policy.native)
    if spaces != policy.spec.spaces:
        raise InputError(f"The policy was trained on {policy.env}, and {source.name} has other spaces.")
    network = PolicyNetwork(policy.spec)
    network.load(policy.arrays)
    task = Task(
        spaces=spaces,
        seed=evaluation.seed,
        envs=evaluation.episodes,
        native=native,
        tile=WIDTH,
        steps=evaluation.max_steps,
        horizon=evaluation.max_steps,
        lag=0,
        compile=False,
    )
    episodes: list[Episode] = []
    cut = 0
    for first in range(0, task.envs, WIDTH):
        envs = range(first, min(first + WIDTH, task.envs))
        lanes = [envs] if native else [range(env, env + 1) for env in envs]
        with one_thread(), contextlib.closing(Tile(source, task, lanes, evaluation=True)) as tile:
            ended = {each.env: each for _, some in tile.play(network, evaluation.max_steps) for each in some}
        cut += len(envs) - len(ended)
        so_far = map(Episode, envs, tile.episodes.returns.tolist(), tile.episodes.lengths.tolist())
        episodes += [ended.get(episode.env, episode) for episode in so_far]
    returns = [episode.total_reward for episode in episodes]
    length = statistics.fmean(episode.length for episode in episodes)
    return Score(statistics.fmean(returns), statistics.pstdev(returns), len(episodes), length, cut)
