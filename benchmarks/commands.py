"""The time to the first update, and that of the other commands, from a shell and from Python."""

import functools
import itertools
import os
import statistics
import sys
import tempfile
import time
import timeit
from pathlib import Path

import scores
from faults import Job
from speed import time_peer
from workloads import HEADLINE

import callboard

RAY_MARK, LOCAL_MARK, TURNS = 6, 1.2, 3


def first_update(flags):
    with tempfile.TemporaryDirectory() as folder:
        start, job = time.time(), Job(Path(folder), f"{HEADLINE['cartpole'].flags()} --device cpu {flags}")
        job.until(lambda: any(line["updates"] for line in job.lines()))
        seconds = time.time() - start
        job.driver.terminate()
        job.driver.wait()
    return seconds


def start_up():
    ways = {
        "on Ray": lambda: first_update("--steps 1e7"),
        "--actors 0": lambda: first_update("--steps 1e7 --actors 0"),
        "Stable-Baselines3": lambda: time_peer("Stable-Baselines3", "cartpole", {"threads": 1}, 0).start_up,
    }
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(XDG_CACHE_HOME=cache, TORCHINDUCTOR_CACHE_DIR=cache)
        print(f"First update on Ray, with cold caches: {ways['on Ray']():.1f} s")
        turns = zip(*([way() for way in ways.values()] for _ in range(TURNS)), strict=True)
        seconds = dict(zip(ways, map(sorted, turns), strict=True))
    print(*(f"{name}: {[round(each, 2) for each in some]} s" for name, some in seconds.items()), sep="\n")
    on_ray, local, peer = map(statistics.median, seconds.values())
    return on_ray <= RAY_MARK and local <= LOCAL_MARK * peer


def commands():
    numbers, local = itertools.count(), {"actors": 0, "quiet": True}
    for run, env, hidden in (("small", "CartPole-v1", 64), ("large", "HalfCheetah-v5", 1024)):
        callboard.train("ppo", env, steps=1, epochs=1, hidden=[hidden] * 2, out=run, device="cpu", **local)
    jobs = [
        *(("eval", run, {"episodes": count}) for run, count in (("small", 20), ("large", 100))),
        *(
            ("record", run, {"episodes": count, "actors": 0})
            for run, count in (("small", 20), ("large", 100))
        ),
        *((name, run, {}) for name in ("export", "resume", "status") for run in ("small", "large")),
    ]
    print(f"\n| command | shell | Python |\n|{' --- |' * 3}")
    for words in (["--help"], ["train", "ppo", "--help"]):
        seconds = timeit.timeit(functools.partial(scores.callboard, *words), number=1)
        print(f"| `{' '.join(words)}` | {seconds:.2f} s | |")
    for name, run, settings in jobs:
        seconds = []
        for is_shell in (True, False):
            number = next(numbers)
            own = settings | {
                "record": {"out": f"set{number}"},
                "export": {"onnx": f"{number}.onnx"},
                "resume": {"steps": callboard.status(run).progress + 1, "actors": 0, "device": "cpu"},
            }.get(name, {})
            start = time.perf_counter()
            if is_shell:
                scores.callboard(name, run, *(f"--{key}={value}" for key, value in own.items()))
            else:
                getattr(callboard, "evaluate" if name == "eval" else name)(run, **own)
            seconds.append(f"{time.perf_counter() - start:.2f} s")
        print(f"| `{name}`, {run} | {' | '.join(seconds)} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        commands()
        sys.exit(not start_up())
