"""The steps a second of a workload, if all cores did nothing but step environments and multiply matrices.

The products and convolutions are those of a real round. Each is timed with warm caches, by the fastest of
torch's kernels for it. All cores do that at once, since they may share their hardware.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
import multiprocessing
import os
import statistics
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
    def fastest(self, is_mixed):
        """For each product, its count and its fastest kernel."""
        for key, args in self.examples.items():
            kernels = [functools.partial(key[0], *args)]
            for dtype in [torch.float32, *[torch.bfloat16] * is_mixed] * (key[0] is aten.mm.default):
                left, right = args[0].to(dtype).contiguous(), args[1].t().to(dtype)
                kernels += [
                    functools.partial(torch.mm, left, right.t()),
                    functools.partial(torch.ops.mkldnn._linear_pointwise, left, right, None, "none", [], ""),
                ]
            yield (
                self.counts[key],
                min(kernels, key=lambda each: min(timeit.repeat(each, number=1, repeat=3))),
            )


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


def one_core(work, together, rates):
    torch.set_num_threads(1)
    settings = dataclasses.asdict(work) | ({"warmup": 0} if work.algorithm == "ddqn" else {})
    settings |= {"steps": work.envs * getattr(work, "rollout_steps", 100), "compile": False, "threads": 1}
    with Products() as products, tempfile.TemporaryDirectory() as out:
        run = callboard.train(work.algorithm, **settings, actors=0, device="cpu", out=out, quiet=True)
    kernels = list(products.fastest(run.summary["precision"] == "mixed"))
    together.wait()
    start, seconds = time.monotonic(), []
    with torch.no_grad():
        while time.monotonic() - start < 2:
            seconds.append(sum(n * min(timeit.repeat(each, number=1, repeat=2)) for n, each in kernels))
    together.wait()
    rates.put(1 / (step_seconds(work) + statistics.median(seconds) / run.summary["steps"]))


if __name__ == "__main__":
    cores = len(os.sched_getaffinity(0))
    shared = WORKLOADS[sys.argv[1]].work, multiprocessing.Barrier(cores), multiprocessing.Queue()
    for _ in range(cores):
        multiprocessing.Process(target=one_core, args=shared).start()
    print(sum(shared[-1].get(timeout=300) for _ in range(cores)))
