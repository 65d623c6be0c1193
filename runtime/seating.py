"""Choose where a job's processes go, and refuse a place that can't hold them, before anything starts."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from callboard.actors.sources import Source
from callboard.core import machine
from callboard.core.errors import InputError
from callboard.runtime import cluster, shipping
from callboard.runtime.hosts import Host, LocalHost
from callboard.runtime.placement import Cluster, Placement
from callboard.runtime.ray_host import RayHost


@dataclass(frozen=True)
class Needs:
    lanes: int  # An actor needs one of its own.
    source: Source | None
    users_code: object = None  # Beside the source.
    others: int = 0  # Processes that are no actors.
    placement: Placement = field(default_factory=lambda: Placement(device="cpu"))
    shards: int = 0
    shard_bytes: int = 0
    is_held_here: bool = False  # Whether the buffer's content only has to move from the driver.


@dataclass(frozen=True)
class Seats:
    host: Host
    cpus: int  # That were free at the start.
    actors: int  # That there is room for now, or else 1.
    most_actors: int  # That the run would take, if nodes joined.
    has_gpu: bool  # For the learner.


@contextlib.contextmanager
def seats(
    where: Cluster,
    needs: Needs,
    warn: Callable[[str], None],
    accepted: Callable[[], None] = lambda: None,
    meanwhile: Callable[[bool], None] = lambda has_gpu: None,
) -> Iterator[Seats]:
    """This process, the cluster that the user named or is connected to, or else a private cluster.

    `accepted` is called once nothing is left to refuse, and before the slow part of the start.
    `meanwhile` runs while a private cluster starts.
    """
    if where.actors == 0 and where.address:
        raise InputError("--actors 0 runs without Ray, so it can't use --address. Drop one of the two.")
    is_joining = where.actors != 0 and (bool(where.address) or cluster.connected())
    if not is_joining and (where.actors_on or needs.placement.learner_on or needs.placement.buffers_on):
        raise InputError("Roles can be pinned only to the nodes of a cluster. Name one, with --address.")
    if where.actors == 0:
        has_gpu = _refuse_misfit(needs, LocalHost())
        accepted()
        yield Seats(LocalHost(), 1, min(needs.lanes, 1), min(needs.lanes, 1), has_gpu)
        return
    registered = needs.source.registrations if needs.source else []
    luggage = shipping.pack(
        (needs.source, needs.users_code), registered, where.include, is_local=not is_joining
    )
    with contextlib.ExitStack() as stack:
        if is_joining:
            if where.address and not cluster.connected():
                stack.enter_context(cluster.joined(where.address))
            host = stack.enter_context(contextlib.closing(RayHost(luggage, where, warn)))
            has_gpu, most = _refuse_misfit(needs, host), min(where.actors or needs.lanes, needs.lanes)
            theirs = sum(int(node.get("CPU", 0)) for node in host.nodes(where.actors_on))
            actors = min(max(min(theirs, host.cpus() - bool(needs.others)), 1), most)
            accepted()
        else:
            has_gpu, cpus = _refuse_misfit(needs, LocalHost()), machine.cpus()
            actors = most = min(where.actors or cpus, needs.lanes)
            accepted()
            # Ray starts a worker for each CPU that it is told of, and that is how many the job needs.
            stack.enter_context(cluster.embedded(actors + needs.others, has_gpu, lambda: meanwhile(has_gpu)))
            host = stack.enter_context(contextlib.closing(RayHost(luggage, where, warn, cpus)))
        yield Seats(host, host.cpus(), actors, most, has_gpu)


def _refuse_misfit(needs: Needs, host: Host) -> bool:
    """Gives whether the learner gets a GPU. Pinned buffers wait for their nodes, if there are none yet."""
    placement = needs.placement
    free = [int(node.get("memory", 0)) for node in host.nodes(placement.buffers_on)]
    is_new = needs.shard_bytes and not (needs.is_held_here and isinstance(host, LocalHost))
    if free and is_new and sum(node // needs.shard_bytes for node in free) < needs.shards:
        what = "The dataset" if needs.is_held_here else "Replay"
        remedy = "Use a part of it" if needs.is_held_here else "Lower --capacity, or spread it with --shards"
        raise InputError(
            f"{what} would need {needs.shard_bytes * needs.shards / 2**30:,.1f} GiB, and the machine "
            f"with most memory has {max(free) / 2**30:,.1f} GiB free. {remedy}."
        )
    has_gpu = any(node.get("GPU", 0) >= 1 for node in host.nodes(placement.learner_on))
    if placement.device == "cuda" and not has_gpu and not placement.learner_on:
        raise InputError(
            "--device cuda needs a free GPU that torch can use, and there is none. Try --device cpu."
        )
    return placement.device == "cuda" or (placement.device == "auto" and has_gpu)
