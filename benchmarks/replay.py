"""Time one replay shard beside cpprb, and measure the memory of stacked frames.

One pass adds 64 transitions, samples 512 by priority and sends 512 priorities back, on a full buffer.
"""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
from gymnasium import spaces

from callboard.core.experiment import Task
from callboard.core.messages import Priorities, Segment
from callboard.core.spaces import Spaces
from callboard.core.specs import ReplaySpec
from callboard.replay.shard import ReplayShard

ENVS, STEPS, BATCH, WIDTH = 8, 8, 512, 8
PASSES, TURNS = 2_000, 5
SPEED_MARK, BYTES_MARK = 3, 7_500
rng = np.random.default_rng(0)


class Ours:
    def __init__(self, slots, space, stack_axis=None):
        task = Task(
            Spaces.describe(space, spaces.Discrete(4)), 1, 0, ENVS, 0, False, ENVS, 1, False, (stack_axis,)
        )
        work = {"batch_size": BATCH, "updates_per_step": 1 / (ENVS * STEPS), "priority_exponent": 0.6}
        self.shard = ReplayShard(
            ReplaySpec(steps=STEPS, capacity=slots, warmup=slots, gamma=0.99, **work), task, 0
        )
        self.priorities = []

    def add(self, segment):
        return self.shard.settle(segment, self.priorities)

    def one_pass(self, segment, errors):
        batch, _ = self.shard.take([self.add(segment)])
        assert len((batch.probabilities.min() / batch.probabilities) ** 0.4) == BATCH
        self.priorities = [Priorities(batch.ids, errors)]


def segment_of(observations, ends=False):
    shape = len(observations) - 1, ENVS
    zeros, terminated = np.zeros(shape), np.zeros(shape, bool)
    terminated[-1] = ends
    actions, finals = np.zeros((*shape, 1), np.int64), observations[0, :0]
    columns = actions, zeros, zeros, terminated, zeros > 0, zeros == 0
    return Segment(0, list(range(ENVS)), np.ones(ENVS, bool), [observations], *columns, [finals])


def rates(slots):
    """The median samples a second of Callboard and of cpprb, which take turns."""
    ours = Ours(slots, spaces.Box(-9, 9, (WIDTH,)))
    filling, segment = (segment_of(rng.random((n + 1, ENVS, WIDTH), np.float32)) for n in (1_000, STEPS))
    errors = rng.exponential(size=(PASSES, BATCH)).astype(np.float32) + 1e-3
    for _ in range(slots // filling.valid.size):
        ours.add(filling)

    def turn(peer):
        print(file=peer.stdin, flush=True)
        theirs, start = float(peer.stdout.readline()), time.perf_counter()
        for each in errors:
            ours.one_pass(segment, each)
        return time.perf_counter() - start, theirs

    sizes = map(str, (slots, WIDTH, ENVS * STEPS, BATCH, PASSES))
    command = [os.environ["OLDER_PYTHON"], Path(__file__).with_name("replay_peer.py"), *sizes]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:
        turns = [turn(peer) for _ in range(TURNS)]
    return [PASSES * BATCH / statistics.median(side) for side in zip(*turns, strict=True)]


def bytes_per_transition(slots=100_000, episode=200):
    """The growth of this process, once a buffer of four 84×84 frames has wrapped round."""
    frames = rng.integers(256, size=(episode, ENVS, 84, 84), dtype=np.uint8)
    stacks = frames[np.maximum(np.arange(episode)[:, None] + np.arange(-3, 1), 0)].swapaxes(1, 2)
    segment = segment_of(np.concatenate([stacks, stacks[:1]]), ends=True)
    before = psutil.Process().memory_info().rss
    ours = Ours(slots, spaces.Box(0, 255, (4, 84, 84), np.uint8), stack_axis=0)
    for _ in range(2 * slots // segment.valid.size):
        ours.add(segment)
    return (psutil.Process().memory_info().rss - before) / slots


def main():
    print(f"| slots | Callboard, samples/s | cpprb | ratio |\n|{' --- |' * 4}")
    ratios = []
    for slots in (1_000_000, 10_000_000):
        ours, theirs = rates(slots)
        ratios.append(ours / theirs)
        print(f"| {slots:,} | {ours:,.0f} | {theirs:,.0f} | {ours / theirs:.2f} |", flush=True)
    size = bytes_per_transition()
    reached = ratios[0] >= SPEED_MARK and size <= BYTES_MARK
    print(f"\nStacked frames take {size:,.0f} bytes a transition.")
    print(f"The marks of {SPEED_MARK}x and {BYTES_MARK:,} bytes are {'reached' if reached else 'MISSED'}.")
    return not reached


if __name__ == "__main__":
    sys.exit(main())
