import sys

import numpy as np
import pytest
from scripted import Steady

import callboard
from callboard import InputError
from callboard.actors import sources

MODULE = """
import gymnasium, scripted
gymnasium.register("Mine-v0", scripted.Steady, max_episode_steps=7)
def make():
    return gymnasium.make("Mine-v0")
"""


@pytest.fixture
def mine(here, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (here / "mine.py").write_text(MODULE)
    yield here / "mine.py"
    sys.modules.pop("mine", None)
    sources.gymnasium.registry.pop("Mine-v0", None)


@pytest.mark.parametrize("name", ["mine:Mine-v0", "mine:make"])
def test_a_module_in_the_current_folder_trains_and_is_found_again(mine, train, name):
    assert callboard.evaluate(train(name).folder).mean_return == 7


@pytest.mark.parametrize("name", ["os:abort", "scripted:Steady", "__main__:Env", ":x", "missing:make"])
def test_a_stored_name_runs_no_code_from_elsewhere(train, here, name):
    policy = train(Steady).policy
    policy.env = name
    (here / "foreign.safetensors").write_bytes(policy.to_bytes())
    (here / "foreign.toml").write_text(f"env = '{name}'")
    with pytest.raises(InputError, match="name it with --env"):
        callboard.evaluate("foreign.safetensors")
    with pytest.raises(InputError, match="name it with --env"):
        callboard.train("ppo", config="foreign.toml")


def test_a_stored_name_imports_nothing_from_the_run_folder(mine, train, monkeypatch):
    folder = train("mine:make").folder.resolve()
    mine.rename(folder / "mine.py")
    del sys.modules["mine"]
    monkeypatch.chdir(folder)
    with pytest.raises(InputError, match="name it with --env"):
        callboard.evaluate(".")
    assert "mine" not in sys.modules


class Misshapen(Steady):
    def reset(self, **options):
        return np.zeros(1), {}


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("CartPole", "Did you mean CartPole-v1"),
        ("Pendulun-v1", "Did you mean Pendulum-v1"),
        ("nowhere:Thing-v0", "No module named 'nowhere'"),
        (lambda: 3, "must give one gymnasium.Env"),
        (lambda: 1 / 0, r"test_sources.py:\d+: ZeroDivisionError"),
        (Steady(), "a function that makes an environment"),
        (Misshapen, r"shape \(1,\), and its space says \(2,\)"),
    ],
)
def test_an_unusable_environment_is_refused(train, env, message):
    with pytest.raises(InputError, match=message):
        train(env)


def test_atari_scores_are_not_clipped():
    env = sources.find("ALE/SpaceInvaders-v5").make_vector(1)
    env.reset(seed=0)
    assert max(env.step(np.array([1]))[1][0] for _ in range(300)) >= 5
