import json
import os
import pty
import subprocess
import sys
import termios
import tomllib
from pathlib import Path

import pytest
from scripted import demonstrations

import callboard
from callboard import cli, config
from callboard.runtime import cluster

SMALL = "train ppo --env CartPole-v1 --steps 200 --envs 2 --actors 0 --out run"


def test_cartpole_is_solved_with_no_setting_and_scored_as_json(here, capsys):
    assert cli.main(["train", "ppo", "--env", "CartPole-v1", "--actors", "0", "--device", "cpu"]) == 0
    output = capsys.readouterr()
    assert "runs/ppo-CartPole-v1-1" in output.out and "steps/s" in output.err and "\r" not in output.err
    assert cli.main(["eval", "runs/ppo-CartPole-v1-1", "--json", "--episodes", "10"]) == 0
    score = json.loads(capsys.readouterr().out)
    assert score["mean_return"] >= 475 and score["episodes"] == 10 and score["std_return"] >= 0


def test_flags_beat_the_file_which_beats_the_preset_which_beats_the_defaults(here):
    Path("c.toml").write_bytes(
        b"\xef\xbb\xbfgamma = 0.5\r\nlearning-rate = 0.25\r\nshared = true\r\nseed = 1e3\r\n"
    )
    assert cli.main(f"{SMALL} --config c.toml --gamma 0.75 --no-shared --hidden 5 6".split()) == 0
    stored, preset = tomllib.loads(Path("run/config.toml").read_text()), config.preset("ppo", "CartPole-v1")
    assert (stored["gamma"], stored["shared"], stored["hidden"]) == (0.75, False, [5, 6])
    assert (stored["learning_rate"], stored["seed"]) == (0.25, 1000) and "learning_rate" in preset
    assert stored["minibatch_size"] == preset["minibatch_size"] != callboard.PPO().minibatch_size
    assert stored["gae_lambda"] == callboard.PPO().gae_lambda


def test_an_algorithm_s_own_arguments_beat_the_preset_and_leave_the_rest_of_it(here):
    default = callboard.PPO().minibatch_size
    run = callboard.train(callboard.PPO(minibatch_size=default), env="CartPole-v1", steps=1, actors=0)
    stored = tomllib.loads((run.folder / "config.toml").read_text())
    assert stored["minibatch_size"] == default
    assert stored["learning_rate"] == config.preset("ppo", "CartPole-v1")["learning_rate"]


PRESETS = tomllib.loads((Path(callboard.__file__).parent / "presets.toml").read_text())


