"""Checkpoints and resume, in this process. An unbroken run is the answer."""

import errno
import functools
import hashlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import a2c
import numpy as np
import pytest
from scripted import Steady, demonstrations

import callboard
from callboard import InputError, RunError
from callboard.cli import main
from callboard.core import wire
from callboard.runtime import checkpoints, driver

LOCAL = {"actors": 0, "device": "cpu", "quiet": True}
OFTEN = {"checkpoint_seconds": 1e-9}


@pytest.fixture(autouse=True)
def report_every_round(monkeypatch):
    monkeypatch.setattr(driver, "REPORT_SECONDS", 0)


def stop_after(rounds, error=callboard.StopRun):
    lines = []

    def callback(line):
        if lines.append(line) or len(lines) == rounds:
            raise error

    return callback


def outcome(run):
    lines = [json.loads(line) for line in (run.folder / "metrics.jsonl").read_text().splitlines()]
    assert [line["seconds"] for line in lines] == sorted({line["seconds"] for line in lines})
    assert [line["steps"] + line["updates"] for line in lines] == sorted(
        {line["steps"] + line["updates"] for line in lines}
    )
    kept = "weights_sha256", "steps", "updates", "exact", "last_evaluation", "best_evaluation"
    best = [path.read_bytes()[-64:] for path in run.folder.glob("best.safetensors")]
    return [run.summary[key] for key in kept], lines[-1]["episodes"], lines[-1].get("episode_return"), best


@pytest.mark.parametrize(
    ("env", "algorithm", "settings"),
    [
        ("Pendulum-v1", "ppo", {"lag": 3, "eval_every": 256, "eval_episodes": 1}),
        ("CartPole-v1", "ppo", {"lag": 0}),
        ("CartPole-v1", "reinforce", {"native": False}),
        ("CartPole-v1", "ddqn", {"prioritised": True, "shards": 2, "capacity": 300}),
        ("LunarLander-v3", "ddqn", {"frame_stack": 3, "capacity": 500}),
        ("Restorable-v0", a2c.A2C, {}),
    ],
)
def test_a_run_that_is_stopped_and_resumed_is_the_unbroken_run(train, env, algorithm, settings):
    whole = train(env, algorithm, steps=1200, **settings)
    for rounds in (2, 1, 4):
        assert (
            train(
                env, algorithm, steps=1200, **settings, out="run", resume=True, callback=stop_after(rounds)
            ).summary["status"]
            == "stopped"
        )
    assert outcome(callboard.resume("run", env=env, algorithm=algorithm, **LOCAL)) == outcome(whole)


def test_cloning_resumes_from_its_dataset_and_refuses_a_changed_one(train, here):
    [episode] = demonstrations("Pendulum-v1", episodes=1)
    np.savez("data.npz", **episode)
    clone = functools.partial(
        train, "Pendulum-v1", "gan-bc", dataset="data.npz", updates=450, eval_episodes=1
    )
    whole, _ = clone(), clone(out="run", callback=stop_after(1))
    np.savez("other.npz", **episode | {"actions": np.zeros((200, 1))})
    with pytest.raises(InputError, match="the dataset's checksum"):
        callboard.resume("run", dataset="other.npz", **LOCAL)
    assert outcome(callboard.resume("run", **LOCAL)) == outcome(whole)
    assert main(["resume", "run", "--updates", "470", "--actors", "0"]) == 0
    assert json.loads((here / "run/summary.json").read_text())["updates"] == 470


def test_a_finished_run_goes_further_without_winding_back_a_schedule_or_needing_its_origin(train, capsys):
    origin = train("Pendulum-v1")
    whole = train("Pendulum-v1", init_from=origin.folder, steps=900, horizon=256, critic_warmup=64)
    short = train("Pendulum-v1", init_from=origin.folder, critic_warmup=64)
    shutil.rmtree(origin.folder)
    assert outcome(callboard.resume(short.folder, steps=900, **LOCAL)) == outcome(whole)
    before = {path: path.stat().st_mtime_ns for path in short.folder.rglob("[!.]*")}
    assert main(["resume", str(short.folder)]) == 0 and "900 steps already" in capsys.readouterr().err
    assert {path: path.stat().st_mtime_ns for path in short.folder.rglob("[!.]*")} == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gamma": 0.5}, "began with gamma 0.98, and can't go on with 0.5"),
        ({"steps": 100}, "can't fall to 100"),
    ],
)
def test_a_learning_setting_cannot_change(train, change, message):
    train(out="run", gamma=0.98)
    with pytest.raises(InputError, match=message):
        train(out="run", resume=True, **change)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('algorithm = "os:system"', "stored algorithm 'os:system'"),
        ('algorithm = "ppo"\naddress = "far:1"', "stores no address"),
    ],
)
def test_a_run_folder_names_neither_code_nor_a_cluster(train, line, message):
    config = train(out="run").folder / "config.toml"
    config.write_text(config.read_text().replace('algorithm = "ppo"', line))
    with pytest.raises(InputError, match=message):
        callboard.resume("run", steps=999, **LOCAL)


def test_what_is_no_run_is_not_resumed(train, here):
    (here / "mine").mkdir()
    (here / "mine/config.toml").write_text("steps = 5")
    with pytest.raises(InputError, match="no run to resume"):
        callboard.resume("mine")
    with pytest.raises(InputError, match="never overwrites"):
        train(out="mine", resume=True)
    with pytest.raises(InputError, match="--resume needs --out"):
        train(resume=True)
    assert [path.name for path in (here / "mine").iterdir()] == ["config.toml"]


def cut(path):
    path.write_bytes(path.read_bytes()[:40])


