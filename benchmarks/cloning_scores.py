"""Clone demonstrators with GAN-BC and plainly, and fine-tune a clone of a poor pilot with PPO.

    python benchmarks/cloning_scores.py FOLDER [ROW...]

FOLDER keeps the datasets and results, so a second call goes on where the first one stopped.
"""

import argparse
import functools
import json
import os
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import h5py
import minari

import callboard

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import pilot

LANDER, GOAL = "LunarLanderContinuous-v3", 250
MARKS = {LANDER: 0.95, "Hopper-v5": 0.85, "HalfCheetah-v5": 0.85}  # Shares of the demonstrator's return.
train = functools.partial(callboard.train, actors=0, device="cpu", quiet=True)


def demonstrations(folder, env, noise=0.0):
    """50 episodes of the lander's heuristic, or 100 of our PPO, and their mean return."""
    if env == LANDER:
        if not (path := folder / f"pilot-{noise}.hdf5").exists():
            pilot.write(path, noise=noise)
        with h5py.File(path) as file:
            return path, file["rewards"][:].sum() / 50
    if not (path := folder / env).exists():
        if not (run := folder / f"ppo-{env}").exists():
            train("ppo", env, seed=101, out=run)
        callboard.record(run, out=path, episodes=100, seed=1, actors=0, quiet=True)
    return path, statistics.fmean(episode.rewards.sum() for episode in minari.MinariDataset(path / "data"))


def clone(dataset, env, seed, supervised):
    with tempfile.TemporaryDirectory() as out:
        run = train("gan-bc", env, dataset=dataset, seed=seed, supervised=supervised, eval_every=0, out=out)
    return callboard.evaluate(run.policy).mean_return


def climb(dataset, seed):
    """PPO, from a clone of `dataset` if there is one, until its last 100 training episodes reach the goal."""

    def watch(report):
        if report["episodes"] >= 100 and report["episode_return"] >= GOAL:
            raise callboard.StopRun

    with tempfile.TemporaryDirectory() as out:
        start = (
            dataset
            and train("gan-bc", LANDER, dataset=dataset, seed=seed, eval_every=0, out=f"{out}/a").policy
        )
        run = train("ppo", LANDER, init_from=start, seed=seed, callback=watch, out=f"{out}/b")
    steps = run.summary["steps"] if run.summary["status"] == "stopped" else float("inf")
    return steps, [round(callboard.evaluate(each).mean_return) for each in (start, run.policy) if each]


def remembered(file, job):
    if not file.exists():
        file.write_text(json.dumps(job()))
    return json.loads(file.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("rows", nargs="*", default=[*MARKS, "fine-tuning"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[101, 102, 103])
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    options = parser.parse_args()
    folder, missed = options.folder, False
    folder.mkdir(exist_ok=True)

    with ProcessPoolExecutor(options.processes) as pool:

        def by_seed(name, job):
            return [
                pool.submit(remembered, folder / f"{name}-{s}.json", functools.partial(job, seed=s))
                for s in options.seeds
            ]

        for row in options.rows:
            if row in MARKS:
                dataset, shown = pool.submit(demonstrations, folder, row).result()
                ways = {"GAN-BC": False, "plain": True}
                jobs = {
                    way: by_seed(f"{row}-{way}", functools.partial(clone, dataset, row, supervised=ways[way]))
                    for way in ways
                }
                for way, futures in jobs.items():
                    scores = [future.result() for future in futures]
                    share = statistics.median(scores) / shown
                    missed |= way == "GAN-BC" and share < MARKS[row]
                    print(
                        f"{row}, {way}: {share:.0%} of {shown:.0f}, median of {[round(s) for s in scores]}",
                        flush=True,
                    )
            else:
                dataset, shown = demonstrations(folder, LANDER, noise=0.72)
                ways = {"from scratch": None, f"from a clone of a pilot with {shown:.0f}": dataset}
                jobs = {
                    way: by_seed(f"climb-{bool(ways[way])}", functools.partial(climb, ways[way]))
                    for way in ways
                }
                medians = []
                for way, futures in jobs.items():
                    steps, greedy = zip(*(future.result() for future in futures), strict=True)
                    medians.append(statistics.median(steps))
                    print(
                        f"PPO {way}: {medians[-1]:,} steps, median of {steps}; greedy scores {greedy}",
                        flush=True,
                    )
                missed |= not medians[1] < medians[0] / 2
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
