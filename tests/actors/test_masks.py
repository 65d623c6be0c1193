import functools

import numpy as np
import pytest
from gymnasium import spaces
from scripted import Match, Shelf

import callboard
from callboard import InputError, RunError


@pytest.mark.parametrize("place", ["info", "observation", "method"])
@pytest.mark.parametrize("algorithm", ["ppo", "reinforce", "ddqn"])
def test_an_environment_that_raises_on_a_masked_action_never_raises(train, algorithm, place):
    make = functools.partial(Shelf, place)
    run = train(make, algorithm, steps=1_500, learning_rate=0.01)
    assert callboard.evaluate(run.folder, make).mean_return == 4
    policy, env, rng = callboard.load(run.folder), make(), np.random.default_rng(0)
    for seed in range(10):
        observation, _ = env.reset(seed=seed)
        for _ in range(4):
            observation = env.step(
                policy.act(observation, None if place == "observation" else env.left, rng=rng)
            )[0]


@pytest.mark.parametrize("ending", ["never", "truncated"])
@pytest.mark.parametrize("algorithm", ["ppo", "reinforce"])
def test_a_dead_end_is_named_with_its_environment_and_step(train, algorithm, ending):
    with pytest.raises(RunError, match=r"no valid action.* not terminal, in environment 0 at its step 4\."):
        train(functools.partial(Shelf, "info", ending), algorithm)


class Dials(Match):
    """Gives Gymnasium's form of mask for several choices, and forbids the best answer."""

    def __init__(self):
        super().__init__(spaces.MultiDiscrete([2, 3]), [[0, 2], [0, 2]])

    def action_masks(self):
        return np.int8([0, 1]), np.int8([1, 1, 0])

    def step(self, action):
        assert action[0] == 1 and action[1] < 2
        return super().step(action)


@pytest.mark.parametrize("algorithm", ["ppo", "ddqn"])
def test_each_of_several_choices_has_its_own_mask(train, algorithm):
    policy = train(Dials, algorithm).policy
    assert policy.act(0, (np.int8([1, 0]), np.int8([0, 0, 1]))).tolist() == [0, 2]
    assert policy.act([0, 1], [[1, 0, 0, 0, 1], [0, 1, 1, 0, 0]]).tolist() == [[0, 2], [1, 0]]
    assert policy.act([0, 1], (np.eye(2), np.eye(3)[1:])).tolist() == [[0, 1], [1, 2]]
    for mask, message in (([1, 1, 0, 0, 0], "no valid action"), ([1, 1], "must have 5 flags")):
        with pytest.raises(InputError, match=message):
            policy.act(0, mask)


def test_a_policy_that_was_trained_without_masks_takes_one(train):
    assert train().policy.act(np.zeros((2, 4)), np.eye(2)).tolist() == [0, 1]


def test_taxi_s_mask_is_found(train):
    assert train("Taxi-v4", "ddqn").policy.spec.spaces.mask == "info"


class Late(Shelf):
    def reset(self, **options):
        super().reset(**options)
        self.left[:] = True
        return np.zeros(1, np.float32), {}


def test_a_mask_that_reset_leaves_out_is_refused_rather_than_ignored(train):
    with pytest.raises(InputError, match="Put it in reset's too"):
        train(functools.partial(Late, "info"))
