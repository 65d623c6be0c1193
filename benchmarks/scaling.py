"""How a run scales with its actors, what free pacing gains, and what each actor costs the shared parts."""

import argparse
import contextlib
import functools
import os
import re
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from faults import Job, find

MARK = 0.9


@contextlib.contextmanager
def steady(flags):
    """A run whose actors have all joined, and got their lanes."""

    def is_steady():
        return sum(line["live_actors"] >= actors for line in job.lines()) > 2

    actors = int(re.search(r"--actors (\d+)", flags)[1])
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copy(Path(__file__).with_name("sleepers.py"), scratch)
        job = Job(Path(scratch), f"{flags} --steps 1e8 --device cpu")
        try:
            if not job.until(is_steady, pause=0.5):
                sys.exit(job.log())
            yield job
        finally:
            job.driver.terminate()
            job.driver.wait()


def rate(flags, seconds=15):
    with steady(flags) as job:
        first = job.lines()[-1]
        job.until(lambda: job.lines()[-1]["seconds"] >= first["seconds"] + seconds, pause=1)
        last = job.lines()[-1]
    return (last["steps"] - first["steps"]) / (last["seconds"] - first["seconds"])


def actors():
    """The more environments an actor has, the less its network's call weighs beside their steps."""
    one = rate("ppo --env sleepers:Sleeper --rollout-steps 8 --no-compile --actors 1", seconds=5)
    print(f"1 actor: {one:,.0f} steps/s")
    for envs, steps in ((32, 64), (256, 16)):
        many = rate(f"ppo --env sleepers:Sleeper --envs {envs} --rollout-steps {steps} --compile --actors 16")
        print(f"16 actors, {envs} environments: {many:,.0f}, or {many / one / 16:.1%} of 16 times that")
    return many >= MARK * 16 * one


def pacing():
    for algorithm in ("ppo --rollout-steps 32 --epochs 2", "ddqn --hidden 64 64 --warmup 0", "reinforce"):
        flags = f"{algorithm} --env sleepers:Uneven --envs 8 --actors 8 --no-compile"
        flags += " --wrappers DiscretizeAction(bins=5)" * algorithm.startswith("ddqn")
        lockstep, free = rate(flags, 25), rate(f"{flags} --pacing free", 25)
        print(
            f"{algorithm}: lockstep {lockstep:,.0f} steps/s, free {free:,.0f}, or {free / lockstep:.2f}x",
            flush=True,
        )
    return True


def costs():
    """CPU time by process, with four environments and 32 steps for each actor and round.

    The actors get the last core and all else the first, as if they were on nodes of their own.
    """
    first, *_, last = sorted(os.sched_getaffinity(0))
    per_round = {}
    for count in (2, 16):
        flags = f"ppo --env sleepers:Sleeper --env-kwargs seconds=0.001 --envs {4 * count} --rollout-steps 32"
        with steady(f"{flags} --epochs 1 --no-compile --actors {count}") as job:
            below = job.driver.children(recursive=True)
            parts = {
                "driver": [job.driver],
                "buffer": find(job.driver, "Buffer"),
                "Ray's own": [each for each in below if each.name() in ("raylet", "gcs_server")],
            }
            marks, away = [], [*find(job.driver, "Actor"), *find(job.driver, "Learner")]
            for process in [job.driver, *below]:
                for thread in process.threads():
                    os.sched_setaffinity(thread.id, [last if process in away else first])
            for seconds in (0, 15):
                time.sleep(seconds)
                job.advance()
                spent = {
                    name: sum(sum(each.cpu_times()[:2]) for each in some) for name, some in parts.items()
                }
                marks.append((job.lines()[-1]["steps"] / (128 * count), spent))
        (start, before), (end, after) = marks
        per_round[count] = {name: 1000 * (after[name] - before[name]) / (end - start) for name in parts}
    for name in parts:
        few, many = per_round[2][name], per_round[16][name]
        print(f"{name}: {few:.1f} ms a round with 2 actors, {many:.1f} with 16: {(many - few) / 14:.2f} each")
    return True


def broadcast():
    """Putting a version costs the driver once, and reading it costs each actor."""
    import ray

    from callboard.core import wire
    from callboard.core.messages import Weights
    from callboard.runtime.cluster import embedded

    def milliseconds(job):
        starts = [time.perf_counter(), *(job() is None or time.perf_counter() for _ in range(50))]
        return 1000 * statistics.median(np.diff(starts))

    with embedded(cpus=1):
        for name, parameters in (("64×64", 5_700), ("the Nature CNN", 1_690_000)):
            frame = wire.encode(Weights(0, {"all": np.zeros(parameters, np.float32)}))
            put = functools.partial(ray.put, frame)
            read = milliseconds(lambda shared=put(): wire.decode(ray.get(shared), Weights))  # noqa: B008
            print(f"{name}, {frame.size / 1e6:.2f} MB: put {milliseconds(put):.2f} ms, read {read:.2f} ms")
    return True


if __name__ == "__main__":
    parts = {part.__name__: part for part in (actors, pacing, costs, broadcast)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    sys.exit(not all([parts[name]() for name in parser.parse_args().parts]))  # noqa: C419
