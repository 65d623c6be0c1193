"""Where a run's processes live. `LocalHost` stands in for Ray, so that one loop drives both."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import psutil

Pending = Any
CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


class Process(Protocol):
    def call(self, method: str, *args: Any) -> Pending:
        """Start a call without waiting. An argument that is pending arrives as its result."""

    def result(self, pending: Pending) -> Any: ...

    def has_ended(self, pending: Pending) -> bool:
        """Well or badly."""

    def kill(self) -> None: ...


def results(processes: Sequence[Process], calls: Sequence[Pending]) -> list[Any]:
    """Of one call to each process."""
    return [process.result(call) for process, call in zip(processes, calls, strict=True)]


class Host(Protocol):
    def cpus(self) -> int:
        """How many CPUs the run could use."""

    def has_gpu(self) -> bool: ...

    def memory(self) -> list[int]:
        """The bytes that are free on each machine."""

    def start(self, cls: type, *, cpus: int, gpus: int = 0, memory: int = 0, threads: int = 1) -> Process:
        """A new `cls()` in a process of its own, which ends with the host."""


class LocalHost:
    def cpus(self) -> int:
        return 1

    def has_gpu(self) -> bool:
        import torch

        return torch.cuda.is_available()

    def memory(self) -> list[int]:
        """psutil does not know of a container's limit."""
        limit = CGROUP_LIMIT.read_text().strip() if CGROUP_LIMIT.exists() else "max"
        available = psutil.virtual_memory().available
        return [available if limit == "max" else min(available, int(limit))]

    def start(self, cls: type, *, cpus: int, gpus: int = 0, memory: int = 0, threads: int = 1) -> Process:
        return _LocalProcess(cls())


class _Deferred:
    """A call that runs when its result is first asked for, by which time its inputs are there."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self.call: tuple[Callable[..., Any], tuple[Any, ...]] | None = function, args
        self.value: Any = None

    def result(self) -> Any:
        if self.call:
            (function, args), self.call = self.call, None
            self.value = function(*(arg.result() if isinstance(arg, _Deferred) else arg for arg in args))
        return self.value


class _LocalProcess:
    def __init__(self, instance: Any) -> None:
        self.instance = instance

    def call(self, method: str, *args: Any) -> Pending:
        return _Deferred(getattr(self.instance, method), args)

    def result(self, pending: Pending) -> Any:
        return pending.result()

    def has_ended(self, pending: Pending) -> bool:
        pending.result()
        return True

    def kill(self) -> None:
        self.instance = None
