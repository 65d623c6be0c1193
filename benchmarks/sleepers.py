"""Environments that mostly wait, as remote simulators do, so that two cores can stand in for many."""

import time

import gymnasium


class Sleeper(gymnasium.Wrapper):
    """Pendulum, at `seconds` a step."""

    def __init__(self, seconds=0.005):
        super().__init__(gymnasium.make("Pendulum-v1"))
        self.seconds = seconds

    def step(self, action):
        time.sleep(self.seconds)
        return super().step(action)


class Uneven(Sleeper):
    """Each episode draws its step time from 3 to 30 ms and its length from 20 to 200, evenly in logarithm."""

    def reset(self, **options):
        first = super().reset(**options)
        self.seconds, self.left = (0.003, 20) * 10 ** self.np_random.random(2)
        return first

    def step(self, action):
        observation, reward, _, _, info = super().step(action)
        self.left -= 1
        return observation, reward, False, bool(self.left <= 0), info


class Dawdler(gymnasium.Wrapper):
    """CartPole, which after its first 32,000 steps waits 3 ms at each tenth."""

    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps > 32_000 and self.steps % 10 == 0:
            time.sleep(0.003)
        return super().step(action)
