import functools

import numpy as np
import pytest
import torch
from scripted import Steady, source_and_task

from callboard import PPO, RunError
from callboard.actors.actor import Actor, Arrival
from callboard.core import seeds, wire
from callboard.core.messages import Segment, Weights
from callboard.core.specs import RolloutSpec
from callboard.replay.rollout import join

COUNTERS = ["Counting-v0", "CountingNextStep-v0", "CountingSameStep-v0", "CountingDisabled-v0"]


def collect(env, *, rounds, steps, cuts=(), whole=False, **experiment):
    """Each round's segments, as the buffer gets them from actors that split the lanes at `cuts`."""
    source, task = source_and_task(env, **experiment)
    weights, lanes = Weights(0, PPO().learner(task, "cpu").weights()), task.lanes()
    weights.arrays["head.weight"] *= 100
    shares = [lanes[start:stop] for start, stop in zip((0, *cuts), (*cuts, None), strict=True)]
    actors = [Actor(source, task, PPO().policy(task), RolloutSpec(steps, whole)) for _ in shares]
    for actor, share in zip(actors, shares, strict=True):
        actor.host([Arrival(lane) for lane in share])
    by_round, episodes = [], []
    for _ in range(rounds):
        results = [actor.collect(share, weights) for actor, share in zip(actors, shares, strict=True)]
        by_round.append([wire.decode(wire.encode(s), Segment) for segments, _ in results for s in segments])
        episodes += [episode for _, collected in results for episode in collected.episodes]
    return by_round, episodes, actors[0].network


@pytest.mark.parametrize("steps", [1, 7])
@pytest.mark.parametrize("env", COUNTERS)
def test_no_step_is_lost_doubled_or_joined_across_episodes(env, steps):
    by_round, episodes, _ = collect(env, rounds=70 // steps, steps=steps, envs=5, tile=2, cuts=[1])
    lives, upcoming, totals, ended = [0] * 5, [(0, 0)] * 5, [0] * 5, []
    for batch in map(join, by_round):
        [observations], finals = batch.observations, list(batch.final_observations[0])
        assert not (batch.terminated & batch.truncated).any()
        assert not ((batch.terminated | batch.truncated) & ~batch.valid).any()
        for t, n in np.argwhere(batch.valid):
            name, episode, step, _ = observations[t, n]
            lives[n] += 1
            totals[n] += lives[n]
            assert (batch.rewards[t, n], (episode, step)) == (lives[n], upcoming[n])
            upcoming[n] = episode, step + 1
            if not batch.terminated[t, n]:
                following = finals.pop(0) if batch.truncated[t, n] else observations[t + 1, n]
                assert following.tolist() == [name, episode, step + 1, 10 + batch.actions[t, n, 0]]
            if batch.terminated[t, n] or batch.truncated[t, n]:
                assert batch.terminated[t, n] == (episode % 2 == 0)
                ended.append((n, totals[n], step + 1))
                upcoming[n], totals[n] = (episode + 1, 0), 0
        assert not finals
    assert sorted(episodes) == sorted(ended) and len(ended) > 50
    assert min(lives) > 40 and (max(lives) < 70 if "NextStep" in env else min(lives) == 70)


@pytest.mark.parametrize("env", COUNTERS)
def test_whole_episodes_begin_at_a_reset_and_run_to_their_end(env):
    by_round, episodes, _ = collect(env, rounds=8, steps=6, whole=True, envs=5, tile=2, cuts=[1])
    lengths = []
    for batch in map(join, by_round):
        [observations], [finals] = batch.observations, batch.final_observations
        for n, length in enumerate(batch.valid.sum(0)):
            assert batch.valid[:length, n].all()
            assert observations[:length, n, 2].tolist() == list(range(length))
            assert (batch.terminated | batch.truncated)[:, n].nonzero()[0].tolist() == [length - 1]
            lengths.append(length)
        assert finals[:, 2].tolist() == (batch.truncated.nonzero()[0] + 1).tolist()
        assert len(batch.valid) == max(lengths[-5:])
    assert sorted(lengths) == sorted(episode.length for episode in episodes) and max(lengths) == 6


def test_an_episode_that_outgrows_its_limit_is_named():
    with pytest.raises(RunError, match=r"not ended after 70 steps. Raise --max-episode-steps"):
        collect(Steady, rounds=1, steps=70, whole=True, envs=2)


@pytest.mark.parametrize("env", COUNTERS)
def test_no_two_environments_share_a_random_stream(env):
    names, actions = set(), set()
    for seed in (0, 1, 2):
        batch = join(collect(env, rounds=1, steps=1, envs=12, tile=4, seed=seed)[0][0])
        names |= set(batch.observations[0][0, :, 0])
        batch = join(collect(Steady, rounds=1, steps=40, envs=12, tile=4, seed=seed)[0][0])
        actions |= {column.tobytes() for column in batch.actions.swapaxes(0, 1)}
    assert len(names) == len(actions) == 36


def test_evaluation_seeds_are_not_training_seeds_and_all_fit_31_bits():
    for seed in range(200):
        training = seeds.environment_seed(seed, 65_535)
        evaluation = seeds.environment_seed(seed, 0, evaluation=True)
        assert training < 2**30 <= evaluation < 2**31 - 1_000_000


@pytest.mark.parametrize("env", ["Acrobot-v1", "Pendulum-v1", "CartPole-v1"])
def test_where_a_lane_runs_changes_no_bit(env):
    whole, *splits = (
        wire.encode(join(collect(env, rounds=2, steps=30, envs=11, tile=3, cuts=cuts)[0][-1])).tobytes()
        for cuts in ([], [1], [1, 2, 3])
    )
    assert splits == [whole, whole]


def test_log_probs_are_those_of_the_actions_taken():
    [[segment]], _, network = collect("Pendulum-v1", rounds=1, steps=9, envs=3)
    with torch.no_grad():
        normal = torch.distributions.Normal(
            network(network.inputs([torch.tensor(segment.observations[0][:-1])])), 0.5
        )
    expected = normal.log_prob(torch.tensor(segment.actions).view(27, 1)).view(9, 3)
    np.testing.assert_allclose(segment.log_probs, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("nan reward", "a reward that is not finite, in environment 0 at its step 40"),
        ("nan observation", "an observation that is not finite.* environment 0 at its step 41"),
        ("raise", "(?s)environment 0 at its step 40:.*scripted.py.*ZeroDivisionError: the simulator broke"),
    ],
)
def test_an_environment_s_fault_is_named(fault, message):
    with pytest.raises(RunError, match=message):
        collect(functools.partial(Steady, fault), rounds=2, steps=30, envs=2)
