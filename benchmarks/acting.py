"""Time `Policy.act` on one observation beside Stable-Baselines3's `predict`, for the same networks."""

import statistics
import sys
import tempfile
import timeit

import gymnasium
import stable_baselines3
import torch

import callboard

MARK, CALLS, TURNS = 2, 2_000, 9


def microseconds(env):
    with tempfile.TemporaryDirectory() as out:
        ours = callboard.train(
            "ppo", env, steps=1, envs=1, actors=0, out=out, device="cpu", quiet=True
        ).policy
    theirs, seen = stable_baselines3.PPO("MlpPolicy", env, device="cpu"), gymnasium.make(env).reset(seed=0)[0]
    calls = lambda: ours.act(seen), lambda: theirs.predict(seen, deterministic=True)
    turns = [[timeit.timeit(call, number=CALLS) / CALLS * 1e6 for call in calls] for _ in range(TURNS)]
    return map(statistics.median, zip(*turns, strict=True))


def main():
    torch.set_num_threads(1)
    print(f"| environment | `act` | `predict` | ratio |\n|{' --- |' * 4}")
    ratios = []
    for env in ("CartPole-v1", "HalfCheetah-v5"):
        ours, theirs = microseconds(env)
        ratios.append(theirs / ours)
        print(f"| {env} | {ours:.0f} µs | {theirs:.0f} µs | {theirs / ours:.2f} |")
    return min(ratios) < MARK


if __name__ == "__main__":
    sys.exit(main())
