"""Environments whose right answers are known, and short ways to build Callboard's parts around them."""

import functools
import os
import signal
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import callboard
from callboard.actors import sources
from callboard.actors.actor import Actor, Arrival
from callboard.core.experiment import Experiment
from callboard.core.messages import Weights
from callboard.runtime.planning import plan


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

    def __init__(self, fault=None, after=40, log=os.devnull):
        self.fault, self.left, self.log = fault, after, log
        self.note("+")

    def close(self):
        self.note("-")

    def note(self, mark):
        with Path(self.log).open("a") as file:
            file.write(mark)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.left -= 1
        fault = self.fault if self.left < 0 else None
        if fault == "raise":
            raise ZeroDivisionError("the simulator broke")
        if fault == "deadlock":  # Like compiled code, it gives no signal handler a turn.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
            time.sleep(600)
        if fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "old step":
            return np.zeros(2), 1.0, False, {}
        if fault == "shape":
            return np.zeros(1), 1.0, False, False, {}
        if fault == "hang":
            time.sleep(600)
        value = {"nan observation": np.nan, "unseeded": np.random.default_rng().random()}.get(fault, 0)
        reward = {"nan reward": np.nan, "huge reward": 1e39}.get(fault, 1.0)
        return np.full(2, value, np.float32), reward, False, False, {}


class Shelf(gymnasium.Env):
    """Five items, each to be taken once, and the earlier ones pay more. The mask is given in one `place`.

    Taking one twice raises. At the end no action is valid, and that is terminal unless `ending` says not.
    """

    action_space = spaces.Discrete(5, start=1)

    def __init__(self, place, ending="terminated"):
        self.place, self.ending, self.observation_space = place, ending, spaces.Box(0, 5, (1,))
        if place == "observation":
            self.observation_space = spaces.Dict(
                count=self.observation_space, action_mask=spaces.Box(0, 1, (5,))
            )
        if place == "method":
            self.action_masks = lambda: self.left.tolist()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = np.arange(5) != self.np_random.integers(5)
        return self.show()

    def step(self, action):
        assert self.left[action - 1], "a masked action was taken"
        self.left[action - 1] = False
        (observation, info), over = self.show(), not self.left.any()
        reward = float(not self.left[: action - 1].any())
        return (
            observation,
            reward,
            over and self.ending == "terminated",
            over and self.ending == "truncated",
            info,
        )

    def show(self):
        count = np.float32([self.left.sum()])
        if self.place == "observation":
            return {"count": count, "action_mask": np.float32(self.left)}, {}
        return count, {"action_mask": np.int8(self.left)} if self.place == "info" else {}


class Quitting(gymnasium.Env):
    """Staying pays 1 and quitting pays 4. At γ = 0.9 staying is worth 10, but 1 if its time limit ends it."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), 4.0 if action else 1.0, bool(action), not action, {}


class Drifting(gymnasium.Env):
    """Its wind builds up over all episodes, so only `get_state` can rebuild it."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self):
        self.wind, self.place = np.float32(0), np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place[:] = self.np_random.normal()
        return np.append(self.place, self.wind), {}

    def step(self, action):
        self.wind += np.float32(0.01)
        self.place += action + self.wind * self.np_random.normal()
        return np.append(self.place, self.wind), -abs(self.place.item()), False, False, {}


class Restorable(Drifting):
    def get_state(self):
        return self.wind, {0: self.place}

    def set_state(self, state):
        self.wind, self.place = state[0], state[1][0]


gymnasium.register("Drifting-v0", Drifting, max_episode_steps=11)
gymnasium.register("Restorable-v0", Restorable, max_episode_steps=11)


def demonstrations(env, act=None, episodes=3):
    """Episodes with one observation more than actions, as lists with an entry for each step."""
    env = gymnasium.make(env) if isinstance(env, str) else env()
    env.action_space.seed(0)
    for seed in range(episodes):
        observations, actions, is_over = [env.reset(seed=seed)[0]], [], False
        while not is_over:
            actions.append(act(env.unwrapped) if act else env.action_space.sample())
            observation, _, terminated, truncated, _ = env.step(actions[-1])
            observations.append(observation)
            is_over = terminated or truncated
        yield {"observations": observations, "actions": actions}


def hanging():
    return Steady("hang")


class Shades(Match):
    """Tell a dark picture from a light one."""

    def __init__(self):
        image = spaces.Box(0, 255, (44, 44, 3), np.uint8)
        cues = np.random.default_rng(0).integers(128, size=image.shape) + np.array([0, 128]).reshape(
            2, 1, 1, 1
        )
        super().__init__(spaces.Discrete(2), [1, 0], image, list(cues.astype(np.uint8)))


def source_and_task(env, algorithm=None, **experiment):
    source = sources.find(sources.Environment(env=env))
    return source, plan(
        algorithm or callboard.PPO(), source, Experiment(**{"compile": False, "native": True} | experiment)
    ).task


def rounds(env, algorithm, count, **experiment):
    """A learner after `count` synchronous on-policy rounds, one more segment, and what came before."""
    source, task = source_and_task(env, algorithm, **{"envs": 4} | experiment)
    learner = algorithm.learner(task, "cpu")
    actor = Actor(source, task, algorithm.policy(task), algorithm.buffer(task))
    actor.host([Arrival(lane) for lane in task.lanes()])
    history = []
    for round in range(count + 1):
        [segment], _ = actor.collect(task.lanes(), Weights(round, learner.weights()))
        if round < count:
            history.append((segment, learner.update(segment)))
    return learner, segment, history
