import functools
import json
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from scripted import Counting, Shelf, Steady

import callboard
from callboard import InputError, cli
from callboard.actors import sources
from callboard.core import policy_file

MODULE = """
from os import abort
import gymnasium, scripted
gymnasium.register("Mine-v0", scripted.Steady, max_episode_steps=7)
def make(limit=7):
    return gymnasium.make("Mine-v0", max_episode_steps=limit)
def scale(env, by):
    return gymnasium.wrappers.TransformReward(env, lambda reward: by * reward)
"""


@pytest.fixture
def mine(here, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (here / "mine.py").write_text(MODULE)
    yield here / "mine.py"
    forget()


def forget():
    sys.modules.pop("mine", None)
    gymnasium.registry.pop("Mine-v0", None)


def find(env, **settings):
    return sources.find(sources.Environment(env=env, **settings))


@pytest.mark.parametrize("name", ["mine:Mine-v0", "mine:make"])
def test_a_module_in_the_current_folder_trains_and_is_found_again(mine, train, name):
    folder = train(name).folder
    forget()
    assert callboard.evaluate(folder).mean_return == 7


def test_a_registered_environment_of_an_installed_package_is_found_again(mine, train, here):
    (here / "site").mkdir()
    mine.rename(here / "site/mine.py")
    sys.path.append(str(here / "site"))
    folder, factory = train("mine:Mine-v0").folder, train("mine:make").folder
    forget()
    assert callboard.evaluate(folder).mean_return == 7
    with pytest.raises(InputError, match="name it with --env"):
        callboard.evaluate(factory)


@pytest.mark.parametrize("kwargs", ["limit=9", '{"limit":9}'])
def test_arguments_wrappers_and_stacks_apply_again_in_eval_and_from_the_config(mine, capsys, kwargs):
    flags = (
        f"--env mine:make --env-kwargs {kwargs} --wrappers mine:scale(by=3) ClipReward(0,2) --frame-stack 2"
    )
    assert cli.main(f"train ppo {flags} --steps 1 --envs 2 --actors 0 --out run".split()) == 0
    forget()
    assert callboard.evaluate("run").mean_return == 18
    assert callboard.evaluate("run", env_kwargs={"limit": 4}, wrappers=[]).mean_return == 4
    assert callboard.load("run").act(np.zeros((2, 2))) in (0, 1)
    again = callboard.train("ppo", config="run/config.toml", actors=0)
    assert (
        again.summary["weights_sha256"] == json.loads(Path("run/summary.json").read_text())["weights_sha256"]
    )


def test_python_objects_train_and_are_asked_for_again(train):
    limit = functools.partial(gymnasium.wrappers.TimeLimit, max_episode_steps=5)
    run = train(Steady, env_kwargs={"after": np.int64(9)}, wrappers=[limit])
    with pytest.raises(InputError, match="Give them again"):
        callboard.evaluate(run.folder, Steady)
    assert callboard.evaluate(run.folder, Steady, env_kwargs={}).mean_return == 5


@pytest.mark.parametrize(
    ("key", "name"),
    [
        *(("env", name) for name in ["os:abort", "scripted:Steady", "__main__:Env", ":x", "missing:make"]),
        *(
            ("env", name)
            for name in ["mine:abort", "mine:scripted.os.abort", "this:Zen-v0", "callboard.__main__:X-v0"]
        ),
        ("env", "os:system:CartPole-v1"),
        ("env", ["os:abort"]),
        *(("wrappers", [name]) for name in ["os:abort", "mine:abort", "gymnasium:make", "__import__('os')"]),
    ],
)
def test_a_stored_name_runs_no_code_from_elsewhere(mine, train, here, key, name):
    policy = train().policy
    policy.recipe[key] = name
    (here / "download").mkdir()
    (here / "download/foreign.safetensors").write_bytes(policy_file.to_bytes(policy))
    (here / "foreign.toml").write_text(f"{key} = {json.dumps(name)}")
    with pytest.raises(InputError, match=f"name it with --{key}"):
        callboard.evaluate("download/foreign.safetensors")
    with pytest.raises(InputError, match=f"name it with --{key}"):
        callboard.train("ppo", config="foreign.toml")
    assert "this" not in sys.modules


def test_a_stored_name_imports_nothing_from_the_run_folder(mine, train, monkeypatch):
    folder = train("mine:make").folder.resolve()
    mine.rename(folder / "mine.py")
    forget()
    monkeypatch.chdir(folder)
    with pytest.raises(InputError, match="name it with --env"):
        callboard.evaluate(".")
    with pytest.raises(InputError, match="name it with --env"):
        callboard.train("ppo", config="config.toml")
    assert "mine" not in sys.modules


def test_a_stored_name_does_not_reach_into_a_run_folder_as_a_package(mine, train):
    run = train("mine:make", out="runs/theirs")
    (run.folder / "inside.py").write_text("raise SystemExit('it ran')")
    run.policy.recipe["env"] = "runs.theirs.inside:make"
    (run.folder / "policy.safetensors").write_bytes(policy_file.to_bytes(run.policy))
    with pytest.raises(InputError, match="name it with --env"):
        callboard.evaluate(run.folder)


def test_the_current_folder_joins_the_import_path_only_for_a_module_that_is_in_it(mine, train, here):
    train("gymnasium:CartPole-v1", wrappers=["TimeLimit(5)"])
    assert str(here) not in sys.path


def test_arguments_stay_out_of_the_policy_file_which_gets_passed_on(mine, train, here, capsys):
    mine.write_text(MODULE + "def secret(token):\n    print('banner')\n    return make(len(token))")
    file = train("mine:secret", env_kwargs={"token": "hunter2"}).folder / "policy.safetensors"
    capsys.readouterr()
    assert b"hunter2" not in file.read_bytes()
    assert cli.main(["eval", str(file), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["mean_return"] == 7
    other = train("mine:secret", env_kwargs={"token": "x"}).folder
    with pytest.raises(InputError, match="Give them again, with --env-kwargs"):
        callboard.evaluate(file.rename(other / "moved.safetensors"))


class OldReset(Steady):
    def reset(self, **options):
        return np.zeros(2)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("CartPole", "Did you mean CartPole-v1"),
        ("Pendulun-v1", "Did you mean Pendulum-v1"),
        ("nowhere:Thing-v0", "No module named 'nowhere'"),
        (lambda: 3, "must give one gymnasium.Env"),
        (lambda: 1 / 0, r"(?s)test_sources.py.*ZeroDivisionError"),
        (Steady(), "a function that makes an environment"),
        (OldReset, "must return an observation and an info dict"),
    ],
)
def test_an_unusable_environment_is_refused(train, env, message):
    with pytest.raises(InputError, match=message):
        train(env)


def test_a_stack_of_a_reused_array_keeps_its_older_frames():
    env = find(Counting, frame_stack=2).make()
    env.reset(seed=0)
    assert env.step(10)[0][:, 2].tolist() == [0, 1]


def test_a_stack_leaves_the_mask_alone(train):
    assert (
        train(functools.partial(Shelf, "observation"), frame_stack=3).policy.spec.spaces.mask == "observation"
    )


@pytest.mark.parametrize("name", ["ALE/SpaceInvaders-v5", "SpaceInvadersNoFrameskip-v4"])
def test_atari_has_the_standard_frames_and_its_true_scores_in_both_forms(name):
    source = find(name)
    env = source.make()
    assert env.reset(seed=0)[0].shape == (4, 84, 84)
    steps = [env.step(1) for _ in range(300)]
    assert (
        max(step[1] for step in steps) >= 5 and steps[9][4]["frame_number"] - steps[8][4]["frame_number"] == 4
    )
    if source.make_vector:
        vector = source.make_vector(1)
        assert vector.reset(seed=0)[0].shape == (1, 4, 84, 84)
        assert max(vector.step(np.array([1]))[1][0] for _ in range(300)) >= 5