def newest_piece(folder):
    files = checkpoints.Checkpoints(folder, print)
    before, last = (files._read(each).shards[0].pieces for each in files._files())
    return folder / f"{min(set(last) - set(before))[0]}.piece"


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: cut(max(folder.glob("*.checkpoint"))),
        lambda folder: max(folder.glob("*.checkpoint")).write_bytes(b""),
        lambda folder: cut(newest_piece(folder)),
        lambda folder: newest_piece(folder).unlink(),
    ],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(train, here, capsys, damage):
    whole = train("Acrobot-v1", "ddqn", steps=900, capacity=200)
    train("Acrobot-v1", "ddqn", steps=900, capacity=200, out="run", callback=stop_after(7), **OFTEN)
    assert len(list(here.glob("run/checkpoints/*.checkpoint"))) == 2
    assert len(list(here.glob("run/checkpoints/*.piece"))) < 8
    damage(here / "run/checkpoints")
    assert outcome(callboard.resume("run", **LOCAL)) == outcome(whole)
    assert "Falling back to the one before" in capsys.readouterr().err


def test_with_no_whole_checkpoint_or_a_newer_format_nothing_is_touched(train, here):
    train(out="run", steps=900, callback=stop_after(6), **OFTEN)
    files = sorted(here.glob("run/checkpoints/*"))
    newer = wire.pack({"format": checkpoints.FORMAT + 1}).tobytes()
    files[-1].write_bytes(hashlib.sha256(newer).digest() + newer)
    with pytest.raises(InputError, match="Upgrade"):
        callboard.resume("run", **LOCAL)
    for file in files:
        cut(file)
    with pytest.raises(InputError, match=r"No checkpoint in .* is whole"):
        callboard.resume("run", **LOCAL)
    assert sorted(here.glob("run/checkpoints/*")) == files and (here / "run/summary.json").exists()


def test_a_full_disk_loses_nothing_that_was_saved(train, here, monkeypatch, capsys):
    whole = train("Acrobot-v1", "ddqn", steps=900)

    def fill_up(line):
        def refuse(path, content):
            with path.open("wb") as file:
                file.write(content[:9])
            raise OSError(errno.ENOSPC, "No space left on device")

        if line["steps"] > 400:
            patch.setattr(Path, "write_bytes", refuse)

    with monkeypatch.context() as patch, pytest.raises(RunError, match="No space left"):
        train("Acrobot-v1", "ddqn", steps=900, out="run", callback=fill_up, **OFTEN)
    assert "the earlier ones are intact" in capsys.readouterr().err and not list(here.rglob(".partial*"))
    assert outcome(callboard.resume("run", **LOCAL)) == outcome(whole)
    assert "damaged" not in capsys.readouterr().err


def test_a_second_driver_is_refused(train):
    seen = []

    def intrude(line):
        if not seen:
            seen.append(
                subprocess.run(
                    [sys.executable, "-m", "callboard", "resume", "run"], capture_output=True, text=True
                )
            )

    assert train(out="run", callback=intrude).summary["status"] == "finished"
    assert seen[0].returncode == 2 and "Another driver is running in run" in seen[0].stderr


@pytest.mark.parametrize(("env", "algorithm"), [("BipedalWalker-v3", "ppo"), ("Drifting-v0", "ppo")])
def test_an_environment_that_cannot_be_rebuilt_goes_on_and_the_run_says_why(train, env, algorithm):
    assert train(env, algorithm, envs=8, rollout_steps=64, steps=2048, out="run").summary["exact"]
    summary = callboard.resume("run", env=env, steps=3072, **LOCAL).summary
    assert (summary["steps"], summary["exact"]) == (3072, False)
    assert env in summary["inexact_because"][0] and "rebuilt" in summary["inexact_because"][0]


@pytest.mark.parametrize("fault", ["raise", "hang", "nan reward"])
def test_a_failing_environment_is_restarted_a_bounded_number_of_times(train, here, capsys, fault):
    env = functools.partial(Steady, fault, log=here / "log")
    restarting = functools.partial(
        train, env, "ddqn", envs=2, steps=160, on_env_error="restart", step_timeout=0.2
    )
    summary = restarting().summary
    assert (summary["steps"], summary["inexact_because"]) == (
        160,
        ["an environment failed, and was restarted"],
    )
    assert "Restart 4 of 10." in capsys.readouterr().err
    with pytest.raises(RunError, match="one fault more than --env-restarts 3"):
        restarting(env_restarts=3)
    assert (here / "log").read_text().count("+") == (here / "log").read_text().count("-")


@pytest.mark.parametrize("algorithm", ["ppo", "reinforce", "ddqn"])
def test_free_pacing_trains_and_resumes(train, algorithm):
    train(
        "CartPole-v1",
        algorithm,
        pacing="free",
        max_lag=1,
        tile=3,
        steps=900,
        out="run",
        callback=stop_after(3),
    )
    summary = callboard.resume("run", **LOCAL).summary
    assert (
        summary["steps"] >= 900
        and summary["updates"]
        and summary["inexact_because"] == ["its pacing is free"]
    )


@pytest.mark.parametrize("algorithm", ["ppo", "reinforce", "ddqn", "gan-bc"])
def test_a_run_stored_in_format_1_resumes_whole(here, monkeypatch, algorithm):
    """The archive holds a finished run of each algorithm, and the policy that it reached when it went on."""
    shutil.unpack_archive(Path(__file__).with_name("format-1.tar.gz"), here, filter="data")
    run = callboard.resume(algorithm, **{"updates" if algorithm == "gan-bc" else "steps": 400}, **LOCAL)
    for name, array in callboard.load(f"{algorithm}.safetensors").arrays.items():
        np.testing.assert_allclose(run.policy.arrays[name], array, atol=1e-4, rtol=1e-4)
