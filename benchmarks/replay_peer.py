"""cpprb's side of `replay.py`: for each line of input, it prints the seconds of some passes."""

import sys
import timeit

import cpprb
import numpy as np


def main(slots, width, added, batch, passes):
    rng, seen = np.random.default_rng(0), {"shape": width}
    fields = {"obs": seen, "act": {"dtype": np.int64}, "rew": {}, "next_obs": seen, "done": {}}
    buffer = cpprb.PrioritizedReplayBuffer(slots, fields, alpha=0.6)
    errors = rng.exponential(size=(passes, batch)).astype(np.float32) + 1e-3

    def rows(count):
        return {
            name: rng.random((count, field.get("shape", 1)), np.float32) for name, field in fields.items()
        }

    def all_passes():
        for each in errors:
            buffer.add(**segment)
            buffer.update_priorities(buffer.sample(batch, beta=0.4)["indexes"], each)

    filling, segment = rows(10_000), rows(added)
    for _ in range(slots // 10_000):
        buffer.add(**filling)
    for _ in sys.stdin:
        print(timeit.timeit(all_passes, number=1), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
