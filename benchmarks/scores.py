"""Train with the shipped presets, and compare the final policies' scores with their marks.

    python benchmarks/scores.py                                   # everything
    python benchmarks/scores.py ppo:Acrobot-v1 --seeds 1 2 3      # one row, other seeds
    python benchmarks/scores.py ppo:Hopper-v5 --flags="--lag 0"   # beside other settings

It can be stopped at any time, and the same command goes on from the runs' checkpoints.
Runs use `--actors 0`, one on each core. The weights are the same with any number of actors.
"""

import argparse
import json
import os
import re
import shlex
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import h5py
import numpy as np
from scipy import stats

LANDER, SEEDS = "LunarLanderContinuous-v3", [101, 102, 103]
PILOT = Path(__file__).parents[1] / "examples/pilot.py"
MARKS = {  # Returns, or for GAN-BC percentages of the demonstrator's.
    "ppo:ALE/Pong-v5": 15,
    "ppo:HalfCheetah-v5": 5000,
    "ppo:Hopper-v5": 2400,
    "ppo:LunarLander-v3": 240,
    "ppo:CartPole-v1": 475,
    "ppo:Acrobot-v1": -90,
    "ppo:Pendulum-v1": -200,
    "ddqn:CartPole-v1": 475,
    "ddqn:Acrobot-v1": -90,
    "ddqn:LunarLander-v3": 240,
    "reinforce:CartPole-v1": 475,
    f"gan-bc:{LANDER}": 95,
    "gan-bc:Hopper-v5": 85,
    "gan-bc:HalfCheetah-v5": 85,
}


def python(*arguments):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stdout


def callboard(*arguments):
    return python("-m", "callboard", *arguments)


def remembered(file, job):
    """The result of `job`, which runs once, whoever asks."""
    with filelock.FileLock(f"{file}.lock"):
        if not file.exists():
            (partial := Path(f"{file}.partial")).write_text(json.dumps(job()))
            partial.replace(file)
    return json.loads(file.read_text())


def run_folder(folder, row, seed, flags=""):
    return folder / re.sub(r"[^\w.]+", "-", f"{row} {flags} {seed}")


def demonstrations(folder, env):
    """50 episodes of the lander's heuristic, or 100 of our PPO, and their mean return."""
    dataset = folder / (f"{env}.hdf5" if env == LANDER else env)

    def make():
        if env == LANDER:
            dataset.unlink(missing_ok=True)
            python(PILOT, dataset)
            with h5py.File(dataset) as file:
                return float(file["rewards"][:].sum()) / 50
        score(folder, f"ppo:{env}", SEEDS[0])
        if not dataset.exists():
            run = run_folder(folder, f"ppo:{env}", SEEDS[0])
            callboard("record", run, f"--out={dataset}", "--episodes=100", "--seed=1", "--actors=0")
        with h5py.File(dataset / "data/main_data.hdf5") as file:
            return statistics.fmean(episode["rewards"][:].sum() for episode in file.values())

    return dataset, remembered(folder / f"{env}.json", make)


def score(folder, row, seed, flags="", episodes=20):
    algorithm, _, env = row.partition(":")
    run = run_folder(folder, row, seed, flags)

    def job():
        words, unit = [f"--env={env}", f"--seed={seed}", *shlex.split(flags)], 1
        if algorithm == "gan-bc":
            dataset, shown = demonstrations(folder, env)
            words, unit = [*words, f"--dataset={dataset}", "--eval-every=0"], shown / 100
        callboard("train", algorithm, *words, f"--out={run}", "--resume", "--actors=0", "--threads=1")
        return json.loads(callboard("eval", run, f"--episodes={episodes}", "--json"))["mean_return"] / unit

    return remembered(Path(f"{run}.json"), job)


def on_the_way(run):
    """The training return, averaged over the run's steps. It shows a slower start, which a score hides."""
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    curve = [(line["steps"], line["episode_return"]) for line in lines if "episode_return" in line]
    steps, returns = zip(*curve, strict=True)
    return np.interp(np.linspace(0, steps[-1], 1000), steps, returns).mean()


def difference(ours, theirs):
    """Of the means, with Welch's 95% interval."""
    gap = statistics.fmean(ours) - statistics.fmean(theirs)
    low, high = stats.ttest_ind(ours, theirs, equal_var=False).confidence_interval()
    return f"{gap:+,.2f} ({low:+,.2f} to {high:+,.2f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", default=list(MARKS), metavar="ALGORITHM:ENV")
    parser.add_argument("--seeds", nargs="+", type=int, help="default: three, or for Atari one")
    parser.add_argument("--flags", action="append", default=[], help="for further runs, to compare")
    parser.add_argument("--folder", type=Path, default="build/scores", help="keeps runs and results")
    parser.add_argument("--processes", type=int, default=len(os.sched_getaffinity(0)))
    options, missed = parser.parse_args(), False
    options.folder.mkdir(parents=True, exist_ok=True)

    def seeds(row):
        return options.seeds or SEEDS[: 1 if "ALE/" in row else None]

    def submit(row, flags):
        return [pool.submit(score, options.folder, row, seed, flags) for seed in seeds(row)]

    def ways(row, flags):
        return [on_the_way(run_folder(options.folder, row, seed, flags)) for seed in seeds(row)]

    pool = ThreadPoolExecutor(options.processes)
    jobs = {(row, flags): submit(row, flags) for row in options.rows for flags in ["", *options.flags]}
    try:
        for (row, flags), futures in jobs.items():
            scores, mark = [future.result() for future in futures], MARKS.get(row)
            median, verdict = statistics.median(scores), ""
            if flags:
                plain = [future.result() for future in jobs[row, ""]]
                verdict = f"; without the flags, the mean changes by {difference(plain, scores)}"
                if not row.startswith("gan-bc"):
                    verdict += f", and on the way by {difference(ways(row, ''), ways(row, flags))}"
            elif mark is not None:
                missed |= median < mark
                verdict = f"; mark {mark} {'reached' if median >= mark else 'MISSED'}"
            print(f"{row} {flags}: {median:.1f} of {[round(s, 1) for s in scores]}{verdict}", flush=True)
    finally:
        pool.shutdown(cancel_futures=True)
    return missed


if __name__ == "__main__":
    sys.exit(main())
