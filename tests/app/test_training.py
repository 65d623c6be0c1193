"""What a user can plug in from Python: encoders, callbacks, info values and evaluation."""

import dataclasses
import json

import gymnasium
import numpy as np
import pytest
import torch
from scripted import Counting, demonstrations
from torch import nn

import callboard
from callboard import InputError, training


class Encoder(nn.Module):
    """Has the layers that would upset a pure step, and a frozen one."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.layers = nn.Sequential(nn.LazyLinear(8), nn.BatchNorm1d(8), nn.Dropout(), nn.ELU())
        nn.init.eye_(self.frozen.weight)

    def forward(self, x):
        return self.layers(self.frozen(x))


class Branching(Encoder):
    def forward(self, x):
        return super().forward(x if x.abs().max() < 1e6 else x.sign())


@pytest.mark.parametrize("algorithm", ["ppo", "reinforce", "ddqn", "gan-bc"])
def test_an_encoder_trains_repeatably_and_must_be_named_again(train, algorithm):
    data = {"dataset": list(demonstrations("CartPole-v1"))} if algorithm == "gan-bc" else {}
    run, again = (train("CartPole-v1", algorithm, encoder=Encoder, **data) for _ in range(2))
    arrays = run.policy.arrays
    assert run.policy.sha256 == again.policy.sha256 == callboard.load(run.folder, Encoder()).sha256
    assert (arrays["trunk.encoder.module.frozen.weight"] == np.eye(4)).all()
    assert (arrays["trunk.encoder.module.layers.1.weight"] != 1).any()
    with pytest.raises(InputError, match=r"encoder '.*:Encoder'.* Name it again"):
        callboard.load(run.folder)
    with pytest.raises(InputError, match="The encoder does not fit"):
        callboard.load(run.folder, nn.Linear(4, 8))


def test_an_encoder_that_cannot_be_compiled_trains_and_the_run_says_so(train, capsys):
    run = train(encoder=Branching, compile=True)
    assert run.summary["updates"] and not run.summary["compiled"]
    assert "Training uncompiled, because" in capsys.readouterr().err


def test_a_plain_dataclass_is_no_algorithm(train):
    plain = dataclasses.make_dataclass("Plain", [("more", float, 1.0)], bases=(callboard.PPO,), frozen=True)
    with pytest.raises(InputError, match=r"Decorate it with callboard\.kit\.settings"):
        train(algorithm=plain)


def test_an_encoder_gets_each_leaf_in_its_own_shape_and_images_in_the_unit_range(train):
    class Probe(nn.Module):
        def forward(self, image):
            assert image.shape[1:] == (4, 84, 84) and image.dtype == torch.float32 and image.max() <= 1
            return image[:, :, ::20, ::20]

    assert (
        train("ALE/Pong-v5", "ddqn", encoder=Probe, envs=1, steps=48).policy.network.trunk.encoder.width
        == 100
    )
    with pytest.raises(InputError, match=r"(?s)takes \[B, 4\].*RuntimeError"):
        train(encoder=nn.Linear(9, 2))


def test_a_callback_sees_each_report_and_can_stop_the_run(train, monkeypatch):
    monkeypatch.setattr("callboard.runtime.driver.REPORT_SECONDS", 0)
    seen = []

    def callback(report):
        seen.append(report)
        if len(seen) == 3:
            raise callboard.StopRun

    run = train("Pendulum-v1", steps=10_000, callback=callback)
    assert seen == [json.loads(line) for line in (run.folder / "metrics.jsonl").read_text().splitlines()]
    assert (run.summary["status"], run.summary["steps"]) == ("stopped", 192)
    assert callboard.load(run.folder).sha256 == train("Pendulum-v1", steps=192, horizon=10_000).policy.sha256


class Telling(Counting):
    def step(self, action):
        observation, reward, terminated, truncated, _ = super().step(action)
        info = {"life": self.life, "over": terminated or truncated, "note": "text"}
        return observation.copy(), reward, terminated, truncated, info


for mode in gymnasium.vector.AutoresetMode:
    gymnasium.register(
        f"Telling{mode.value}-v0",
        Telling,
        vector_entry_point=lambda num_envs, mode=mode: gymnasium.vector.SyncVectorEnv(
            [Telling] * num_envs, autoreset_mode=mode
        ),
    )


@pytest.mark.parametrize("env", [Telling, "TellingNextStep-v0", "TellingSameStep-v0", "TellingDisabled-v0"])
def test_info_values_become_metrics(train, env):
    lines = []
    train(env, steps=1, envs=1, info_keys=["life", "over", "absent"], callback=lines.append)
    [line] = lines
    assert (line["info_life"], line["final_over"]) == ((line["steps"] + 1) / 2, 1)
    assert line["info_over"] == line["episodes"] / line["steps"] and "info_absent" not in line
    with pytest.raises(callboard.RunError, match=r"info\['note'\] that is no number"):
        train(env, info_keys="note")


@pytest.mark.parametrize("algorithm", ["ppo", "ddqn"])
def test_evaluation_beside_training_keeps_the_best_and_changes_nothing(train, algorithm):
    plain, examined = (
        train("CartPole-v1", algorithm, steps=1000, eval_every=every, eval_episodes=3) for every in (0, 200)
    )
    assert plain.summary["weights_sha256"] == examined.summary["weights_sha256"]
    assert plain.summary["best_evaluation"] is None and not (plain.folder / "best.safetensors").exists()
    best = callboard.evaluate(examined.folder / "best.safetensors", episodes=3).mean_return
    last = json.loads((examined.folder / "metrics.jsonl").read_text().splitlines()[-1])
    assert best == examined.summary["best_evaluation"]["mean_return"] == last["best_eval_return"]
    assert last["eval_return"] == callboard.evaluate(examined.folder, episodes=3).mean_return <= best


@pytest.mark.parametrize(
    ("env", "envs", "native", "is_used"),
    [
        ("CartPole-v1", 7, None, False),
        ("CartPole-v1", 8, None, True),
        ("CartPole-v1", 1, True, True),
        ("ALE/Pong-v5", 1, None, True),
    ],
)
def test_a_narrow_native_vector_is_used_only_for_images_or_on_request(env, envs, native, is_used):
    plan, *_ = training.prepare("ppo", env, envs=envs, native=native)
    assert plan.task.native == plan.config["native"] == is_used
