"""The time to a return of 200 on LunarLander, beside Stable-Baselines3 with the RL Zoo's settings.

The return is the mean of the last 100 training episodes. Callboard runs on Ray, with its preset.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

from faults import Job

ENV, GOAL, MARK = "LunarLander-v3", 200, 5
ZOO = {  # Its environments, its steps, and the rest.
    "ppo": (16, 1e6, {"n_steps": 1024, "n_epochs": 4, "gamma": 0.999, "gae_lambda": 0.98, "ent_coef": 0.01}),
    "ddqn": (
        1,
        1e5,
        {"learning_rate": 6.3e-4, "batch_size": 128, "buffer_size": 50_000, "learning_starts": 0}
        | {"target_update_interval": 250, "exploration_fraction": 0.12, "exploration_final_eps": 0.1}
        | {"gradient_steps": -1, "policy_kwargs": {"net_arch": [256, 256]}},
    ),
}


def ours(algorithm, seed):
    with tempfile.TemporaryDirectory() as folder:
        start, job = time.time(), Job(Path(folder), f"{algorithm} --env {ENV} --seed {seed} --device cpu")
        is_there = job.until(lambda: any(line.get("episode_return", 0) >= GOAL for line in job.lines()), 0.5)
        seconds = time.time() - start
        if is_there:
            job.driver.terminate()
            job.driver.wait()
    return seconds if is_there else float("inf")


def theirs(algorithm, seed, limit):
    """If the Zoo's steps or the `limit` run out first, that time stands, which flatters the peer."""
    start, (envs, steps, settings) = time.time(), ZOO[algorithm]
    import torch
    from stable_baselines3 import DQN, PPO
    from stable_baselines3.common.env_util import make_vec_env

    def goes_on(*_):
        recent = [episode["r"] for episode in model.ep_info_buffer] if model.num_timesteps % 256 == 0 else []
        return not recent or (statistics.fmean(recent) < GOAL and time.time() - start < limit)

    torch.set_num_threads(1)
    cls = PPO if algorithm == "ppo" else DQN
    model = cls("MlpPolicy", make_vec_env(ENV, envs), **settings, seed=seed, device="cpu")
    model.learn(int(steps), goes_on)
    reached = statistics.fmean(episode["r"] for episode in model.ep_info_buffer)
    print(f"The peer has a return of {reached:.0f} after {model.num_timesteps:,} steps.")
    return time.time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithms", nargs="*", default=list(ZOO))
    parser.add_argument("--seeds", nargs="+", type=int, default=[101, 102, 103])
    parser.add_argument("--peer-seeds", nargs="*", type=int, default=[101])
    parser.add_argument("--patience", type=float, default=10, help="with the peer, in times our own time")
    options, missed = parser.parse_args(), False
    for algorithm in options.algorithms:
        own = [ours(algorithm, seed) for seed in options.seeds]
        print(f"{algorithm}: Callboard {[round(each, 1) for each in own]} s", flush=True)
        if peer := [
            theirs(algorithm, seed, options.patience * statistics.median(own)) for seed in options.peer_seeds
        ]:
            ratio = statistics.median(peer) / statistics.median(own)
            print(f"{algorithm}: the peer {[round(each) for each in peer]} s, {ratio:.1f}x", flush=True)
            missed |= ratio < MARK
    return missed


if __name__ == "__main__":
    sys.exit(main())
