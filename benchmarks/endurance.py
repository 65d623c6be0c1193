"""With a million transitions in a full replay: what checkpoints cost, and whether memory grows."""

import argparse
import contextlib
import statistics
import sys
import time

import psutil
from scaling import steady

FULL, INTERVAL = 1_000_000, 60
FLAGS = f"ddqn --env LunarLander-v3 --prioritised --capacity {FULL} --warmup {FULL} --envs 32 --actors 1"
# Box2D leaks at each reset, so memory is watched on CartPole. It is quick to fill replay, and then dawdles.
DAWDLING = (
    FLAGS.replace("LunarLander-v3", "sleepers:Dawdler") + " --updates-per-step 1/32 --hidden 64 --no-compile"
)
COST_MARK, GROWTH_MARK = 0.03, 0.05


def wait_until_full(job):
    while job.lines()[-1]["steps"] < FULL * 1.01:
        if not job.advance():
            sys.exit(job.log())


def cost():
    with steady(FLAGS) as job:
        wait_until_full(job)
        time.sleep(3 * INTERVAL)
        lines = job.lines()
    seconds = list(
        dict.fromkeys(
            line["checkpoint_duration_seconds"] for line in lines if "checkpoint_duration_seconds" in line
        )
    )
    rate = statistics.median(line["steps_per_second"] for line in lines[-100:])
    each = ", ".join(f"{one:.2f}" for one in seconds)
    print(f"At {rate:,.0f} steps/s, checkpoints held up the learner for {each} s.")
    print(f"The longest is {max(seconds) / INTERVAL:.2%} of the time between two.")
    return max(seconds) < COST_MARK * INTERVAL


def sizes(job):
    """Each process's own memory in MB, and the part of the object store that has ever been used."""
    found = {}
    for process in [job.driver, *job.driver.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            name = "driver" if process == job.driver else process.name().partition(".")[0]
            maps = process.memory_maps()
            found[f"{name} {process.pid}"] = sum(each.anonymous for each in maps) / 1e6
            store = sum(each.pss for each in maps if "plasma" in each.path) / 1e6
            found["object store"] = found.get("object store", 0) + store
    return found


def memory(minutes=30):
    """Each end is the median over two minutes, since memory comes and goes with every checkpoint."""
    with steady(DAWDLING) as job:
        wait_until_full(job)
        time.sleep(2 * INTERVAL)
        start, samples = job.lines()[-1], []
        for _ in range(minutes * 6):
            samples.append(sizes(job))
            time.sleep(10)
        print(f"{job.lines()[-1]['steps'] - start['steps']:,} steps in {minutes} minutes")
    worst = 0
    for name in sorted(set.intersection(*map(set, samples))):
        first, last = (statistics.median(each[name] for each in end) for end in (samples[:12], samples[-12:]))
        worst = max(worst, last / first - 1)
        print(f"{name}: {first:,.1f} MB to {last:,.1f} MB, {last / first - 1:+.1%}")
    return worst < GROWTH_MARK


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["cost", "memory"], help="cost, memory")
    sys.exit(not all([{"cost": cost, "memory": memory}[name]() for name in parser.parse_args().parts]))  # noqa: C419
