"""Runs on real Ray. They share one private cluster."""

import collections
import contextlib
import functools
import itertools
import json
import os
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path
from unittest import mock

import faults
import gymnasium
import minari
import numpy as np
import psutil
import pytest
import torch
from scripted import Shelf, Steady, demonstrations
from sleepers import Sleeper

import callboard
from callboard import InputError, RunError
from callboard.core.networks import PolicyNetwork, has_bfloat16
from callboard.runtime import cluster, crew, diagnosis, driver, ray_host, watchdog


@pytest.fixture(scope="module", autouse=True)
def address():
    with cluster.embedded(cpus=8):
        yield cluster.address()


@pytest.fixture(autouse=True)
def patiently(monkeypatch):
    """These runs are so short that they could end before a slow actor has joined."""
    monkeypatch.setattr(watchdog, "PATIENCE_SECONDS", 120)


@pytest.fixture(scope="module")
def spare_workers():
    return collections.defaultdict(list)


@pytest.fixture
def quickly(monkeypatch, spare_workers):
    """Actors and learners serve one run after another, since loading torch is most of what a run costs."""
    import ray

    remote, kill, lent = ray_host._remote, ray.kill, {}

    def lend(name, *args):
        if spare_workers[name]:
            handle = spare_workers[name].pop()
            handle.__ray_call__.remote(lambda shell: shell.__init__(*args))
        else:
            handle = remote(name).options(num_cpus=0).remote(*args)
        lent[handle] = name
        return handle

    def lender(name):
        lending = mock.Mock(**{"options.return_value.remote": functools.partial(lend, name)})
        return remote(name) if name == "BufferProcess" else lending

    monkeypatch.setattr(ray_host, "_remote", lender)
    monkeypatch.setattr(
        ray, "kill", lambda each: spare_workers[lent.pop(each)].append(each) if each in lent else kill(each)
    )


@pytest.mark.parametrize(
    ("env", "tile", "lag"),
    [
        ("CartPole-v1", 2, 0),
        ("Pendulum-v1", 4, 1),
        pytest.param("CartPole-v1", 2, 1, marks=pytest.mark.slow),
        pytest.param("Pendulum-v1", 4, 0, marks=pytest.mark.slow),
    ],
)
def test_the_weights_are_the_same_with_any_number_of_actors(train, quickly, env, tile, lag):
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
        pytest.param(functools.partial(Shelf, "info"), "ddqn", {"lag": 2}, marks=pytest.mark.slow),
        (lambda: gymnasium.make("CartPole-v1"), "reinforce", {"minibatch_size": 64}),
    ],
)
def test_the_other_algorithms_reach_the_same_weights_with_any_number_of_actors(
    train, quickly, env, algorithm, settings
):
    def digest(**more):
        summary = train(env, algorithm, envs=7, tile=2, steps=1200, **settings, **more).summary
        assert summary["updates"] > 15
        return summary["weights_sha256"], summary["steps"], summary["updates"]

    [only] = {digest(actors=actors) for actors in (0, 1, 3)}
    assert only[0] != digest(seed=1)[0]


def test_cloning_and_its_evaluations_are_the_same_with_any_number_of_actors(train, quickly):
    first, second = (
        train(
            "Pendulum-v1", "gan-bc", dataset=demonstrations("Pendulum-v1"), updates=250, actors=actors
        ).summary
        for actors in (0, 2)
    )
    assert second["actors"] == 2 and second["last_evaluation"]["episodes"] == 3
    for key in ("weights_sha256", "last_evaluation", "best_evaluation"):
        assert first[key] == second[key]


def test_actors_record_and_evaluate_what_one_process_would(train, quickly):
    local, remote = (train("Pendulum-v1", eval_every=64, eval_episodes=2, actors=actors) for actors in (0, 1))
    assert local.summary["best_evaluation"] == remote.summary["best_evaluation"]
    for actors in (0, 2):
        callboard.record(local.folder, out=f"by{actors}", episodes=5, sample=True, actors=actors)
    for first, second in zip(minari.MinariDataset("by0/data"), minari.MinariDataset("by2/data"), strict=True):
        np.testing.assert_array_equal(first.observations, second.observations)


@pytest.mark.slow
def test_a_compiled_run_in_mixed_precision_is_the_same_on_ray_and_close_to_an_eager_one(train, quickly):
    wide = {"hidden": [256, 256], "batch_size": 128, "epsilon_floor": 1, "lag": 3, "steps": 320}
    local, remote, eager = (
        train("Acrobot-v1", "ddqn", **wide, compile=compile, actors=actors)
        for compile, actors in ((True, 0), (True, 2), (False, 0))
    )
    assert local.summary["compiled"] and remote.summary["compiled"]
    assert local.summary["precision"] == ("mixed" if has_bfloat16(torch.device("cpu")) else "float32")
    assert local.policy.sha256 == remote.policy.sha256
    for name, first in PolicyNetwork(eager.policy.spec).arrays().items():
        if name.endswith(("weight", "bias")):
            ours, exact = local.policy.arrays[name], eager.policy.arrays[name]
            assert np.linalg.norm(ours - exact) < 0.1 * np.linalg.norm(exact - first)


