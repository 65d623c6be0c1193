"""Train with the shipped presets, and compare the final policies' scores with their marks.

    python benchmarks/scores.py                                   # everything
    python benchmarks/scores.py ppo:Acrobot-v1 --seeds 1 2 3      # one row, other seeds
    python benchmarks/scores.py ppo:Hopper-v5 --flags="--lag 0"   # with other settings

Runs use `--actors 0`, one on each core. The weights are the same with any number of actors.
"""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

MARKS = {
    "ppo:CartPole-v1": 475,
    "ppo:Acrobot-v1": -90,
    "ppo:Pendulum-v1": -200,
    "ppo:LunarLander-v3": 240,
    "ppo:HalfCheetah-v5": 5000,
    "ppo:Hopper-v5": 2400,
    "ddqn:CartPole-v1": 475,
    "ddqn:Acrobot-v1": -90,
    "ddqn:LunarLander-v3": 240,
    "reinforce:CartPole-v1": 475,
}


def callboard(*arguments):
    done = subprocess.run([sys.executable, "-m", "callboard", *arguments], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def score(row, seed, flags):
    algorithm, _, env = row.partition(":")
    with tempfile.TemporaryDirectory() as folder:
        callboard(
            "train", algorithm, f"--env={env}", f"--seed={seed}", f"--out={folder}", "--actors=0", *flags
        )
        return json.loads(callboard("eval", folder, "--episodes=20", "--json"))["mean_return"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", default=list(MARKS), metavar="ALGORITHM:ENV")
    parser.add_argument("--seeds", nargs="+", type=int, default=[101, 102, 103])
    parser.add_argument("--flags", action="append", help="more flags for train; repeat it to compare several")
    options = parser.parse_args()

    missed = False
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = [
            (row, flags, [pool.submit(score, row, seed, shlex.split(flags)) for seed in options.seeds])
            for row in options.rows
            for flags in options.flags or [""]
        ]
        for row, flags, futures in jobs:
            scores = [future.result() for future in futures]
            median, mark = statistics.median(scores), MARKS.get(row)
            verdict = "" if mark is None else f", mark {mark} {'reached' if median >= mark else 'MISSED'}"
            missed |= mark is not None and median < mark
            print(
                f"{row} {flags}: median {median:.1f} of {[round(s, 1) for s in scores]}{verdict}", flush=True
            )
    return missed


if __name__ == "__main__":
    sys.exit(main())
