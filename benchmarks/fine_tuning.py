"""The steps that PPO needs on the continuous lander, from scratch and from the clone of a poor pilot."""

import itertools
import math
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from scores import LANDER, PILOT, SEEDS, python

import callboard

GOAL = 250
LOCAL = {"actors": 0, "device": "cpu", "quiet": True}


def watch(report):
    if report["episodes"] >= 100 and report["episode_return"] >= GOAL:
        raise callboard.StopRun


def climb(dataset, seed):
    """The steps until its last 100 training episodes reach the goal, and the clone's greedy score."""
    with tempfile.TemporaryDirectory() as out:
        clone = None
        if dataset:
            settings = {"dataset": dataset, "seed": seed, "eval_every": 0, "out": f"{out}/clone"}
            clone = callboard.train("gan-bc", LANDER, **settings, **LOCAL).policy
        settings = {"init_from": clone, "seed": seed, "callback": watch, "out": f"{out}/tuned"}
        summary = callboard.train("ppo", LANDER, **settings, **LOCAL).summary
    steps = summary["steps"] if summary["status"] == "stopped" else math.inf
    return steps, clone and round(callboard.evaluate(clone).mean_return)


def main():
    medians = []
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor() as pool:
        python(PILOT, dataset := Path(folder, "pilot.hdf5"), "--noise=0.72")
        for way, start in {"from scratch": None, "from a clone": dataset}.items():
            steps, clones = zip(*pool.map(climb, itertools.repeat(start), SEEDS), strict=True)
            medians.append(statistics.median(steps))
            print(f"PPO {way}: {steps} steps", f"from clones that score {clones}" * bool(start), flush=True)
    return not medians[1] < medians[0] / 2


if __name__ == "__main__":
    sys.exit(main())
