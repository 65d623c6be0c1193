import copy
import dataclasses
import functools

import numpy as np
import pytest
import torch
from gymnasium import spaces
from scripted import Match, Quitting, Shelf, source_and_task
from torch import nn
from torch.testing import assert_close

import callboard
from callboard import DDQN, RunError
from callboard.core.distributions import EpsilonGreedy
from callboard.core.messages import Transitions
from callboard.learner.ddqn import double_target
from callboard.learner.pieces import Flat
from callboard.replay.shard import ReplayShard

PLAIN = DDQN(
    batch_size=6,
    hidden=(9,),
    dueling=False,
    normalise_observations=False,
    learning_rate=0.01,
    learning_rate_schedule="constant",
    prioritised=True,
    target_period=3,
    max_grad_norm=0,
)


def learner_for(env, ddqn, device="cpu", compile=False, **experiment):
    return ddqn.learner(source_and_task(env, ddqn, envs=1, compile=compile, **experiment)[1], device)


def random_transitions(rows, steps=0, width=6):
    rng = np.random.default_rng(rows)
    before, after = rng.standard_normal((2, rows, width), np.float32)
    rewards = 2 * rng.standard_normal(rows, np.float32)
    discounts = np.float32(rng.choice([0, 0.5, 0.9], rows))
    ids, probabilities, actions = np.arange(rows), rng.uniform(0.1, 1, rows), rng.integers(3, size=(rows, 1))
    return Transitions(steps, ids, ids, probabilities, [before], actions, rewards, discounts, [after])


def test_the_online_network_picks_and_the_target_network_values():
    q = EpsilonGreedy([3])
    valid = torch.tensor([[True, True, True], [True, False, True], [False, False, False]])
    online = q.masked(torch.tensor([[1.0, 5, 2], [3, 90, 4], [1, 2, 3]]), valid)
    target = q.masked(torch.tensor([[70.0, 10, 80], [60, 50, 20], [7, 8, 9]]), valid)
    targets = double_target(q, torch.tensor([1.0, 2, 3]), torch.tensor([0.5, 0.25, 0]), online, target)
    assert targets.tolist() == [1 + 0.5 * 10, 2 + 0.25 * 20, 3]


@pytest.mark.parametrize(
    ("changes", "compile", "device"),
    [
        ({}, False, "cpu"),
        ({"batch_size": 1, "max_grad_value": 0.05}, False, "cpu"),
        ({"tau": 0.3, "target_period": 1, "max_grad_norm": 0.2}, False, "cpu"),
        pytest.param({"max_grad_norm": 0.2}, True, "cpu", marks=pytest.mark.slow),
        pytest.param({}, True, "cuda", marks=pytest.mark.gpu),
    ],
)
def test_updates_agree_with_plain_torch(changes, compile, device):
    ddqn = dataclasses.replace(PLAIN, **changes)
    learner = learner_for("Acrobot-v1", ddqn, device, compile, horizon=100)
    assert learner.compilation.compiled == compile, learner.compilation
    online = nn.Sequential(nn.Linear(6, 9), nn.ReLU(), nn.Linear(9, 3))
    Flat(online).write(learner.engine.state.target)
    target, optimiser = copy.deepcopy(online), torch.optim.Adam(online.parameters(), 0.01)
    batch, metrics, errors = random_transitions(8 * ddqn.batch_size, steps=50), [], []
    weights = batch.probabilities**-0.7  # β is halfway from 0.4 to 1.
    columns = *batch.observations, batch.actions, batch.rewards, batch.discounts, *batch.next_observations
    columns = [torch.tensor(column).split(ddqn.batch_size) for column in (*columns, weights / weights.max())]
    for update, (before, action, reward, discount, after, weight) in enumerate(zip(*columns, strict=True), 1):
        best = online(after).argmax(1, keepdim=True)
        q = online(before).gather(1, action)[:, 0]
        y = reward + discount * target(after).gather(1, best)[:, 0].detach()
        errors += (y - q).abs().tolist()
        loss = (weight * torch.where((y - q).abs() < 1, (y - q) ** 2 / 2, (y - q).abs() - 0.5)).mean()
        optimiser.zero_grad()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(online.parameters(), ddqn.max_grad_norm or torch.inf)
        nn.utils.clip_grad_value_(online.parameters(), ddqn.max_grad_value or torch.inf)
        optimiser.step()
        metrics.append([loss.item(), norm.item(), np.mean(q.tolist()), np.std(q.tolist())])
        if update % ddqn.target_period == 0:
            Flat(target).write((1 - ddqn.tau) * Flat(target).read() + ddqn.tau * Flat(online).read())

    progress, state = learner.update(batch), learner.engine.state
    assert progress.updates == 8 and set(progress.metrics) == set(DDQN.metrics)
    ours = [progress.metrics[name] for name in ("loss", "grad_norm", "q_mean", "q_std")]
    assert ours == pytest.approx(np.mean(metrics, 0), abs=1e-4)
    assert progress.priorities.values == pytest.approx(np.add(errors, 1e-3), abs=1e-4)
    assert_close(state.online.parameters.cpu(), Flat(online).read(), atol=5e-5, rtol=0)
    assert_close(state.target.cpu(), Flat(target).read(), atol=5e-5, rtol=0)


