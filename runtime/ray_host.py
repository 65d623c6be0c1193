"""Host a run's processes on the Ray cluster that this process is connected to."""

import contextlib
import ctypes
import functools
import gc
import itertools
import os
import pkgutil
import queue
import re
import uuid
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

import numpy as np

from callboard.core.errors import InputError, Lost, RunError
from callboard.runtime import watchdog
from callboard.runtime.hosts import Pending, Process, Reply, Seat, Sign
from callboard.runtime.placement import Cluster

if TYPE_CHECKING:
    from callboard.runtime.shipping import Luggage

CLOSING_SECONDS, M_MXFAST, INLINE_BYTES, NICENESS = 4, 1, 90_000, 15
SHARE = 0.001  # Of a resource that marks a node. A node that declares 1 has room for a thousand processes.


class RayHost:
    """A process that no node has room for stays on request, which is how the autoscaler hears of it.

    Unlike `request_resources`, that adds up over several runs, and ends with the driver however it ends.
    """

    def __init__(
        self, luggage: Luggage, where: Cluster, warn: Callable[[str], None], cpus: int | None = None
    ) -> None:
        import ray

        self._luggage, self._where, self._cpus = ray.put(luggage), where, cpus
        self._watchdog = watchdog.Watchdog(where.silence_seconds, where.wait_seconds, warn)
        self._numbers, self._processes = itertools.count(), dict[int, _RayProcess]()
        self._expected = defaultdict[int, deque[tuple[Future[Any], Any]]](deque)
        self._stirred: queue.SimpleQueue[int] = queue.SimpleQueue()

    def cpus(self) -> int:
        return self._cpus or sum(int(node.get("CPU", 0)) for node in self.nodes())

    def nodes(self, on: tuple[str, ...] = ()) -> list[dict[str, float]]:
        import ray

        (labels, resources), free = _pins(on), ray._private.state.available_resources_per_node()
        return [
            free.get(node["NodeID"], {})
            for node in ray.nodes()
            if node["Alive"]
            and labels.items() <= node["Labels"].items()
            and resources.keys() <= node["Resources"].keys()
        ]

    def start(self, cls: type, seat: Seat) -> Process:
        import ray

        (labels, resources), key = _pins(seat.on), uuid.uuid4().bytes
        needs = {"num_cpus": seat.cpus, "num_gpus": seat.gpus, "memory": seat.memory, "resources": resources}
        options = _remote(cls.__name__).options(**needs, label_selector=labels, max_concurrency=seat.threads)
        luggage = [self._luggage] * seat.runs_users_code  # In a list, Ray leaves fetching it to the process.
        name, niceness = f"{cls.__module__}:{cls.__name__}", NICENESS * seat.gives_way
        handle = options.remote(key, self._where.silence_seconds, name, niceness, luggage)
        process = _RayProcess(handle, next(self._numbers), seat, self)
        self._processes[process.number] = process
        self._watchdog.watched[process.number] = watchdog.Watched(seat, key, lambda: ray.kill(handle))
        return process

    def await_seats(self, processes: Sequence[Process]) -> None:
        for process in processes:
            process.result(self._processes[process.number].handle.__ray_ready__.remote())

    def signs(self) -> dict[int, Sign]:
        return self._watchdog.signs()

    def end(self, processes: Sequence[Process], *, gently: bool = False) -> None:
        import ray

        ours = [self._processes.pop(each.number) for each in processes if each.number in self._processes]
        seated = [each for each in ours if gently and self._watchdog.node_of(each.number)]
        if last_calls := [each.handle.__ray_ready__.remote() for each in seated]:
            ray.wait(last_calls, num_returns=len(last_calls), timeout=CLOSING_SECONDS)
        for each in ours:
            ray.kill(each.handle)
            self._watchdog.forget(each.number)
            self._expected.pop(each.number, None)

    def share(self, value: Any) -> Any:
        """A small frame travels in each call, which costs less than the store's bookkeeping."""
        import ray

        return value if isinstance(value, np.ndarray) and value.nbytes <= INLINE_BYTES else ray.put(value)

    def expect(self, process: Process, pending: Pending, tag: Any) -> None:
        self._expected[process.number].append((future := pending.future(), tag))
        future.add_done_callback(lambda _: self._stirred.put(process.number))

    def replies(self) -> Iterator[tuple[Any, Reply]]:
        with contextlib.suppress(queue.Empty):
            number = self._stirred.get(timeout=0.1)
            while True:
                while (calls := self._expected.get(number)) and calls[0][0].done():
                    future, tag = calls.popleft()
                    yield tag, functools.partial(self._processes[number].outcome, future.result)
                number = self._stirred.get_nowait()

    def loss(self, number: int, how: str) -> RunError:
        if (watched := self._watchdog.watched.get(number)) is None:
            return Lost(f"a process, {how}", number)
        return watched.verdict or Lost(f"{watched.seat.role}{self._watchdog.node_of(number)}, {how}", number)

    def close(self) -> None:
        self._watchdog.close()
        self.end(list(self._processes.values()), gently=True)


