import dataclasses
import functools

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from scripted import Match, Steady, rounds, source_and_task
from torch import nn
from torch.testing import assert_close

import callboard
from callboard import PPO
from callboard.learner.batches import Rollout, minibatches
from callboard.learner.pieces import Flat, gradient

ROWS = 24
EVERYTHING = PPO(
    rollout_steps=ROWS, hidden=(9, 7), entropy_coef=0.05, value_coef=0.7, value_clip=0.3, max_grad_norm=0.4
)
BARE = PPO(
    rollout_steps=ROWS,
    hidden=(9, 7),
    shared=True,
    normalise_advantages=False,
    max_grad_norm=0,
    activation="relu",
)


def learner_for(env, ppo, device="cpu", **experiment):
    return ppo.learner(source_and_task(env, ppo, **{"envs": 1} | experiment)[1], device)


class PlainPPO(nn.Module):
    """The same parameters in the same order, with torch's own layers and distributions."""

    def __init__(self, ppo, inputs, outputs, continuous):
        super().__init__()
        activation = nn.Tanh if ppo.activation == "tanh" else nn.ReLU

        def trunk():
            return nn.Sequential(nn.Linear(inputs, 9), activation(), nn.Linear(9, 7), activation())

        self.ppo, self.log_std = ppo, nn.Parameter(torch.zeros(outputs)) if continuous else None
        self.trunk, self.head = trunk(), nn.Linear(7, outputs)
        self.value_trunk, self.value_head = self.trunk if ppo.shared else trunk(), nn.Linear(7, 1)

    def forward(self, batch, clip):
        ppo, real = self.ppo, batch["mask"].bool()
        [inputs] = batch["inputs"]
        batch = {name: leaf[real] for name, leaf in batch.items() if name != "inputs"}
        outputs = self.head(self.trunk(inputs[real]))
        values = self.value_head(self.value_trunk(inputs[real]))[:, 0]
        if self.log_std is None:
            policy = torch.distributions.Categorical(logits=outputs[:, None])
        else:
            policy = torch.distributions.Normal(outputs, self.log_std.exp())
        ratio = (policy.log_prob(batch["actions"]).sum(1) - batch["log_probs"]).exp()
        advantages = batch["advantages"]
        if ppo.normalise_advantages:
            advantages = (advantages - advantages.mean()) / advantages.std(correction=0)
        held = torch.where(advantages > 0, ratio.clamp(max=1 + clip), ratio.clamp(min=1 - clip))
        errors = [values]
        if ppo.value_clip:
            errors.append(values.clamp(batch["values"] - ppo.value_clip, batch["values"] + ppo.value_clip))
        metrics = {
            "policy_loss": -(batch["weights"] * held * advantages).mean(),
            "value_loss": ((torch.stack(errors) - batch["returns"]) ** 2).amax(0).mean() / 2,
            "entropy": policy.entropy().sum(1).mean(),
            "ratio": ratio.mean(),
            "approx_kl": (ratio - 1 - ratio.log()).mean(),
            "clip_fraction": ((ratio > 1 + clip) | (ratio < 1 - clip)).float().mean(),
        }
        loss = (
            metrics["policy_loss"]
            + ppo.value_coef * metrics["value_loss"]
            - ppo.entropy_coef * metrics["entropy"]
        )
        return loss, metrics | {"loss": loss}


def random_batch(env, real_rows=ROWS - 3):
    continuous = env == "Pendulum-v1"
    batch = {name: torch.randn(ROWS) for name in ("advantages", "values", "returns")}
    return batch | {
        "log_probs": torch.randn(ROWS) * 0.3 - 1.1,
        "weights": torch.rand(ROWS) + 0.5,
        "mask": (torch.arange(ROWS) < real_rows).float(),
        "inputs": [torch.randn(ROWS, 3 if continuous else 6)],
        "actions": torch.randn(ROWS, 1) if continuous else torch.randint(3, (ROWS, 1)),
    }


def one_update(learner, batch, rate=0.01, clip=0.2):
    stacked = torch.utils._pytree.tree_map(lambda leaf: leaf[None].to(learner.device), batch)
    learner.engine.run(stacked, {"learning_rate": rate, "clip_range": clip, "policy_rate": rate})
    return learner.engine.finish_round()


