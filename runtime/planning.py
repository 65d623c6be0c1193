"""Settle what a run's settings leave open, and refuse a run that can't work, before anything starts."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

import numpy as np
import torch

from callboard.actors.sources import Source
from callboard.core.errors import InputError
from callboard.core.experiment import Experiment, Task
from callboard.core.interfaces import Algorithm
from callboard.core.networks import PolicyNetwork, one_thread
from callboard.runtime import cluster
from callboard.runtime.hosts import Host, LocalHost
from callboard.runtime.placement import Placement

MAX_ROUND_BYTES = 2 * 2**30  # A round travels as one frame, and msgpack ends at 4 GiB.
MAX_PARAMETERS = 250_000_000


def make_task(experiment: Experiment, algorithm: Algorithm, source: Source) -> Task:
    native = experiment.native and source.make_vector is not None
    spaces = source.spaces(native)
    has_images = any(leaf.kind == "image" for leaf in spaces.observation)
    task = Task(
        spaces=spaces,
        steps=experiment.steps,
        seed=experiment.seed,
        envs=experiment.envs,
        lag=experiment.lag,
        native=native,
        tile=experiment.tile or min(experiment.envs, 16 if has_images else 64),
        horizon=experiment.horizon or experiment.steps,
        compile=experiment.compile,
    )
    row_bytes = sum(
        leaf.size * np.dtype(leaf.dtype).itemsize for leaf in (*spaces.observation, spaces.action)
    )
    round_bytes = (row_bytes + 16) * task.envs * algorithm.buffer(task).steps
    if round_bytes > MAX_ROUND_BYTES:
        raise InputError(
            f"A round would hold {round_bytes / 2**30:,.1f} GiB, and the limit is "
            f"{MAX_ROUND_BYTES // 2**30} GiB. Lower --envs or --rollout-steps."
        )
    with torch.device("meta"):
        parameters = sum(tensor.numel() for tensor in PolicyNetwork(algorithm.policy(task)).parameters())
    if parameters > MAX_PARAMETERS:
        raise InputError(
            f"The policy would have {parameters:,} parameters, and the limit is {MAX_PARAMETERS:,}. "
            "Lower --hidden."
        )
    return task


@dataclasses.dataclass(frozen=True)
class Seats:
    """Where the run's processes go."""

    host: Host
    actors: int
    device: str


@contextlib.contextmanager
def seats(
    placement: Placement, algorithm: Algorithm, task: Task, accepted: Callable[[], None]
) -> Iterator[Seats]:
    """This process, the cluster that the user named or is connected to, or else a private cluster.

    `accepted` is called once nothing is left to refuse, and before the slow part of the start.
    """
    if placement.actors == 0:
        if placement.address:
            raise InputError("--actors 0 runs without Ray, so it can't use --address. Drop one of the two.")
        device = _device(placement, LocalHost())
        accepted()
        yield Seats(LocalHost(), 1, device)
        return
    with contextlib.ExitStack() as stack:
        if placement.address or cluster.connected():
            if placement.address and not cluster.connected():
                stack.enter_context(cluster.joined(placement.address))
            host = cluster.RayHost()
            actors, device = _actors(placement, task, host.cpus()), _device(placement, host)
            if actors > host.cpus():
                raise InputError(f"{actors} actors need a CPU each, and the cluster has {host.cpus()} free.")
            accepted()
        else:
            cpus = cluster.local_cpus()
            actors, device = _actors(placement, task, cpus), _device(placement, LocalHost())
            accepted()

            @one_thread()
            def fill_the_compile_cache() -> None:
                if device == "cpu":
                    algorithm.learner(task, device)

            # Ray starts a worker for each CPU that it is told of, and that is how many the run needs.
            stack.enter_context(cluster.embedded(actors + 2, int(device == "cuda"), fill_the_compile_cache))
            host = cluster.RayHost(cpus)
        stack.callback(host.close)
        yield Seats(host, actors, device)


def _actors(placement: Placement, task: Task, cpus: int) -> int:
    return min(placement.actors or max(cpus - 1, 1), len(task.lanes()))


def _device(placement: Placement, host: Host) -> str:
    if placement.device == "cpu":
        return "cpu"
    if placement.device == "cuda" and not host.has_gpu():
        raise InputError(
            "--device cuda needs a free GPU that torch can use, and there is none. Try --device cpu."
        )
    return "cuda" if host.has_gpu() else "cpu"
