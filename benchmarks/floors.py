"""The steps a second of a workload, if all cores did nothing but step environments and multiply matrices.

The products and convolutions are those of two real rounds. Each is timed alone, on one thread, with warm
caches, by the fastest of torch's kernels for it.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
import os
import sys
import tempfile
import time
import timeit

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from workloads import WORKLOADS

import callboard
from callboard.actors import sources

aten = torch.ops.aten


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts, self.examples = collections.Counter(), {}

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is aten.linear.default:  # As acting calls it.
            self.count(aten.mm.default, (args[0], args[1].t()))
        elif operation in (aten.mm.default, aten.addmm.default):
            self.count(aten.mm.default, args[-2:])
        elif operation in (aten.conv2d.default, aten.convolution.default, aten.convolution_backward.default):
            self.count(operation, args)
        return operation(*args, **kwargs or {})

    def count(self, operation, args):
        key = (
            operation,
            repr([(each.shape, each.stride()) if torch.is_tensor(each) else each for each in args]),
        )
        self.counts[key] += 1
        self.examples[key] = args

    @torch.no_grad()
    def seconds(self, is_mixed):
        total = 0
        for key, args in self.examples.items():
            kernels = [functools.partial(key[0], *args)]
            for dtype in [torch.float32, *[torch.bfloat16] * is_mixed] * (key[0] is aten.mm.default):
                left, right = args[0].to(dtype).contiguous(), args[1].t().to(dtype)
                kernels += [
                    functools.partial(torch.mm, left, right.t()),
                    functools.partial(torch.ops.mkldnn._linear_pointwise, left, right, None, "none", [], ""),
                ]
            total += self.counts[key] * min(min(timeit.repeat(each, number=1, repeat=10)) for each in kernels)
        return total


def step_seconds(work):
    source = sources.find(sources.Environment(env=work.env))
    width = min(work.envs, 64) if source.make_vector and work.envs > 1 else 0
    with contextlib.closing(source.make_vector(width) if width else source.make()) as env:
        env.reset(seed=0)
        actions = itertools.cycle([env.action_space.sample() for _ in range(200)])
        start = time.process_time()
        steps = 0
        while steps % 10 or time.process_time() - start < 1:
            _, _, terminated, truncated, _ = env.step(next(actions))
            steps += 1
            if not width and (terminated or truncated):
                env.reset()
    return (time.process_time() - start) / steps / max(width, 1)


def floor(work):
    torch.set_num_threads(1)
    settings = dataclasses.asdict(work) | ({"warmup": 0} if work.algorithm == "ddqn" else {})
    settings |= {"steps": 2 * work.envs * getattr(work, "rollout_steps", 100), "compile": False}
    with Products() as products, tempfile.TemporaryDirectory() as out:
        run = callboard.train(work.algorithm, **settings, actors=0, device="cpu", out=out, quiet=True)
    multiplying = products.seconds(run.summary["precision"] == "mixed") / run.summary["steps"]
    return len(os.sched_getaffinity(0)) / (step_seconds(work) + multiplying)


if __name__ == "__main__":
    print(floor(WORKLOADS[sys.argv[1]].work))
