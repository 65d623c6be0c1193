"""Kill a run's processes at random moments, and check that it ends with the weights of a calm run."""

import argparse
import collections
import contextlib
import json
import os
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path

import psutil

PATIENCE = 180  # Seconds without progress that count as a hang.
RUNS = {
    "ppo": "ppo --env HalfCheetah-v5 --envs 6 --rollout-steps 64 --epochs 4 --steps 1e5 --eval-every 3e4",
    "ddqn": "ddqn --env Acrobot-v1 --envs 5 --hidden 32 --prioritised --shards 2 --capacity 5000 "
    "--steps 3e4 --no-compile",
    "reinforce": "reinforce --env CartPole-v1 --envs 7 --tile 2 --steps 8e4 --no-compile",
    "gan-bc": "gan-bc --env Pendulum-v1 --dataset data.npz --hidden 64 64 --updates 15000 --eval-episodes 4",
}
VICTIMS = ("Actor", "Buffer", "Learner", "driver")
MOMENTS = ("any time", "any time", "a checkpoint", "recovery")


def find(root, role):
    """The Ray workers below the process `root` that play `role`."""
    found = []
    with contextlib.suppress(psutil.Error):
        for process in root.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                title = " ".join(process.cmdline())
                found += [process] * (title.startswith("ray::") and role in title.partition(".")[0])
    return found


class Job:
    """One `train --resume` command, which is repeated as a job scheduler would repeat it."""

    def __init__(self, folder, flags, prefix=()):
        self.folder, self.out = folder, folder / "run"
        self.command = [
            *prefix,
            sys.executable,
            "-m",
            "callboard",
            "train",
            *flags.split(),
            "--out=run",
            "--resume",
        ]
        self.start()

    def start(self):
        with (self.folder / "log").open("a") as log:
            self.driver = psutil.Popen(self.command, cwd=self.folder, stdout=log, stderr=log)

    def log(self):
        return (self.folder / "log").read_text()

    def lines(self):
        with contextlib.suppress(FileNotFoundError):
            return [json.loads(line) for line in (self.out / "metrics.jsonl").read_text().split("\n")[:-1]]
        return []

    def until(self, condition, pause=0.05):
        """The condition's value once it holds, or None if the run ends first."""
        deadline = time.monotonic() + PATIENCE
        while self.driver.poll() is None:
            if value := condition():
                return value
            if time.monotonic() > deadline:
                self.kill()
                raise TimeoutError(f"The run hangs:\n{self.log()}")
            time.sleep(pause)
        return None

    def advance(self):
        """Wait until the run gets further than it is now."""

        def progress():
            return max((line["steps"] + line["updates"] for line in self.lines()), default=0)

        before = progress()
        return self.until(lambda: progress() > before)

    def is_writing(self):
        with contextlib.suppress(FileNotFoundError):
            return any(name.startswith(".partial") for name in os.listdir(self.out / "checkpoints"))  # noqa: PTH208

    def kill(self):
        """The driver, and then whatever its private cluster has left behind."""
        children = self.driver.children(recursive=True)
        folders = [
            Path(word.partition("=")[2])
            for each in children
            for word in _words(each)
            if word.startswith("--temp_dir=")
        ]
        self.driver.kill()
        self.driver.wait()
        for child in children:
            with contextlib.suppress(psutil.Error):
                child.kill()
        for folder in folders:
            if folder.name.startswith("ray-"):
                shutil.rmtree(folder, ignore_errors=True)

    def finish(self):
        while self.advance():
            pass
        if self.driver.wait():
            raise RuntimeError(f"The run failed:\n{self.log()}")
        return json.loads((self.out / "summary.json").read_text())


def _words(process):
    with contextlib.suppress(psutil.Error):
        return process.cmdline()
    return []


def strike(job, victim, moment, rng):
    """Whether the run was still there to be struck."""
    if moment == "recovery":
        time.sleep(rng.uniform(0.2, 5))
    elif not job.advance():
        return False
    targets = job.until(lambda: [job.driver] if victim == "driver" else find(job.driver, victim))
    if moment == "a checkpoint":
        targets = job.until(job.is_writing, pause=0.0002) and targets
    elif moment == "any time":
        time.sleep(rng.uniform(0, 0.5))
    if not targets or job.driver.poll() is not None:
        return False
    if victim == "driver":
        job.kill()
        job.start()
        return True
    try:
        rng.choice(targets).kill()
    except psutil.NoSuchProcess:
        return strike(job, victim, moment, rng)
    return True


def verdict(summary):
    keys = "weights_sha256", "steps", "updates", "exact", "best_evaluation"
    return {key: summary[key] for key in keys}


def calm(folder, flags):
    summary = Job(folder, f"{flags} --actors 0 --device cpu").finish()
    shutil.rmtree(folder / "run")
    return verdict(summary)


def campaign(folder, flags, blows, rng, expected=None):
    """The blows that were struck. Raises unless the run ends as a calm one does."""
    expected = expected or calm(folder, flags)
    job = Job(folder, f"{flags} --actors 2 --device cpu --checkpoint-seconds 0.5")
    struck = [blow for blow in blows if strike(job, *blow, rng)]
    summary, series = job.finish(), [line["steps"] + line["updates"] for line in job.lines()]
    if verdict(summary) != expected or not summary["exact"] or series != sorted(set(series)):
        raise RuntimeError(f"Expected {expected}, and got {summary} with {series}:\n{job.log()}")
    shutil.rmtree(job.out)
    return struck


def main():
    import numpy as np

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithms", nargs="*", default=list(RUNS), help=", ".join(RUNS))
    parser.add_argument("--faults", type=int, default=26, help="for each algorithm")
    parser.add_argument("--seed", type=int, default=0)
    options, total = parser.parse_args(), collections.Counter()
    for name in options.algorithms:
        rng = random.Random(f"{name} {options.seed}")
        left = options.faults
        flags = RUNS[name].replace(" ", " --compile ", 1)
        with tempfile.TemporaryDirectory() as scratch:
            folder, seen = Path(scratch), np.random.default_rng(0).uniform(-1, 1, (5000, 3))
            np.savez(folder / "data.npz", observations=seen, actions=seen[:, :1] - seen[:, 2:])
            expected = calm(folder, flags)
            while left:
                blows = [(rng.choice(VICTIMS), rng.choice(MOMENTS)) for _ in range(min(left, 13))]
                struck = campaign(folder, flags, blows, rng, expected)
                left -= len(struck)
                total.update(word for blow in struck for word in (*blow, "all"))
                print(f"{name}: {len(struck)} faults, and the calm run's weights", flush=True)
    print(dict(total))


if __name__ == "__main__":
    main()
