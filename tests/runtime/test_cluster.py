"""Runs on real Ray. They share one private cluster."""

import functools
import json
import subprocess
import sys

import gymnasium
import pytest
from scripted import Shelf, Steady

from callboard import InputError, RunError
from callboard.runtime import cluster


@pytest.fixture(scope="module", autouse=True)
def address():
    import ray

    with cluster.embedded(cpus=8):
        yield ray.get_runtime_context().gcs_address


@pytest.mark.parametrize("lag", [0, 1])
@pytest.mark.parametrize(("env", "tile"), [("CartPole-v1", 2), ("Pendulum-v1", 4)])
def test_the_weights_are_the_same_with_any_number_of_actors(train, env, tile, lag):
    def summary(**settings):
        return train(env, envs=7, tile=tile, rollout_steps=60, steps=2000, **{"lag": lag} | settings).summary

    summaries = [summary(actors=actors) for actors in (0, 1, 2, 3)]
    assert [each["actors"] for each in summaries] == [0, 1, 2, 3]
    assert (
        len({(each["weights_sha256"], each["steps"], each["updates"], each["exact"]) for each in summaries})
        == 1
    )
    others = summary(seed=1), summary(lag=1 - lag)
    assert summaries[0]["weights_sha256"] not in {each["weights_sha256"] for each in others}


@pytest.mark.parametrize(
    ("env", "algorithm", "settings"),
    [
        ("CartPole-v1", "ddqn", {"prioritised": True, "shards": 2, "capacity": 400, "epsilon_ladder": 3}),
        (functools.partial(Shelf, "info"), "ddqn", {"lag": 2}),
        (lambda: gymnasium.make("CartPole-v1"), "reinforce", {"minibatch_size": 64}),
    ],
)
def test_the_other_algorithms_reach_the_same_weights_with_any_number_of_actors(
    train, env, algorithm, settings
):
    def digest(**more):
        summary = train(env, algorithm, envs=7, tile=2, steps=1200, **settings, **more).summary
        assert summary["updates"] > 15
        return summary["weights_sha256"], summary["steps"], summary["updates"]

    [only] = {digest(actors=actors) for actors in (0, 1, 2, 3)}
    assert only[0] != digest(seed=1)[0]


def test_a_compiled_run_is_the_same_on_ray_and_off_it(train):
    local, remote = (
        train("Acrobot-v1", compile=True, lag=3, steps=640, actors=actors).summary for actors in (0, 2)
    )
    assert local["compiled"] and remote["compiled"]
    assert local["weights_sha256"] == remote["weights_sha256"]


def test_the_command_line_joins_a_cluster_and_leaves_it_running(train, here, address):
    import ray

    run = train("Acrobot-v1")
    flags = f"--config {run.folder}/config.toml --address {address} --actors 2 --device cpu --out joined"
    subprocess.run([sys.executable, "-m", "callboard", "train", "ppo", *flags.split()], check=True)
    summary = json.loads((here / "joined/summary.json").read_text())
    assert (summary["weights_sha256"], summary["actors"]) == (run.summary["weights_sha256"], 2)
    assert len(ray._private.state.jobs()) == 2
    assert ray.get(ray.remote(lambda: 7).remote()) == 7


def test_a_run_without_an_address_does_not_join_a_running_cluster(here, address, monkeypatch):
    import ray

    monkeypatch.setenv("RAY_ADDRESS", address)
    jobs = len(ray._private.state.jobs())
    subprocess.run(
        [sys.executable, *["-m", "callboard", "train", "ppo", "--env", "CartPole-v1", "--steps", "1"]],
        check=True,
    )
    assert len(ray._private.state.jobs()) == jobs


def test_an_actor_s_failure_ends_the_run_with_its_cause_and_the_last_policy(train, here):
    with pytest.raises(RunError, match="ZeroDivisionError: the simulator broke"):
        train(functools.partial(Steady, "raise"), actors=2, out="run")
    summary = json.loads((here / "run/summary.json").read_text())
    assert (summary["status"], summary["steps"]) == ("failed", 128)


def test_a_dead_actor_ends_the_run_instead_of_hanging_it(train):
    with pytest.raises(RunError, match="ActorProcess failed"):
        train(functools.partial(Steady, "exit"), actors=1)


def test_what_the_cluster_cannot_hold_is_refused(train):
    with pytest.raises(InputError, match="9 actors need a CPU each"):
        train(Steady, envs=9, actors=9)
    with pytest.raises(InputError, match=r"Replay would need [\d,.]+ GiB"):
        train(Steady, "ddqn", actors=1, capacity=1e12)
    with pytest.raises(InputError, match="needs a free GPU"):
        train(actors=1, device="cuda")