@pytest.mark.parametrize(
    ("algorithm", "env"),
    [(name, env) for name in PRESETS for env in PRESETS[name] if env != config.FINE_TUNING],
)
def test_every_preset_trains_and_evaluates(train, algorithm, env):
    short, data = {"steps": 16, "rollout_steps": 4}, {"dataset": demonstrations(env)}
    run = train(env, algorithm, **{"ppo": short, "gan-bc": data}.get(algorithm, {}))
    assert callboard.evaluate(run.folder, episodes=2, max_steps=5).mean_length == 5


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fly", "invalid choice: 'fly'"),
        ("train sac --env CartPole-v1", "Unknown algorithm 'sac'"),
        ("train ppo", "--env CartPole-v1"),
        ("train ppo --env Cartpole-v1", "Did you mean CartPole-v1?"),
        ("train ppo --env CartPole-v1 --learning_rate 1", "Did you mean --learning-rate?"),
        ("train ppo --env CartPole-v1 --gamma 2", "gamma must be at most 1; got 2"),
        ("train ppo --env CartPole-v1 --steps -5", "steps must be at least 1"),
        ("train ppo --env CartPole-v1 --steps many", "steps must be a whole number"),
        ("train ppo --env CartPole-v1 --envs 60000 --rollout-steps 1e5", "limit is 2 GiB"),
        ("train ppo --env CartPole-v1 --hidden 16384 16384", "Lower --hidden"),
        ("train ppo --env CartPole-v1 --device cuda", "needs a free GPU"),
        ("train ppo --env CartPole-v1 --address 127.0.0.1:1", "No Ray cluster answers"),
        ("train ppo --env CartPole-v1 --address local", "must be HOST:PORT"),
        ("train ppo --env CartPole-v1 --address auto --actors 0", "Drop one"),
        ("train ddqn --env Pendulum-v1", "ddqn needs discrete actions"),
        ("train ddqn --env CartPole-v1 --capacity 1e12", "would need 37,252.9 GiB"),
        ("train ddqn --env CartPole-v1 --capacity 5000 --warmup 6000", "does not fit a capacity of 5,000"),
        ("train ddqn --env CartPole-v1 --capacity 50 --warmup 5", "A round of"),
        ("train ddqn --env CartPole-v1 --steps 900 --warmup 5000", "before its first update"),
        ("train ddqn --env CartPole-v1 --updates-per-step 1/0", "must be a finite number"),
        ("train ddqn --env CartPole-v1 --envs 2 --shards 3", "need an environment each"),
        ("train gan-bc --env CartPole-v1", "Give them with --dataset"),
        ("train gan-bc --dataset nowhere/set-v0", "no dataset at nowhere/set-v0"),
        ("train json:loads --env CartPole-v1", "is no algorithm. It lacks name"),
        ("train ppo --env CartPole-v1 --wrappers Nothing", "has no 'Nothing'"),
        ("train ppo --env CartPole-v1 --wrappers TimeLimit(open('x'))", "with plain values"),
        ("train ppo --env CartPole-v1 --env-kwargs gravity", "as KEY=VALUE"),
        ("train ppo --env CartPole-v1 --include nothing.csv", "matches no file"),
        ("train ppo --env CartPole-v1 --include ../x", "lies outside"),
        ("train ppo --env CartPole-v1 --init-from nowhere", "no policy at nowhere"),
        ("check", "name an environment"),
        ("train ppo --config missing.toml", "Can't read the config file"),
        ("train ppo --env CartPole-v1 --config typo.toml", "Did you mean 'gamma'?"),
        ("train ppo --env CartPole-v1 --config broken.toml", "line 1"),
        ("train ppo --env CartPole-v1 --config other.toml", "settings for sac"),
        ("eval nowhere", "no policy at nowhere"),
        ("eval typo.toml", "no Callboard policy"),
    ],
)
def test_bad_input_gets_one_line_and_status_2_before_ray_starts(here, capsys, monkeypatch, command, message):
    monkeypatch.setattr(cluster, "_session", lambda *args, **options: pytest.fail("Ray was started"))
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    for name, text in {"typo": "gama = 1", "broken": "gamma 1", "other": "algorithm = 'sac'"}.items():
        Path(f"{name}.toml").write_text(text)
    assert cli.main(command.split()) == 2
    output = capsys.readouterr()
    assert not output.out and len(output.err.splitlines()) == 1 and message in output.err
    assert not list(here.glob("runs/*"))


@pytest.mark.parametrize(
    ("env", "module", "extra"),
    [
        ("HalfCheetah-v5", "mujoco", "mujoco"),
        ("LunarLander-v3", "Box2D", "box2d"),
        ("ALE/Pong-v5", "ale_py", "atari"),
    ],
)
def test_a_missing_extra_is_named(here, env, module, extra):
    code = f"import sys; sys.modules['{module}'] = None; from callboard.cli import main; sys.exit(main())"
    done = subprocess.run(
        [sys.executable, "-c", code, "train", "ppo", "--env", env], capture_output=True, text=True
    )
    [line] = done.stderr.splitlines()
    assert done.returncode == 2 and f"pip install '.[{extra}]'" in line


def test_a_failed_run_has_status_1(here, capsys):
    assert cli.main(f"{SMALL} --learning-rate 1e38".split()) == 1
    assert "not finite" in capsys.readouterr().err


def test_a_terminal_gets_a_bar_with_return_and_speed(here):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    subprocess.run([sys.executable, "-m", "callboard", *SMALL.split()], stderr=theirs, check=True)
    shown = os.read(ours, 100_000).decode()
    assert "100%|" in shown and "return " in shown and "steps/s]" in shown


def test_help_loads_no_heavy_library():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "callboard", "--help"], capture_output=True, text=True
    )
    assert "train" in done.stdout and "callboard.cli" in done.stderr
    assert not [name for name in ("torch", "numpy", "ray") if f" {name}\n" in done.stderr]
