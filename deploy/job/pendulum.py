"""Gymnasium's pendulum, integrated finely. A step costs a millisecond or two, as a real simulator's does."""

import math

import gymnasium
import numpy as np
from gymnasium.envs.classic_control import PendulumEnv

SUBSTEPS = 10_000


class FinePendulum(PendulumEnv):
    def step(self, action):
        (angle, speed), torque, tick = self.state.tolist(), float(action[0]), self.dt / SUBSTEPS
        cost = math.remainder(angle, math.tau) ** 2 + 0.1 * speed**2 + 0.001 * torque**2
        for _ in range(SUBSTEPS):
            speed += (1.5 * self.g * math.sin(angle) + 3 * torque) * tick
            angle += speed * tick
        self.state = np.array([angle, np.clip(speed, -self.max_speed, self.max_speed)])
        return self._get_obs(), -cost, False, False, {}


def make():
    return gymnasium.wrappers.TimeLimit(FinePendulum(), 200)
