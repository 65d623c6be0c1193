"""Settle what a run's settings leave open, and refuse a run that can't work, before anything starts."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

import torch

from callboard.actors.survey import Survey
from callboard.core.errors import InputError
from callboard.core.experiment import Experiment, Task
from callboard.core.interfaces import Algorithm
from callboard.core.networks import PolicyNetwork, one_thread
from callboard.replay import sizes
from callboard.runtime import cluster
from callboard.runtime.hosts import Host, LocalHost
from callboard.runtime.placement import Placement

MAX_PARAMETERS = 250_000_000


def make_task(experiment: Experiment, algorithm: Algorithm, survey: Survey) -> Task:
    has_images = any(leaf.kind == "image" for leaf in survey.spaces.observation)
    task = Task(
        spaces=survey.spaces,
        steps=experiment.steps,
        seed=experiment.seed,
        envs=experiment.envs,
        lag=experiment.lag,
        native=survey.native,
        tile=experiment.tile or min(experiment.envs, 16 if has_images else 64),
        horizon=experiment.horizon or experiment.steps,
        compile=experiment.compile,
        stack_axes=survey.stack_axes,
    )
    with torch.device("meta"):
        parameters = sum(tensor.numel() for tensor in PolicyNetwork(algorithm.policy(task)).parameters())
    if parameters > MAX_PARAMETERS:
        raise InputError(
            f"The policy would have {parameters:,} parameters, and the limit is {MAX_PARAMETERS:,}. "
            "Lower --hidden."
        )
    sizes.refuse_unworkable(algorithm.buffer(task), task)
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
        _refuse_to_overfill(LocalHost(), algorithm, task)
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
            _refuse_to_overfill(host, algorithm, task)
            accepted()
        else:
            cpus = cluster.local_cpus()
            actors, device = _actors(placement, task, cpus), _device(placement, LocalHost())
            _refuse_to_overfill(LocalHost(), algorithm, task)
            accepted()

            @one_thread()
            def fill_the_compile_cache() -> None:
                if device == "cpu":
                    algorithm.learner(task, device)

            # Ray starts a worker for each CPU that it is told of, and that is how many the run needs.
            workers = actors + 1 + algorithm.buffer(task).shards
            stack.enter_context(cluster.embedded(workers, int(device == "cuda"), fill_the_compile_cache))
            host = cluster.RayHost(cpus)
        stack.callback(host.close)
        yield Seats(host, actors, device)


def _refuse_to_overfill(host: Host, algorithm: Algorithm, task: Task) -> None:
    spec = algorithm.buffer(task)
    each, free = sizes.shard_bytes(spec, task), host.memory()
    if each and sum(node // each for node in free) < spec.shards:
        raise InputError(
            f"Replay would need {each * spec.shards / 2**30:,.1f} GiB, "
            f"and the machine with most memory has {max(free) / 2**30:,.1f} GiB free. "
            "Lower --capacity, or spread it over more machines with --shards."
        )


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
