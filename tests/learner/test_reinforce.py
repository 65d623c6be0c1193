import dataclasses
import functools

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from scripted import Match, Steady, rounds

import callboard
from callboard import REINFORCE
from callboard.learner.batches import Rollout

BARE = REINFORCE(baseline="none", normalise_returns=False, gamma=0.9)


def limited(steps):
    return lambda: gymnasium.wrappers.TimeLimit(Steady(), steps)


def advantages(learner, segment):
    return learner.targets(Rollout(segment, learner.device))["advantages"].view(segment.valid.shape).numpy()


def test_the_loss_on_literal_values():
    outputs = torch.tensor([[-1.0, -2, 99], [0.5, 0.7, 99], [1, 2, 99]])
    batch = {"advantages": [2, -3, 99], "log_probs": [-1, -4, 0], "returns": [2, 5, 0], "mask": [1, 1, 0]}
    _, metrics = REINFORCE(entropy_coef=0.1, value_coef=2).loss(
        outputs, {k: torch.tensor(v) for k, v in batch.items()}
    )
    expected = {"policy_loss": -2, "entropy": 0.6, "kl": 1, "value_loss": 2.5, "loss": -2 - 0.06 + 5}
    assert {name: value.item() for name, value in metrics.items()} == pytest.approx(expected)


def test_returns_run_to_the_episode_s_end_however_long_it_is():
    learner, segment, _ = rounds("Acrobot-v1", dataclasses.replace(BARE, gamma=0.999), 0, envs=2)
    expected = [sum(0.999**k * r for k, r in enumerate(segment.rewards[t:, 0])) for t in range(500)]
    np.testing.assert_allclose(advantages(learner, segment)[:, 0], expected, rtol=1e-4)


@pytest.mark.parametrize("normalise", [False, True])
def test_the_mean_baseline_is_that_of_the_real_steps_alone(normalise):
    learner, segment, _ = rounds(
        "CartPole-v1", dataclasses.replace(BARE, baseline="mean", normalise_returns=normalise), 0
    )
    left = (segment.valid.sum(0) - np.arange(len(segment.valid))[:, None])[segment.valid]
    returns = (1 - 0.9**left) / 0.1
    expected = (returns - returns.mean()) / (returns.std() if normalise else 1)
    assert not segment.valid.all()
    np.testing.assert_allclose(advantages(learner, segment)[segment.valid], expected, atol=1e-4)


def test_only_a_learned_baseline_bootstraps_from_a_time_limit():
    learner, segment, _ = rounds(limited(2), BARE, 0)
    assert advantages(learner, segment)[:, 0] == pytest.approx([1.9, 1])
    learner, segment, _ = rounds(limited(2), REINFORCE(gamma=0.5, learning_rate=0.01), 100)
    returns = learner.targets(Rollout(segment, learner.device))["returns"]
    assert (returns * learner.returns.deviation + learner.returns.mean).tolist() == pytest.approx(
        [2] * 8, abs=0.1
    )


def test_the_kl_stop_ends_a_round_early():
    free, held = (
        rounds("Acrobot-v1", REINFORCE(learning_rate=0.02, max_kl=kl), 1)[2][0][1] for kl in (0, 0.002)
    )
    assert 0 < held.updates < free.updates and held.metrics["kl"] <= 0.002 < free.metrics["kl"]


def test_the_entropy_bonus_raises_entropy():
    def entropies(coefficient):
        env = functools.partial(Match, spaces.Discrete(3), [1, 2])
        history = rounds(env, REINFORCE(entropy_coef=coefficient, learning_rate=0.01), 40, envs=16)[2]
        assert set(history[0][1].metrics) == set(REINFORCE.metrics)
        return history[-1][1].metrics["entropy"]

    assert entropies(0) < 0.3 and entropies(5) > 1


@pytest.mark.parametrize("baseline", ["learned", "mean", "none"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_learns_continuous_actions(train, baseline, device):
    env = functools.partial(Match, spaces.Box(0, 2, (1,)), [[0.4], [1.5]])
    run = train(env, "reinforce", baseline=baseline, envs=32, steps=3_000, learning_rate=0.003, device=device)
    assert callboard.evaluate(run.policy, env).mean_return > -0.15
    assert "lag = 0" in (run.folder / "config.toml").read_text()
