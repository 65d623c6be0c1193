"""Where a run's processes live. `LocalHost` stands in for Ray, so that one loop drives both."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from callboard.actors.faults import Stall
from callboard.core.machine import free_memory

Pending = Any
Reply = Callable[[], Any]  # Gives a call's result, or raises its error.


@dataclass(frozen=True)
class Seat:
    """What a process needs of its node. `on` holds labels, as KEY=VALUE, and names of resources."""

    role: str  # As messages call it.
    cpus: int = 0
    gpus: int = 0
    memory: int = 0
    on: tuple[str, ...] = ()
    threads: int = 1
    runs_users_code: bool = True
    gives_way: bool = False  # Whether it gets a core only when the learner and the buffers leave it free.
    is_optional: bool = False  # Whether it may wait for a node for ever.

    def __str__(self) -> str:
        needs = ["a free CPU"] * self.cpus + ["a free GPU"] * self.gpus + list(self.on)
        needs += [f"{self.memory / 2**30:,.1f} GiB of free memory"] * (self.memory > 2**26)
        return f"a node with {' and '.join(needs) or 'room'} for {self.role}"


class Process(Protocol):
    number: int  # Among the run's.

    def call(self, method: str, *args: Any) -> Pending:
        """Start a call without waiting. An argument that is pending arrives as its result."""

    def result(self, pending: Pending) -> Any:
        """Raises `Lost` if this process is gone, or one that it needed."""

    def has_ended(self, pending: Pending) -> bool:
        """Well or badly."""


def results(processes: Sequence[Process], calls: Sequence[Pending]) -> list[Any]:
    """Of one call to each process."""
    return [process.result(call) for process, call in zip(processes, calls, strict=True)]


class Sign(NamedTuple):
    """A process's last sign of life."""

    node: str
    stalled_seconds: float  # In one step of an environment.
    where: str


class Host(Protocol):
    def cpus(self) -> int:
        """How many CPUs the run could use."""

    def nodes(self, on: tuple[str, ...] = ()) -> list[dict[str, float]]:
        """The CPU, GPU and memory that is free on each machine that has all of `on`."""

    def start(self, cls: type, seat: Seat) -> Process:
        """A new `cls()` in a process of its own, which ends with the host."""

    def await_seats(self, processes: Sequence[Process]) -> None: ...

    def signs(self) -> dict[int, Sign]:
        """Of each process that has found a seat, by its number. Another thread may ask."""

    def end(self, processes: Sequence[Process], *, gently: bool = False) -> None:
        """`gently` gives calls that are under way a while to end, and so to close their environments."""

    def share(self, value: Any) -> Any:
        """An argument for many calls, which is sent to each node once."""

    def expect(self, process: Process, pending: Pending, tag: Any) -> None: ...

    def replies(self) -> Iterator[tuple[Any, Reply]]:
        """Expected calls that have ended, with their tags, and each process's in order. It waits briefly."""


class LocalHost:
    def __init__(self) -> None:
        self.expected: deque[tuple[Process, Pending, Any]] = deque()
        self.started, self.stall = 0, Stall()

    def cpus(self) -> int:
        return 1

    def nodes(self, on: tuple[str, ...] = ()) -> list[dict[str, float]]:
        import torch

        return [{"GPU": torch.cuda.device_count(), "memory": free_memory()}]

    def start(self, cls: type, seat: Seat) -> Process:
        self.started += 1
        return _LocalProcess(cls(), self.started)

    def await_seats(self, processes: Sequence[Process]) -> None:
        pass

    def signs(self) -> dict[int, Sign]:
        return dict.fromkeys(range(1, self.started + 1), Sign("this machine", *self.stall.look()))

    def end(self, processes: Sequence[Process], *, gently: bool = False) -> None:
        self.expected = deque(each for each in self.expected if each[0] not in processes)

    def share(self, value: Any) -> Any:
        return value

    def expect(self, process: Process, pending: Pending, tag: Any) -> None:
        self.expected.append((process, pending, tag))

    def replies(self) -> Iterator[tuple[Any, Reply]]:
        if self.expected:
            _, pending, tag = self.expected.popleft()
            yield tag, pending.result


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
    def __init__(self, instance: Any, number: int) -> None:
        self.instance, self.number = instance, number

    def call(self, method: str, *args: Any) -> Pending:
        return _Deferred(getattr(self.instance, method), args)

    def result(self, pending: Pending) -> Any:
        return pending.result()

    def has_ended(self, pending: Pending) -> bool:
        pending.result()
        return True
