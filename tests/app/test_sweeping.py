import json
import subprocess
import sys
import time
import tomllib

import psutil
import pytest

import callboard
from callboard import PPO, InputError
from callboard.core.settings import declared
from callboard.runtime import cluster
from callboard.search import Search, variants

PAYER = """
import time, gymnasium

def make(pay):
    assert pay >= 0, "no debts"
    def paid(_):
        time.sleep(0.002 * (pay < 2))
        return pay
    return gymnasium.wrappers.TransformReward(gymnasium.make("Pendulum-v1", max_episode_steps=4), paid)
"""


def test_a_grid_is_crossed_with_draws_that_repeat():
    search = Search(
        grid=["hidden=8 8,16", {"shared": [True]}, "decoupled=False"],
        random=["learning-rate=1e-5..1e-1", "gamma=0.5..1", "epochs=1..3"],
        samples=400,
    )
    found = variants(search, declared(PPO))
    assert found == variants(search, declared(PPO)) and len(found) == 800
    assert [(PPO(**each).hidden, each["decoupled"]) for each in found[:2]] == [
        ((8, 8), False),
        ((16,), False),
    ]
    assert {each["epochs"] for each in found} == {1, 2, 3}
    for name, middle in (("learning_rate", 1e-3), ("gamma", 0.75)):
        assert 340 < sum(each[name] < middle for each in found) < 460


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"grid": "gama=1"}, "Did you mean 'gamma'"),
        ({"grid": "gamma=0.5,2"}, "gamma must be at most 1"),
        ({"grid": "gamma=0..1"}, "Give a range to --random"),
        ({"random": "gamma=1..0"}, "LOW..HIGH"),
        ({"grid": "gamma=0.5", "gamma": 1}, "both given and varied"),
        ({"grid": "seed=1,2"}, "with --seeds"),
        ({"random": "gamma=0..1", "samples": 5000}, "got 15,000"),
        ({"out": "."}, "holds no sweep"),
        ({"epoch": 1}, "Did you mean 'epochs'"),
    ],
)
def test_a_bad_sweep_is_refused_before_anything_starts(here, settings, cause):
    (here / "mine").touch()
    with pytest.raises(InputError, match=cause):
        callboard.sweep("ppo", "CartPole-v1", **settings)
    assert [path.name for path in here.rglob("*") if path.name != "runs"] == ["mine"]


@pytest.mark.parametrize("is_interrupted", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_private_sweep_goes_on_after_a_failure_stops_the_poor_and_ranks(here, is_interrupted):
    (here / "payer.py").write_text(PAYER)
    flags = "--env payer:make --grid env-kwargs=pay=3,pay=2,pay=-1,pay=1 --seeds 7 --steps 6000 --envs 2"
    flags += " --rollout-steps 200 --epochs 1 --stop-early --device cpu --out all"
    command = [sys.executable, "-m", "callboard", "sweep", "ppo", *flags.split()]
    sweep, poor = (
        psutil.Popen(command, stdout=subprocess.PIPE, text=True),
        here / "all/env_kwargs=pay=1,seed=7",
    )
    while not any(here.glob("all/*/metrics.jsonl")):
        assert sweep.poll() is None
        time.sleep(0.05)
    family = sweep.children(recursive=True)
    ours = [each for each in psutil.net_connections("tcp") if each.pid in {process.pid for process in family}]
    assert ours and all(each.laddr.ip.endswith(("127.0.0.1", "::1")) for each in ours)
    if is_interrupted:
        sweep.terminate()
        assert sweep.wait() == 143 and not psutil.wait_procs(family, timeout=5)[1]
        sweep = psutil.Popen(command, stdout=subprocess.PIPE, text=True)

    table = sweep.communicate()[0].splitlines()
    assert (
        sweep.returncode == 1 and "no debts" in (here / "all/logs/env_kwargs=pay=-1,seed=7.log").read_text()
    )
    assert "12.0" in table[1] and "1 finished" in table[1] and "4.0" in table[3] and "1 stopped" in table[3]
    assert json.loads((poor / "summary.json").read_text())["steps"] < 6000
    assert tomllib.loads((here / "all/config.toml").read_text())["env_kwargs"] == '{"pay": 3}'
    again = callboard.train("ppo", config="all/config.toml", actors=0, device="cpu", quiet=True)
    assert again.policy.sha256 == callboard.load("all/env_kwargs=pay=3,seed=7").sha256
    assert "12.0" in (here / "all/report.html").read_text()


@pytest.mark.slow
def test_trials_with_actors_take_turns_on_a_cluster_that_has_room_for_one(train):
    small = {"steps": 256, "envs": 4, "rollout_steps": 16, "epochs": 2, "device": "cpu", "wait_seconds": 60}
    with cluster.embedded(cpus=3, agents=True):
        [group] = callboard.sweep("ppo", "CartPole-v1", seeds=[1, 2], **small).ranking
    for run in group.runs:
        summary = json.loads((run.folder / "summary.json").read_text())
        assert (summary["actors"], summary["weights_sha256"]) == (
            1,
            train(seed=run.settings["seed"], native=None).policy.sha256,
        )
    assert len(group.runs) == 2
