"""Write demonstrations for LunarLanderContinuous-v3, from Gymnasium's own heuristic, as a D4RL file.

python examples/pilot.py pilot.hdf5                # return about 280
python examples/pilot.py shaky.hdf5 --noise 0.72   # return about 100
"""

import argparse

import gymnasium
import h5py
import numpy as np
from gymnasium.envs.box2d.lunar_lander import heuristic


def write(file, episodes=50, noise=0.0, seed=0):
    """Gives the pilot's mean return."""
    env, rng, rows = gymnasium.make("LunarLanderContinuous-v3"), np.random.default_rng(seed), []
    for episode in range(episodes):
        observation, _ = env.reset(seed=seed * episodes + episode)
        terminated = truncated = False
        while not (terminated or truncated):
            action = np.float32(np.clip(heuristic(env, observation) + noise * rng.standard_normal(2), -1, 1))
            following, reward, terminated, truncated, _ = env.step(action)
            rows.append((observation, action, reward, terminated, truncated))
            observation = following
    with h5py.File(file, "w-") as hdf5:
        for index, key in enumerate(("observations", "actions", "rewards", "terminals", "timeouts")):
            hdf5[key] = np.array([row[index] for row in rows])
        return hdf5["rewards"][:].sum() / episodes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("--episodes", type=int, default=50)
    parser.add_argument("--noise", type=float, default=0.0, help="deviation of the noise on each action")
    print(f"The pilot's mean return is {write(**vars(parser.parse_args())):.1f}")