@pytest.mark.slow
def test_a_run_without_an_address_does_not_join_a_running_cluster(here, address, monkeypatch):
    import ray

    monkeypatch.setenv("RAY_ADDRESS", address)
    jobs = len(ray._private.state.jobs())
    command = "-m callboard train ppo --env CartPole-v1 --steps 1"
    subprocess.run([sys.executable, *command.split()], check=True)
    assert len(ray._private.state.jobs()) == jobs


@pytest.mark.slow
def test_the_command_line_joins_a_cluster_and_leaves_it_running(train, here, address):
    import ray

    run = train("Acrobot-v1")
    flags = f"--config {run.folder}/config.toml --address {address} --actors 2 --device cpu --out joined"
    subprocess.run([sys.executable, "-m", "callboard", "train", "ppo", *flags.split()], check=True)
    summary = json.loads((here / "joined/summary.json").read_text())
    assert (summary["weights_sha256"], summary["actors"]) == (run.summary["weights_sha256"], 2)
    assert len(ray._private.state.jobs()) == 2
    assert ray.get(ray.remote(lambda: 7).remote()) == 7


def test_an_actor_s_failure_ends_the_run_with_its_cause_and_the_last_policy(train, here):
    with pytest.raises(RunError, match="ZeroDivisionError: the simulator broke") as caught:
        train(functools.partial(Steady, "raise", log=here / "log"), actors=2, out="run")
    assert str(caught.value).count("File ") == 1 and "ray" not in str(caught.value)
    assert (here / "log").read_text().count("+") == (here / "log").read_text().count("-") > 4
    summary = json.loads((here / "run/summary.json").read_text())
    assert summary["status"] == "failed" and 64 <= summary["steps"] <= 128


@pytest.mark.slow
def test_a_hang_that_python_cannot_interrupt_is_retried_and_then_ends_the_run(train, monkeypatch, capsys):
    monkeypatch.setattr(crew, "REPEATS", 1)
    with pytest.raises(RunError, match=r"2 actors in a row at round 2, so .*Steady.* seems to crash or hang"):
        train(functools.partial(Steady, "deadlock"), actors=1, step_timeout=0.5, lag=0)
    assert capsys.readouterr().err.count("Lost an actor") == 2


def test_a_frozen_actor_is_replaced_and_the_weights_are_the_same(train, capsys):
    frozen = []

    def freeze(line):
        if not frozen:
            frozen.append(max(faults.find(psutil.Process(), "Actor"), key=psutil.Process.create_time))
            frozen[0].suspend()

    settings = {"env": "Taxi-v4", "steps": 1200, "envs": 5}
    summary = train(**settings, actors=2, callback=freeze, silence_seconds=3).summary
    assert (summary["weights_sha256"], summary["exact"]) == (train(**settings).policy.sha256, True)
    assert "which was silent for 3 s. Rebuilding its" in capsys.readouterr().err
    frozen[0].wait(10)


def test_an_actor_gives_way_to_the_learner_once_it_has_started(train, here):
    def make():
        with (here / "log").open("a") as log:
            print(os.nice(0), file=log)
        return Steady()

    def encoder():
        with (here / "start").open("a") as log:
            print(os.nice(0), file=log)
        return torch.nn.Flatten()

    train(make, encoder=encoder, actors=1)
    at_work, at_start = ({*map(int, (here / name).read_text().split())} for name in ("log", "start"))
    assert max(at_work) > max(at_start) == min(at_start)


def test_a_role_that_fits_no_node_says_so_and_fails_in_time(train, capsys):
    with pytest.raises(RunError, match="Waited 2 s in vain for a node with zone=moon for the learner"):
        train(actors=1, learner_on="zone=moon", wait_seconds=2)
    assert "Waiting up to 2 s for a node with zone=moon" in capsys.readouterr().err


def test_free_pacing_takes_more_actors_than_lanes_and_keeps_its_bound(train, quickly):
    lines = []
    run = train(
        "Pendulum-v1", "ppo", envs=2, actors=3, pacing="free", max_lag=2, steps=3200, callback=lines.append
    )
    assert (run.summary["actors"], run.summary["steps"], run.summary["updates"]) == (3, 3200, 200)
    assert max(line["policy_lag"] for line in lines) <= 2 and not run.summary["exact"]


