import gymnasium
import numpy as np
import pytest
from scripted import Steady

import callboard
from callboard.core import seeds


def test_the_score_is_that_of_a_plain_loop_over_act(train):
    policy, returns = train(native=False).policy, []
    for episode in range(23):
        env, over = gymnasium.make("CartPole-v1"), False
        observation, _ = env.reset(seed=seeds.environment_seed(5, episode, evaluation=True))
        returns.append(0)
        while not over:
            observation, reward, *endings, _ = env.step(policy.act(observation))
            returns[-1], over = returns[-1] + reward, any(endings)
    score = callboard.evaluate(policy, episodes=23, seed=5)
    assert (score.episodes, score.cut_episodes) == (23, 0)
    assert (score.mean_return, score.std_return) == pytest.approx((np.mean(returns), np.std(returns)))


def test_an_endless_episode_is_cut_and_counted(train):
    score = callboard.evaluate(train(Steady).policy, Steady, episodes=3, max_steps=120)
    assert (score.mean_return, score.cut_episodes) == (120, 3)


def test_an_environment_with_other_spaces_is_refused(train):
    with pytest.raises(callboard.InputError, match="other spaces"):
        callboard.evaluate(train().policy, "Acrobot-v1")
