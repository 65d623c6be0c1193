"""PPO's defaults beside Stable-Baselines3's, for the same steps, on environments that have no preset.

The peer normalises observations and rewards where actions are continuous. The final policies play
greedily. It can be stopped, and the same command goes on.
"""

import argparse
import functools
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import gymnasium
from scores import SEEDS, difference, remembered, run_folder, score

ENVS = {  # With the episodes that score a policy.
    "FrozenLake-v1": 500,
    "Blackjack-v1": 2000,
    "InvertedPendulum-v5": 10,
    "InvertedDoublePendulum-v5": 20,
    "Reacher-v5": 100,
    "Swimmer-v5": 10,
    "Ant-v5": 10,
    "BipedalWalker-v3": 10,
    "MountainCarContinuous-v0": 10,
    "FrozenLake8x8-v1": 500,
}


def theirs(name, steps, seed):
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import VecNormalize

    torch.set_num_threads(1)
    env = make_vec_env(name, wrapper_class=gymnasium.wrappers.FlattenObservation)  # It takes no Tuple.
    if isinstance(env.action_space, gymnasium.spaces.Box):
        env = VecNormalize(env)
    model = PPO("MlpPolicy", env, seed=seed, device="cpu").learn(steps)
    env.training = False
    return float(evaluate_policy(model, env, ENVS[name])[0])  # It reads the raw returns from the monitor.


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="*", default=list(ENVS), help=", ".join(ENVS))
    parser.add_argument("--steps", type=int, default=60_000)
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    parser.add_argument("--folder", type=Path, default="build/defaults", help="keeps runs and results")
    options = parser.parse_args()
    folder, steps = options.folder, options.steps
    folder.mkdir(parents=True, exist_ok=True)

    def both(env, seed):
        file = Path(f"{run_folder(folder, f'peer {env} {steps}', seed)}.json")
        return (
            pool.submit(score, folder, f"ppo:{env}", seed, f"--steps {steps} --compile", ENVS[env]),
            pool.submit(remembered, file, functools.partial(theirs, env, steps, seed)),
        )

    with ProcessPoolExecutor() as pool:
        for env, pairs in {env: [both(env, seed) for seed in options.seeds] for env in options.envs}.items():
            own, peer = ([future.result() for future in side] for side in zip(*pairs, strict=True))
            means = " | ".join(f"{statistics.fmean(side):,.2f}" for side in (own, peer))
            print(f"| {env} | {means} | {difference(own, peer)} |", flush=True)


if __name__ == "__main__":
    sys.exit(main())
