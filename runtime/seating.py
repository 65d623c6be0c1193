"""Choose where a job's processes go, and refuse a place that can't hold them, before anything starts."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from callboard.actors.sources import Source
from callboard.core.errors import InputError
from callboard.runtime import cluster, shipping
from callboard.runtime.hosts import Host, LocalHost
from callboard.runtime.placement import Cluster


@dataclass(frozen=True)
class Needs:
    lanes: int  # An actor needs one of its own.
    source: Source | None
    users_code: object = None  # Beside the source.
    others: int = 0  # Processes that are no actors.
    device: str = "cpu"
    shards: int = 0
    shard_bytes: int = 0
    is_held_here: bool = False  # Whether the buffer's content only has to move from the driver.


@dataclass(frozen=True)
class Seats:
    host: Host
    actors: int
    device: str


@contextlib.contextmanager
def seats(
    where: Cluster,
    needs: Needs,
    accepted: Callable[[], None] = lambda: None,
    meanwhile: Callable[[str], None] = lambda device: None,
) -> Iterator[Seats]:
    """This process, the cluster that the user named or is connected to, or else a private cluster.

    `accepted` is called once nothing is left to refuse, and before the slow part of the start.
    `meanwhile` is given the device, and runs while a private cluster starts.
    """
    if where.actors == 0:
        if where.address:
            raise InputError("--actors 0 runs without Ray, so it can't use --address. Drop one of the two.")
        device = _device_that_fits(needs, LocalHost())
        accepted()
        yield Seats(LocalHost(), min(needs.lanes, 1), device)
        return
    is_joining = bool(where.address) or cluster.connected()
    registered = needs.source.registrations if needs.source else []
    luggage = shipping.pack(
        (needs.source, needs.users_code), registered, where.include, is_local=not is_joining
    )
    with contextlib.ExitStack() as stack:
        if is_joining:
            if where.address and not cluster.connected():
                stack.enter_context(cluster.joined(where.address))
            host = cluster.RayHost(luggage)
            actors, device = _actors(where, needs, host.cpus()), _device_that_fits(needs, host)
            if actors > host.cpus():
                raise InputError(f"{actors} actors need a CPU each, and the cluster has {host.cpus()} free.")
            accepted()
        else:
            cpus = cluster.local_cpus()
            actors, device = _actors(where, needs, cpus), _device_that_fits(needs, LocalHost())
            accepted()
            # Ray starts a worker for each CPU that it is told of, and that is how many the job needs.
            stack.enter_context(
                cluster.embedded(actors + needs.others, int(device == "cuda"), lambda: meanwhile(device))
            )
            host = cluster.RayHost(luggage, cpus)
        stack.callback(host.close)
        yield Seats(host, actors, device)


def _actors(where: Cluster, needs: Needs, cpus: int) -> int:
    """A learner gets a CPU to itself."""
    return min(where.actors or max(cpus - bool(needs.others), 1), needs.lanes)


def _device_that_fits(needs: Needs, host: Host) -> str:
    free = host.memory()
    is_new = needs.shard_bytes and not (needs.is_held_here and isinstance(host, LocalHost))
    if is_new and sum(node // needs.shard_bytes for node in free) < needs.shards:
        what = "The dataset" if needs.is_held_here else "Replay"
        remedy = "Use a part of it" if needs.is_held_here else "Lower --capacity, or spread it with --shards"
        raise InputError(
            f"{what} would need {needs.shard_bytes * needs.shards / 2**30:,.1f} GiB, and the machine "
            f"with most memory has {max(free) / 2**30:,.1f} GiB free. {remedy}."
        )
    if needs.device == "cuda" and not host.has_gpu():
        raise InputError(
            "--device cuda needs a free GPU that torch can use, and there is none. Try --device cpu."
        )
    return "cuda" if needs.device != "cpu" and host.has_gpu() else "cpu"
