"""Why clone with a GAN: the demonstrator passes an obstacle on either side, and the mean of the two hits it.

python examples/obstacle.py    # trains both ways, prints where they go and draws it in obstacle.png
"""

import argparse

import gymnasium
import matplotlib.pyplot as plt
import numpy as np
from gymnasium import spaces

import callboard

STRIDE, STEPS = 0.25, 8
OBSTACLE, RADIUS = np.array([0, 0.6]), 0.22


class Corridor(gymnasium.Env):
    """The walker goes up at a steady pace. The action is its step to the side."""

    observation_space = spaces.Box(-3, 3, (2,))
    action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = np.float32([self.np_random.uniform(-0.02, 0.02), 0])
        return self.place, {}

    def step(self, action):
        way = self.place + np.linspace(0, STRIDE, 6)[:, None] * [action[0], 1]
        self.place = np.float32(way[-1])
        has_hit = bool((np.linalg.norm(way - OBSTACLE, axis=1) < RADIUS).any())
        return self.place, -float(has_hit), has_hit or self.place[1] >= STRIDE * STEPS, False, {}


def demonstrator(rng):
    """Picks a side by a coin, makes for it, and comes back to the middle after the obstacle."""
    side = rng.choice([-1, 1])
    return lambda place: np.clip(
        [3 * (0.45 * side * (place[1] < 1) - place[0]) + rng.normal(0, 0.05)], -0.85, 0.85
    )


def walk(act, seed):
    env, actions, is_over = Corridor(), [], False
    places = [env.reset(seed=seed)[0]]
    while not is_over:
        actions.append(act(places[-1]))
        place, reward, is_over, _, _ = env.step(actions[-1])
        places.append(place)
    return {
        "observations": np.array(places),
        "actions": np.array(actions),
        "way": "hit" if reward else way_of(places),
    }


def way_of(places):
    return "left" if places[2][0] < 0 else "right"


def main(**settings):
    rng = np.random.default_rng(0)
    walks = {"demonstrator": [walk(demonstrator(rng), seed) for seed in range(200)]}
    for name, supervised in (("GAN-BC", False), ("plain cloning", True)):
        cloning = callboard.GANBC(supervised=supervised, hidden=(64, 64, 64), learning_rate=5e-4)
        policy = callboard.train(
            cloning, Corridor, dataset=walks["demonstrator"], eval_every=0, **settings
        ).policy
        walks[name] = [walk(lambda place: policy.act(place, rng=rng), 1_000 + seed) for seed in range(200)]  # noqa: B023

    figure, axes = plt.subplots(1, 3, figsize=(9, 4.5), sharex=True, sharey=True, layout="constrained")
    shares = {}
    for axis, (name, some) in zip(axes, walks.items(), strict=True):
        shares[name] = {
            way: np.mean([each["way"] == way for each in some]) for way in ("left", "right", "hit")
        }
        outcome = ", ".join(f"{way} {share:.0%}" for way, share in shares[name].items())
        print(f"{name}: {outcome}")
        for each in some:
            axis.plot(*each["observations"].T, color="C3" if each["way"] == "hit" else "C0", alpha=0.15)
        axis.add_patch(plt.Circle(OBSTACLE, RADIUS, color="grey"))
        axis.set(title=f"{name}\n{outcome}", aspect="equal")
    figure.savefig("obstacle.png")
    return shares


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--updates", type=int, default=5_000)
    main(**vars(parser.parse_args()))