def _pins(on: tuple[str, ...]) -> tuple[dict[str, str], dict[str, float]]:
    from ray._private.label_utils import validate_label_selector

    labels = dict(each.split("=", 1) for each in on if "=" in each)
    if fault := validate_label_selector(labels):
        raise InputError(f"Ray can't select nodes by {' '.join(on)}: {fault}")
    if built_in := {"CPU", "GPU", "memory", "object_store_memory"}.intersection(on):
        raise InputError(
            f"A role is pinned by a label or a custom resource, and {built_in.pop()} is neither."
        )
    return labels, {each: SHARE for each in on if "=" not in each}


def _refuse_missing_module(error: Exception) -> None:
    if missing := re.search(r"No module named '[^']*'", str(error)):
        raise RunError(
            f"{missing[0]} on a worker. Install it on every node, or keep it in the current folder."
        ) from None


class _Shell:
    """What Ray hosts. It gives signs of life before anything slow is imported."""

    def __init__(
        self, key: bytes, silence_seconds: float, name: str, niceness: int, luggage: list[Any]
    ) -> None:
        import ray

        watchdog.beat(key, silence_seconds)
        gc.disable()  # Until it has started. Each full collection would walk all of torch.
        self.name, self.niceness = name, niceness
        # Without glibc's fast bins, which it would sort anew for each large tensor, updates are faster.
        ctypes.CDLL(None).mallopt(M_MXFAST, 0)
        # OpenMP's idle threads would spin for milliseconds, on cores that actors could use.
        os.environ.setdefault("GOMP_SPINCOUNT", "2000")
        self.fault: Exception | None = None
        try:
            for each in ray.get(luggage):
                each.unpack()
        except Exception as error:  # Raised here, it would look like a death.
            self.fault = error

    def call(self, method: str, *args: Any) -> Any:
        if method == "start":  # It comes first, and alone.
            if self.fault:
                raise self.fault
            self.instance = pkgutil.resolve_name(self.name)()
        try:
            return getattr(self.instance, method)(*args)
        finally:
            if method == "start":
                gc.freeze()
                gc.enable()
                # For this thread, and those that it starts. Any sooner, a busy node would starve its imports.
                os.nice(self.niceness)


@functools.cache
def _remote(name: str) -> Any:
    """The name is what `ps` shows."""
    import ray

    options: dict[str, Any] = {"enable_task_events": False}
    return ray.remote(**options)(type(name, (_Shell,), {}))


class _RayProcess:
    def __init__(self, handle: Any, number: int, seat: Seat, host: RayHost | None) -> None:
        self.handle, self.number, self.seat, self.host = handle, number, seat, host

    def __reduce__(self) -> tuple[Any, ...]:
        """Other processes are given the buffers. The host stays in the driver."""
        return _RayProcess, (self.handle, self.number, self.seat, None)

    def call(self, method: str, *args: Any) -> Pending:
        return self.handle.call.remote(method, *args)

    def result(self, pending: Pending) -> Any:
        import ray

        return self.outcome(lambda: ray.get(pending))

    def has_ended(self, pending: Pending) -> bool:
        import ray

        return bool(ray.wait([pending], timeout=0, fetch_local=False)[0])

    def outcome(self, reply: Reply) -> Any:
        from ray import exceptions

        try:
            return reply()
        except exceptions.RayTaskError as error:
            raise self._failure(error) from None
        except exceptions.RayError as error:
            _refuse_missing_module(error)
            how = (
                "which ran out of memory" if isinstance(error, exceptions.OutOfMemoryError) else "which died"
            )
            lost = Lost(f"{self.seat.role}, {how}", self.number)
            raise self.host.loss(self.number, how) if self.host else lost from None

    def _failure(self, error: Any) -> Exception:
        """The process lives, and its call has failed."""
        from ray import exceptions

        cause = error.cause
        while isinstance(cause, exceptions.RayTaskError):  # It came with an argument.
            cause = cause.cause
        if isinstance(cause, Lost) and self.host:  # The driver knows more of a buffer than its caller did.
            return self.host.loss(cause.process, "which died")
        if isinstance(cause, RunError | InputError):
            return cause
        if isinstance(cause, exceptions.RayError):
            return Lost(f"a buffer or its data, which {self.seat.role} could not reach")
        _refuse_missing_module(error)
        trace = error.traceback_str[error.traceback_str.find("  File") :].rstrip()
        return RunError(f"{self.seat.role.capitalize()} failed:\n{trace}")