@pytest.mark.parametrize(("gamma", "passes"), [(0, 1), (0.9, 3)])
def test_without_a_discount_both_next_state_passes_are_skipped(gamma, passes):
    learner, calls = learner_for("Acrobot-v1", dataclasses.replace(PLAIN, gamma=gamma)), []
    learner.network.register_forward_hook(lambda *_: calls.append(1))
    batch = random_transitions(6)
    learner.update(batch if gamma else dataclasses.replace(batch, next_observations=[]))
    assert len(calls) == passes


def test_clipping_by_value_does_not_hide_an_infinite_gradient():
    learner = learner_for("Acrobot-v1", dataclasses.replace(PLAIN, max_grad_value=1))
    batch = random_transitions(6)
    batch.rewards[0] = np.inf
    with pytest.raises(RunError, match="not finite"):
        learner.update(batch)


def test_epsilon_falls_over_its_span_and_is_published():
    learner = learner_for("Acrobot-v1", DDQN(epsilon=0.8, epsilon_floor=0.25, epsilon_span=0.5), horizon=100)
    published = [learner.weights()["distribution.epsilon"].item()]
    for steps in (25, 50, 90):
        assert learner.update(random_transitions(0, steps)).updates == 0
        published.append(learner.weights()["distribution.epsilon"].item())
    assert published == pytest.approx([0.8, 0.5, 0.2, 0.2])


def test_a_run_makes_exactly_its_updates_and_returns_priorities_two_rounds_later(train, monkeypatch):
    received, settle = [], ReplayShard.settle

    def spy(shard, round, priorities):
        received.append(sum(len(each.ids) for each in priorities))
        return settle(shard, round, priorities)

    monkeypatch.setattr(ReplayShard, "settle", spy)
    run = train(
        "Acrobot-v1", "ddqn", steps=320, warmup=100, updates_per_step="1/3", prioritised=True, batch_size=1
    )
    assert (run.summary["updates"], received) == (220 // 3, [0, 0, 0, 28 // 3, 92 // 3 - 28 // 3])


def test_a_terminal_state_with_no_valid_action_stays_finite(train):
    run = train(functools.partial(Shelf, "info"), "ddqn", n_step=1)
    assert all(np.isfinite(array).all() for array in run.policy.arrays.values())
    learner = learner_for(functools.partial(Shelf, "info"), PLAIN)
    batch = random_transitions(6, width=1)
    batch.observations.append(np.ones((6, 5), bool))
    batch.next_observations.append(np.repeat(batch.discounts[:, None] > 0, 5, axis=1))
    assert 0 in batch.discounts and learner.update(batch).metrics["loss"] < 10


@pytest.mark.parametrize("algorithm", ["ppo", "ddqn"])
def test_a_time_limit_is_no_reason_to_quit(train, algorithm):
    assert train(Quitting, algorithm, gamma=0.9, steps=4_000, learning_rate=0.01).policy.act([0]) == 0
    assert train(Quitting, algorithm, gamma=0.5, steps=1_000, learning_rate=0.01).policy.act([0]) == 1


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_learns_several_choices_at_once(train, device):
    env = functools.partial(Match, spaces.MultiDiscrete([2, 4], start=[5, 0]), [[5, 3], [6, 1]])
    policy = train(env, "ddqn", steps=1_500, learning_rate=0.01, epsilon_span=1, device=device).policy
    assert callboard.evaluate(policy, env).mean_return == 0
