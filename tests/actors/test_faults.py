import functools
import json
import signal

import gymnasium
import numpy as np
import pytest
from scripted import Counting, Match, Steady

import callboard
from callboard import RunError, cli


@pytest.mark.parametrize("after", [1, 40])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (
            "raise",
            r"environment 0 at its step {}:\nTraceback.*\n  File .*scripted.py.*\n.*\nZeroDivisionError.*$",
        ),
        (
            "shape",
            r"an observation of shape \(1,\), where its space says \(2,\), in .*environment 0 at its step",
        ),
        ("old step", r"four values of Gym's old step, in .*environment 0 at its step {}\."),
        (
            "hang",
            r"hung for 0.2 s in .*environment 0 at its step {}\. .*--step-timeout.\n.*\n.*scripted.py",
        ),
        ("nan reward", r"a reward that is not finite, in environment 0 at its step {}\.$"),
    ],
)
def test_a_fault_is_named_with_its_place_and_every_environment_is_closed(train, here, fault, message, after):
    handler = signal.getsignal(signal.SIGALRM)
    with pytest.raises(RunError, match=message.format(after)):
        train(functools.partial(Steady, fault, after, here / "log"), step_timeout=0.2)
    assert (here / "log").read_text().count("+") == (here / "log").read_text().count("-") > 0
    assert signal.getsignal(signal.SIGALRM) is handler and signal.getitimer(signal.ITIMER_REAL)[0] > 10


def test_the_environment_at_fault_is_the_one_named(train, here):
    built = []

    def make():
        built.append(Steady("raise" if len(built) == 5 else None, 21))  # The first three are trials.
        return built[-1]

    with pytest.raises(RunError, match="in environment 2 at its step 21:"):
        train(make)


def test_environments_that_were_built_are_closed_when_a_later_one_cannot_be(train, here):
    sizes = iter(range(5))
    with pytest.raises(RunError, match="StopIteration"):
        train(lambda: Steady(after=99 + next(sizes), log=here / "log"))
    assert sorted((here / "log").read_text()) == sorted("+-" * 5)


class Slow(Steady):
    def step(self, action):
        signal.sigtimedwait([signal.SIGUSR1], 0.05)
        return super().step(action)


def test_many_slow_steps_are_no_hang(train):
    assert train(Slow, steps=12, envs=12, rollout_steps=1, step_timeout=0.4).summary["steps"] == 12


class Picky(gymnasium.Wrapper):
    def step(self, action):
        assert np.isfinite(action).all()
        self.steps = getattr(self, "steps", 0) + 1
        observation, *rest = super().step(action)
        return observation * (np.nan if self.steps == 10 else 1), *rest


def test_a_nan_observation_is_blamed_rather_than_the_action_that_it_led_to(train):
    with pytest.raises(RunError, match="observation that is not finite, in environment 0 at its step 10"):
        train("Pendulum-v1", wrappers=[Picky])


def test_a_choice_outside_its_space_is_named(train):
    with pytest.raises(RunError, match="an observation that lies outside its space"):
        train(functools.partial(Match, gymnasium.spaces.Discrete(2), [0, 1], cues=(0, 2)))


class Unseeded(Steady):
    def __init__(self):
        super().__init__("unseeded", 0)


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        (
            "Taxi-v4",
            {"action_mask": "info", "repeats": True, "rebuilds": True, "breaches": [], "episodes_end": True},
        ),
        ("Pendulum-v1", {"algorithms": ["ppo", "reinforce", "gan-bc"], "rebuilds": True, "breaches": []}),
        ("BipedalWalker-v3", {"repeats": True, "rebuilds": False}),
        (Counting, {"repeats": True, "rebuilds": False}),
        (Unseeded, {"repeats": False, "rebuilds": False, "episodes_end": False}),
    ],
)
def test_check_finds_what_is_so(env, expected):
    found = callboard.check(env)
    assert {name: getattr(found, name) for name in expected} == expected and found.can_train


def test_check_gives_a_slow_environment_many_actors_and_fails_a_broken_one(capsys):
    slow = callboard.check(Slow)
    assert 5 < slow.steps_per_second < 20 and slow.actors > 10
    assert cli.main(["check", "scripted:Steady", "--env-kwargs", "fault=nan reward", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["breaches"] == ["a reward is not finite"]
