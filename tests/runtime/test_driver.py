import functools
import json
import socket
import tomllib

import numpy as np
import pytest
import torch
from scripted import Steady

import callboard
from callboard import InputError, RunError
from callboard.replay.rollout import RolloutBuffer
from callboard.runtime import seating


@pytest.mark.parametrize("lag", [0, 1, 3])
def test_round_k_acts_with_version_k_minus_lag_and_no_round_is_wasted(train, monkeypatch, lag):
    seen, settle = [], RolloutBuffer.settle
    monkeypatch.setattr(
        RolloutBuffer, "settle", lambda self, s, p: seen.append(s.version) or settle(self, s, p)
    )
    summary = train(Steady, lag=lag, steps=6 * 64 - 5, minibatch_size=16).summary
    assert seen == [max(round - lag, 0) for round in range(6)]
    assert (summary["steps"], summary["updates"]) == (6 * 64, 6 * 2 * 4)


def test_300_actors_in_one_process_reach_the_weights_of_one(train, monkeypatch):
    expected, seats = train("Pendulum-v1", envs=301, rollout_steps=2, steps=2400).policy.sha256, seating.Seats
    monkeypatch.setattr(seating, "Seats", lambda host, cpus, *_: seats(host, cpus, 300, 300, False))
    run = train("Pendulum-v1", envs=301, rollout_steps=2, steps=2400)
    assert (
        run.policy.sha256 == expected and '"live_actors": 300' in (run.folder / "metrics.jsonl").read_text()
    )


def test_autoreset_steps_are_not_counted(train):
    """CartPole pays 1 for each real step, so the finished episodes can't hold more steps than the run."""
    run = train(steps=1500, envs=1, rollout_steps=100)
    last = json.loads((run.folder / "metrics.jsonl").read_text().splitlines()[-1])
    assert last["episode_return"] == last["episode_length"]
    assert last["steps"] + last["episodes"] in (1600, 1601)


def test_the_run_folder_holds_what_repeats_the_run(train):
    run = train("Pendulum-v1", seed=3, hidden=[5], learning_rate=0.0123)
    names = {"config.toml", "metrics.jsonl", "summary.json", "policy.safetensors", "checkpoints", ".lock"}
    assert {path.name for path in run.folder.iterdir()} == names
    assert json.loads((run.folder / "summary.json").read_text()) == run.summary
    last = json.loads((run.folder / "metrics.jsonl").read_text().splitlines()[-1])
    assert (last["steps"], last["updates"]) == (run.summary["steps"], run.summary["updates"]) == (256, 8)
    assert not {"actors", "device", "out"} & set(tomllib.loads((run.folder / "config.toml").read_text()))

    again = callboard.train("ppo", config=run.folder / "config.toml", actors=0, device="cpu")
    assert again.folder != run.folder
    assert again.summary["weights_sha256"] == run.summary["weights_sha256"]


def test_a_run_never_overwrites(train, here):
    folder = train().folder
    before = {path: path.read_bytes() for path in folder.rglob("*.*")}
    for out in (folder, folder / "config.toml"):
        with pytest.raises(InputError, match="Choose another --out"):
            train(out=out, seed=1)
    assert {path: path.read_bytes() for path in folder.rglob("*.*")} == before


def test_an_environment_that_ignores_its_seed_makes_the_run_inexact(train, capsys):
    assert train(Steady).summary["exact"]
    assert not train(functools.partial(Steady, "unseeded", after=0)).summary["exact"]
    assert "does not repeat under a seed" in capsys.readouterr().err


def test_a_loss_that_is_not_finite_stops_the_run_and_the_last_good_policy_is_kept(train):
    with pytest.raises(RunError, match=r"round 2\. Update 1 .*value_loss"):
        train(functools.partial(Steady, "huge reward"), out="run")
    assert callboard.load("run").sha256 == train(Steady, steps=128, horizon=256).policy.sha256


def test_a_metrics_port_in_use_is_refused_and_leaves_no_folder(train, here):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="--metrics-port"):
        train(metrics_port=taken.getsockname()[1], out="run")
    assert not (here / "run").exists()


def test_a_run_neither_reads_nor_changes_the_caller_s_generators_and_threads(train):
    digests = set()
    for seed in (1, 2):
        torch.manual_seed(seed)
        torch.set_num_threads(seed)
        before = torch.get_rng_state(), np.random.get_state()[1].copy()
        digests.add(train(hidden=[300, 300]).policy.sha256)
        assert torch.equal(before[0], torch.get_rng_state()) and (before[1] == np.random.get_state()[1]).all()
        assert torch.get_num_threads() == seed
    torch.set_num_threads(1)
    assert len(digests) == 1