@pytest.mark.parametrize(
    ("env", "ppo", "compile", "device"),
    [
        *((env, ppo, False, "cpu") for env in ("Acrobot-v1", "Pendulum-v1") for ppo in (BARE, EVERYTHING)),
        ("Acrobot-v1", EVERYTHING, True, "cpu"),
        *(
            pytest.param(env, EVERYTHING, compile, "cuda", marks=pytest.mark.gpu)
            for env in ("Acrobot-v1", "Pendulum-v1")
            for compile in (False, True)
        ),
    ],
)
def test_loss_gradient_and_adam_steps_agree_with_plain_torch(env, ppo, compile, device):
    torch.manual_seed(0)
    learner = learner_for(env, ppo, device, compile=compile)
    assert learner.compilation.compiled == compile, learner.compilation
    plain = PlainPPO(ppo, 3, 1, True) if env == "Pendulum-v1" else PlainPPO(ppo, 6, 3, False)
    Flat(plain).write(learner.engine.state.parameters)
    optimiser = torch.optim.Adam(plain.parameters(), eps=1e-5)
    for update in range(5):
        batch, rate, clip = random_batch(env), 0.02 / (update + 1), 0.3 / (update + 1)
        optimiser.zero_grad()
        loss, expected = plain(batch, clip)
        loss.backward()
        expected["grad_norm"] = nn.utils.clip_grad_norm_(plain.parameters(), ppo.max_grad_norm or torch.inf)
        optimiser.param_groups[0]["lr"] = rate
        optimiser.step()

        metrics = one_update(learner, batch, rate, clip).metrics
        assert metrics == pytest.approx({name: value.item() for name, value in expected.items()}, abs=1e-4)
        assert 0 < metrics["clip_fraction"] <= 1
        if update == 0:  # Adam's first mean is a tenth of the gradient.
            gradients = torch.cat([parameter.grad.flatten() for parameter in plain.parameters()])
            assert_close(learner.engine.state.mean.cpu() * 10, gradients)
        assert_close(learner.engine.state.parameters.cpu(), Flat(plain).read(), atol=5e-5, rtol=0)


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize(("real_rows", "advantage"), [(ROWS, 3.0), (ROWS, 0.0), (1, 3.0)])
def test_constant_advantages_and_a_minibatch_of_one_stay_finite(compile, real_rows, advantage):
    learner = learner_for("Acrobot-v1", EVERYTHING, compile=compile)
    progress = one_update(
        learner, random_batch("Acrobot-v1", real_rows) | {"advantages": torch.full((ROWS,), advantage)}
    )
    assert (progress.updates, progress.metrics["policy_loss"]) == (1, 0)
    assert learner.engine.state.parameters.isfinite().all()


