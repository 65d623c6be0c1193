"""Environments whose right answers are known, and short ways to build Callboard's parts around them."""

import functools
import os
import time

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import callboard
from callboard.actors import sources
from callboard.core.experiment import Experiment
from callboard.runtime.planning import make_task


class Counting(gymnasium.Env):
    """Shows (its own random name, episode, step in the episode, last action), always in the same array.

    An episode lasts 1 to 6 steps. Even ones terminate, odd ones are truncated, and every sixth does both.
    The reward counts the steps of the environment's life.
    """

    observation_space = spaces.Box(0, np.inf, (4,), np.float64)
    action_space = spaces.Discrete(5, start=10)

    def __init__(self):
        self.shown, self.life, self.name, self.episode = np.zeros(4), 0, None, -1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.name = self.name or self.np_random.random()
        self.episode, self.length = self.episode + 1, self.np_random.integers(1, 7)
        self.shown[:] = self.name, self.episode, 0, 0
        return self.shown, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.life += 1
        self.shown[2:] = self.shown[2] + 1, action
        over = bool(self.shown[2] == self.length)
        truncated = over and (self.episode % 2 == 1 or self.episode % 6 == 0)
        return self.shown, float(self.life), over and self.episode % 2 == 0, truncated, {}


def counting_vector(num_envs, mode):
    # In same-step mode Gymnasium resets before it hands over the final observation, so that needs a copy.
    def make():
        return gymnasium.wrappers.TransformObservation(Counting(), np.copy, None)

    return SyncVectorEnv([make] * num_envs, autoreset_mode=mode, copy=False)


gymnasium.register("Counting-v0", Counting)
for mode in AutoresetMode:
    vector = functools.partial(counting_vector, mode=mode)
    gymnasium.register(f"Counting{mode.value}-v0", Counting, vector_entry_point=vector)


class Match(gymnasium.Env):
    """One-step episodes. A cue picks one of two answers, and the reward is minus the distance from it."""

    def __init__(self, action_space, answers, observation_space=None, cues=(0, 1)):
        self.action_space, self.answers, self.cues = action_space, np.array(answers), cues
        self.observation_space = spaces.Discrete(2) if observation_space is None else observation_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = self.np_random.integers(2)
        return self.cues[self.cue], {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return self.cues[self.cue], -float(np.abs(action - self.answers[self.cue]).sum()), True, False, {}


class Steady(gymnasium.Env):
    """Pays 1 for each step and never ends. After `after` steps it shows its `fault`."""

    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, fault=None, after=40):
        self.fault, self.left = fault, after

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.left -= 1
        fault = self.fault if self.left < 0 else None
        if fault == "raise":
            raise ZeroDivisionError("the simulator broke")
        if fault == "exit":
            os._exit(1)
        if fault == "hang":
            time.sleep(600)
        value = {"nan observation": np.nan, "unseeded": np.random.default_rng().random()}.get(fault, 0)
        reward = {"nan reward": np.nan, "huge reward": 1e39}.get(fault, 1.0)
        return np.full(2, value, np.float32), reward, False, False, {}


def hanging():
    return Steady("hang")


def source_and_task(env, algorithm=None, **experiment):
    source = sources.find(env)
    return source, make_task(Experiment(**experiment), algorithm or callboard.PPO(), source)
