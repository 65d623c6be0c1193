"""Time each algorithm's update on a GPU: in plain torch, compiled, and as a graph. Then time whole runs.

It needs no Ray. The three ways take turns. Callboard's times include loading each batch, and a wait for the
device after every 200 updates.
"""

import argparse
import functools
import statistics
import sys
import time

import numpy as np
import plain
import torch
from gymnasium.spaces import Box, Discrete
from speed import time_callboard
from torch.utils import _pytree as pytree
from workloads import HEADLINE

from callboard import DDQN, GANBC, PPO, REINFORCE
from callboard.core.experiment import Task
from callboard.core.spaces import Spaces
from callboard.learner import cuda

UPDATES, TURNS = 200, 5
CHEETAH, FRAMES = (Box(-9, 9, (17,)), Box(-1, 1, (6,))), Box(0, 255, (4, 84, 84), np.uint8)
CARTPOLE = Box(-9, 9, (4,)), Discrete(2)
ROWS = {  # The algorithm, its spaces, the same update in plain torch, and the mark.
    "cartpole": (PPO(minibatch_size=1024), CARTPOLE, (plain.policy_gradient, (4,), 2, True, 1024), 8),
    "cheetah": (PPO(minibatch_size=64), CHEETAH, (plain.policy_gradient, (17,), 6, False, 64), 8),
    "lander": (DDQN(), (Box(-9, 9, (8,)), Discrete(4)), (plain.double_dqn, 8, 4, 128), 8),
    "reinforce": (REINFORCE(), CARTPOLE, (plain.policy_gradient, (4,), 2, True, 256, False), 8),
    "gan-bc": (GANBC(), CHEETAH, (plain.gan, 17, 6, 256), 8),
    "pong": (
        PPO(minibatch_size=256, hidden=(), shared=True),
        (FRAMES, Discrete(6)),
        (plain.policy_gradient, FRAMES.shape, 6, True, 256),
        2,
    ),
}


def ways(name):
    """Three functions that each make `UPDATES` updates."""
    algorithm, spaces, (make, *sizes), _ = ROWS[name]
    precision = algorithm.defaults.get("precision", "mixed" if spaces[0] is FRAMES else "float32")
    task = Task(Spaces.describe(*spaces), 1, 0, 64, 1, False, 64, 1, compile=True, precision=precision)
    with torch.device("cuda"):
        update = make(*sizes)
    with cuda.repeatable(precision):
        engine = algorithm.learner(task, "cuda").engine
    if not engine.compilation.compiled:
        sys.exit(engine.compilation.obstacle)
    leaves = [leaf.expand(UPDATES, *leaf.shape).contiguous() for leaf in engine._example]
    leaves[0].random_(256 if spaces[0] is FRAMES else 3)
    batches = pytree.tree_unflatten(leaves, engine._batch_tree)

    def ours(way):
        engine._updates = way
        with cuda.repeatable(precision):
            engine.run(batches, dict.fromkeys(engine._scheduled, 1e-5))
            engine.finish_round()

    def theirs():
        with torch.backends.cudnn.flags(True, benchmark=True):
            for _ in range(UPDATES):
                update()
        torch.cuda.synchronize()

    return theirs, functools.partial(ours, engine._one_by_one), functools.partial(ours, engine._updates)


def rate(way):
    start = time.perf_counter()
    way()
    return UPDATES / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", nargs="*", default=list(ROWS), choices=ROWS)
    parser.add_argument("--runs", nargs="*", default=list(HEADLINE), choices=HEADLINE)
    options, missed = parser.parse_args(), False
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print(f"| updates a second | eager | compiled | graph | × eager | range | mark |\n|{' --- |' * 7}")
    for name in options.updates:
        three = ways(name)
        _, *turns = ([rate(way) for way in three] for _ in range(1 + TURNS))
        medians, ratios = map(statistics.median, zip(*turns, strict=True)), [c / a for a, _, c in turns]
        ratio, mark = statistics.median(ratios), ROWS[name][-1]
        missed |= ratio < mark
        figures = " | ".join(f"{each:,.0f}" for each in medians)
        print(
            f"| `{name}` | {figures} | {ratio:.1f} | {min(ratios):.1f} to {max(ratios):.1f} | {mark} |",
            flush=True,
        )
    print(
        f"\n| whole run, `--actors 0` | steps a second | the learner's share of the time |\n|{' --- |' * 3}"
    )
    for name in options.runs:
        timing = time_callboard(HEADLINE[name], "--actors=0 --device=cuda --compile")
        print(f"| `{name}` | {timing.rate:,.0f} | {timing.learner_share:.0%} |", flush=True)
    return missed


if __name__ == "__main__":
    sys.exit(main())