@pytest.mark.parametrize(
    ("env", "settings", "bottleneck", "words"),
    [
        (Sleeper, {"envs": 8}, "actors", "Up to 6 more CPUs would help"),
        (Steady, {"epochs": 100}, "learner", "more nodes won't help"),
        (
            functools.partial(Steady, "hang"),
            {"step_timeout": 7},
            "environment",
            "A lane on 127.0.0.1 has been in environment",
        ),
    ],
)
def test_status_names_the_bottleneck(train, quickly, monkeypatch, env, settings, bottleneck, words):
    monkeypatch.setattr(diagnosis, "STUCK_SECONDS", 1)
    seen = []

    def watch():
        while not (seen and seen[-1].bottleneck == "environment") and len(seen) < 6:
            time.sleep(1)
            seen.append(callboard.status("run"))

    def until_watched(line):
        if not watcher.ident:
            watcher.start()
        if not watcher.is_alive():
            raise callboard.StopRun

    watcher = threading.Thread(target=watch)
    with pytest.raises(RunError, match="hung") if bottleneck == "environment" else contextlib.nullcontext():
        summary = train(
            env, **settings, actors=2, steps=1e7, compile=False, out="run", callback=until_watched
        ).summary
        assert words in summary["advice"]
    watcher.join()
    assert (seen[-1].state, seen[-1].bottleneck) == ("running", bottleneck) and words in seen[-1].advice


def test_counters_go_on_and_the_series_stay_the_same_when_the_run_goes_back(
    train, quickly, capsys, monkeypatch
):
    monkeypatch.setattr(driver, "REPORT_SECONDS", 0)
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port, scrapes = spare.getsockname()[1], []

    def scrape(line):
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            f"http://127.0.0.1:{port}"
        ) as reply:
            pairs = [each.rsplit(" ", 1) for each in reply.read().decode().splitlines() if "_total{" in each]
        scrapes.append({name: float(value) for name, value in pairs})
        if len(scrapes) == 5:
            max(faults.find(psutil.Process(), "Buffer"), key=psutil.Process.create_time).kill()

    run = train(Steady, steps=1280, actors=1, metrics_port=port, callback=scrape, out="r")
    assert "Going back to the start, and redoing" in capsys.readouterr().err
    assert run.policy.sha256 == train(Steady, steps=1280).policy.sha256
    for before, after in itertools.pairwise(scrapes):
        assert before.keys() == after.keys() and all(after[name] >= before[name] for name in before)
    assert scrapes[-1]['callboard_restarts_total{role="buffers",run="r"}'] == 1
    assert scrapes[-1]['callboard_steps_total{run="r"}'] >= 1280 + 5 * 64


def test_a_factory_that_cannot_travel_is_refused_with_the_remedy(train):
    lock = threading.Lock()
    with pytest.raises(InputError, match=r"can't be sent to the workers.*module:name"):
        train(lambda: lock and Steady(), actors=1)


def test_an_environment_that_only_the_driver_has_registered_reaches_the_workers(train, monkeypatch):
    local = type("Local", (Steady,), {"__module__": "__main__"})
    monkeypatch.setattr(sys.modules["__main__"], "Local", local, raising=False)
    gymnasium.register("DriverOnly-v0", "__main__:Local")
    assert train(lambda: gymnasium.make("DriverOnly-v0"), actors=1).summary["steps"] == 256


WORLD = """
import os, pathlib, sys, scripted
def make():
    import parts.rules
    if not sys.argv[0].endswith("bin/callboard"):
        home = {home!r}
        assert not any(place.startswith(home) for place in (os.getcwd(), __file__, parts.rules.__file__))
        seen = sorted(str(p) for p in pathlib.Path().rglob("*") if p.is_file() and p.suffix != ".pyc")
        assert seen == ["a2c.py", "data/level.txt", "parts/rules.py", "world.py"], seen
    return scripted.Steady(after=parts.rules.BASE + int(open("data/level.txt").read()))
"""


def test_the_user_s_code_and_nothing_else_reaches_a_worker_that_lacks_it(here, address):
    files = {"world.py": WORLD.format(home=str(here)), "parts/rules.py": "BASE = 1", "data/level.txt": "3"}
    files["a2c.py"] = (Path(__file__).parents[2] / "examples/a2c.py").read_text()
    private = [".env", "unused.py", "notes.txt", "data/.token", "parts/.old/x.py", "parts/venv/pyvenv.cfg"]
    private += ["parts/venv/x.py", "data/run/config.toml", "data/run/metrics.jsonl"]
    for name, text in (files | dict.fromkeys(private, "")).items():
        (here / name).parent.mkdir(exist_ok=True, parents=True)
        (here / name).write_text(text)
    flags = f"a2c:A2C --env world:make --include data --address {address} --actors 1 --steps 300 --gamma 0.5"
    subprocess.run([Path(sys.executable).with_name("callboard"), "train", *flags.split()], check=True)
    assert "gamma = 0.5" in (here / "runs/a2c-world-make-1/config.toml").read_text()


def test_what_the_cluster_cannot_hold_is_refused(train):
    with pytest.raises(InputError, match=r"Replay would need [\d,.]+ GiB"):
        train(Steady, "ddqn", actors=1, capacity=1e12)
    with pytest.raises(InputError, match="needs a free GPU"):
        train(actors=1, device="cuda")