@pytest.mark.parametrize(("steps", "size"), [(17, 16), (3, 2), (1, 128)])
def test_a_round_that_leaves_a_remainder_of_one_trains(train, steps, size):
    run = train(Steady, envs=1, rollout_steps=steps, minibatch_size=size, steps=3 * steps, epochs=1)
    assert run.summary["updates"] == 3 * -(-steps // size)
    assert all(np.isfinite(array).all() for array in run.policy.arrays.values())


@pytest.mark.parametrize("size", [1, 4, 5, 16, 17, 40])
def test_an_epoch_holds_each_transition_once_in_even_minibatches(size):
    rows = torch.arange(0, 34, 2)
    batches = minibatches({"row": torch.arange(34)}, rows, size, np.random.default_rng(0))
    assert sorted(batches["row"][batches["mask"] == 1].tolist()) == rows.tolist()
    assert batches["mask"].sum(1).max() - batches["mask"].sum(1).min() <= 1


def test_the_entropy_bonus_has_a_gradient_that_raises_entropy():
    ppo = dataclasses.replace(EVERYTHING, value_coef=0)
    learner = learner_for("Pendulum-v1", ppo)
    batch = random_batch("Pendulum-v1") | {"advantages": torch.zeros(ROWS)}

    def loss(parameters):
        return ppo.loss(learner.flat(parameters, batch["inputs"], batch["actions"]), batch, torch.tensor(0.2))

    gradients, _ = gradient(loss, learner.engine.state.parameters)
    assert gradients[0] == pytest.approx(-0.05) and not gradients[1:].any()


@pytest.mark.parametrize("normalise", [False, True])
def test_a_time_limit_is_no_ending_to_the_values(normalise):
    """Reward 1 for ever at γ = 0.8 is worth 5. If the limit of two steps were an ending, it would be 1.4."""
    ppo = PPO(gamma=0.8, rollout_steps=16, learning_rate=0.01, normalise_returns=normalise)
    learner, segment, _ = rounds(lambda: gymnasium.wrappers.TimeLimit(Steady(), 2), ppo, 50)
    values = learner.targets(Rollout(segment, learner.device))["values"]
    assert (values * learner.returns.deviation + learner.returns.mean).mean() == pytest.approx(5, abs=0.2)
    assert (learner.returns.count > 0) == normalise


def test_lag_is_weighted_by_the_ratio_to_the_acting_policy():
    learner, fresh, history = rounds("Pendulum-v1", PPO(rollout_steps=16, learning_rate=0.01), 3)
    assert_close(learner.targets(Rollout(fresh, learner.device))["weights"], torch.ones(64))
    stale = Rollout(history[-1][0], learner.device)
    targets = learner.targets(stale)
    assert (targets["weights"] - 1).abs().max() > 0.05
    assert_close(targets["log_probs"] - targets["weights"].log(), stale.log_probs)
    learner.ppo = dataclasses.replace(learner.ppo, decoupled=False)
    coupled = learner.targets(stale)
    assert_close((coupled["log_probs"], coupled["weights"]), (stale.log_probs, torch.ones(64)))


@pytest.mark.parametrize("normalise", [False, True])
def test_the_published_normaliser_holds_the_moments_of_every_round_so_far(normalise):
    learner, _, history = rounds("Pendulum-v1", PPO(rollout_steps=8, normalise_observations=normalise), 3)
    seen = np.concatenate([segment.observations[0][:-1] for segment, _ in history]).reshape(-1, 3)
    np.testing.assert_allclose(
        learner.weights()["inputs.0.mean"], seen.mean(0) if normalise else 0, atol=1e-5
    )
    np.testing.assert_allclose(
        learner.weights()["inputs.0.scale"], 1 / seen.std(0) if normalise else 1, rtol=1e-4
    )


def test_schedules_run_on_steps_over_their_own_horizons():
    ppo = PPO(
        rollout_steps=10, learning_rate=0.01, learning_rate_floor=0.5, clip_schedule="linear", clip_horizon=80
    )
    metrics = [progress.metrics for _, progress in rounds(Steady, ppo, 4, horizon=200)[2]]
    assert [each["learning_rate"] for each in metrics] == pytest.approx([0.01, 0.009, 0.008, 0.007])
    assert [each["clip_range"] for each in metrics] == pytest.approx([0.2, 0.11, 0.02, 0.02])
    assert set(metrics[0]) == set(PPO.metrics)


def test_explained_variance_compares_the_values_with_the_returns():
    learner, segment, _ = rounds("Pendulum-v1", PPO(rollout_steps=32, normalise_returns=False, gamma=0.5), 5)
    targets = learner.targets(Rollout(segment, learner.device))
    expected = 1 - np.var((targets["returns"] - targets["values"]).numpy()) / np.var(
        targets["returns"].numpy()
    )
    assert learner.update(segment).metrics["explained_variance"] == pytest.approx(expected, abs=1e-4)


def test_the_kl_stop_ends_a_round_early():
    free, held = (
        rounds("Acrobot-v1", PPO(learning_rate=0.02, max_kl=limit), 1)[2][0][1] for limit in (0, 0.002)
    )
    assert 0 < held.updates < free.updates == 40
    assert held.metrics["approx_kl"] <= 0.002 < free.metrics["approx_kl"]


def test_the_first_deviation_is_a_setting():
    assert learner_for("Pendulum-v1", PPO(initial_std=0.25)).weights()["distribution.log_std"] == np.log(
        np.float32(0.25)
    )


NESTED = spaces.Dict(far=spaces.Box(0, 2000, (1,), np.float64), more=spaces.Tuple([spaces.MultiBinary(2)]))
NESTED_CUES = [{"far": np.array([1000.0 + cue]), "more": (np.int8([0, 1]),)} for cue in (0, 1)]
IMAGE = spaces.Box(0, 255, (36, 36, 1), np.uint8)
TASKS = {
    "discrete": (spaces.Discrete(3, start=-1), [1, -1]),
    "multi-discrete": (spaces.MultiDiscrete([2, 4], start=[5, 0]), [[5, 3], [6, 1]]),
    "multi-binary": (spaces.MultiBinary(3), [[1, 0, 1], [0, 0, 1]]),
    "lopsided box": (spaces.Box(np.float32([0, -4]), np.float32([1, -3])), [[0.2, -3.2], [0.9, -3.7]]),
    "nested observation": (spaces.Discrete(2), [1, 0], NESTED, NESTED_CUES),
    "image": (
        spaces.Discrete(2),
        [1, 0],
        IMAGE,
        [np.full(IMAGE.shape, shade, np.uint8) for shade in (0, 255)],
    ),
}


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_ppo_learns_in_each_kind_of_space(train, task, device):
    env = functools.partial(Match, *TASKS[task])
    steps = 1000 if task == "image" else 5000
    policy = train(
        env, steps=steps, envs=8, epochs=4, learning_rate=0.003, initial_std=0.4, device=device
    ).policy
    assert callboard.evaluate(policy, env).mean_return > -0.15
    assert all(env().action_space.contains(policy.act(cue)) for cue in env().cues)
