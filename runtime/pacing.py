"""Who waits for whom: when lanes may collect another segment, and which segments make a round."""

import heapq
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Protocol

from callboard.actors.actor import Collected
from callboard.core.experiment import Task, shares
from callboard.core.messages import LaneState


@dataclass(eq=False)
class Ticket:
    """An order for one segment of some lanes, and once it has arrived, what came of it."""

    number: int
    lanes: list[range]
    round: int  # Counted for its lanes. In lockstep that is also the round that takes it.
    version: int = 0
    portions: dict[int, list[int]] = field(default_factory=dict)  # Its environments, by shard.
    steps: dict[int, int] = field(default_factory=dict)  # Of each environment.
    collected: Collected | None = None
    states: dict[int, LaneState] = field(default_factory=dict)  # With all actions of their episodes.

    @property
    def envs(self) -> list[int]:
        return [env for lane in self.lanes for env in lane]


Takings = list[list[tuple[Ticket, list[int]]]]  # For each shard, the environments that a round takes of each.


class Pacing(Protocol):
    def issue(self, ticket: Ticket, newest: int, rounds: int) -> bool:
        """Give it a version and its portions, or say that it must wait. The run may end after `rounds`."""

    def arrive(self, ticket: Ticket) -> None: ...

    def cancel(self, ticket: Ticket) -> None: ...

    def admit(self) -> Takings | None:
        """The next round, if it is complete."""


class Lockstep:
    """Round k takes the k-th segment of every lane, which is collected with version k − lag."""

    def __init__(self, task: Task, shards: int, round: int) -> None:
        self.lag, self.shards, self.round = task.lag, shards, round
        parts = shares(range(0 if task.demonstrations else task.envs), shards)
        self.shard_of = [shard for shard, envs in enumerate(parts) for _ in envs]
        self.arrived: defaultdict[int, list[Ticket]] = defaultdict(list)
        self.columns: Counter[int] = Counter()

    def issue(self, ticket: Ticket, newest: int, rounds: int) -> bool:
        ticket.version = max(ticket.round - self.lag, 0)
        if ticket.version > newest or ticket.round >= rounds:
            return False
        for env in ticket.envs:
            ticket.portions.setdefault(self.shard_of[env], []).append(env)
        return True

    def arrive(self, ticket: Ticket) -> None:
        self.arrived[ticket.round].append(ticket)
        self.columns[ticket.round] += len(ticket.envs)

    def cancel(self, ticket: Ticket) -> None:
        pass

    def admit(self) -> Takings | None:
        if self.columns[self.round] < len(self.shard_of):
            return None
        del self.columns[self.round]
        takings: Takings = [[] for _ in range(self.shards)]
        for ticket in self.arrived.pop(self.round, []):
            for shard, envs in ticket.portions.items():
                takings[shard].append((ticket, envs))
        self.round += 1
        return takings


class Free:
    """A round takes the oldest segments that have arrived, from whichever lanes, until it is as wide as ever.

    Every ticket gets the newest version, and none is dropped. So a ticket waits unless all that is owed fits
    into the rounds up to `max_lag`, and a round waits if it would use up the room that a straggler needs.
    """

    def __init__(self, task: Task, shards: int, round: int) -> None:
        self.max_lag, self.round, self.away = task.max_lag, round, 0
        self.widths = [len(envs) for envs in shares(range(task.envs), shards)]
        # For each shard: its columns by version, from their ticket until their round, and those that are in.
        self.owed = [Counter[int]() for _ in self.widths]
        self.arrived: list[list[tuple[int, int, int, Ticket]]] = [[] for _ in self.widths]

    def issue(self, ticket: Ticket, newest: int, rounds: int) -> bool:
        if self._is_complete():
            return False  # More would only grow stale.
        slack, loads = newest + self.max_lag + 1 - self.round, [owed.total() for owed in self.owed]
        if self.away or newest < self.round:  # Otherwise nothing would ever change.
            room = sum(max(slack * width - load, 0) for width, load in zip(self.widths, loads, strict=True))
            if room < len(ticket.envs):
                return False
        ticket.version, self.away = newest, self.away + 1
        for env in ticket.envs:
            shard = min(range(len(loads)), key=lambda shard: loads[shard] / self.widths[shard])
            ticket.portions.setdefault(shard, []).append(env)
            loads[shard] += 1
            self.owed[shard][newest] += 1
        return True

    def arrive(self, ticket: Ticket) -> None:
        self.away -= 1
        for shard, envs in ticket.portions.items():
            for env in envs:
                heapq.heappush(self.arrived[shard], (ticket.version, ticket.number, env, ticket))

    def cancel(self, ticket: Ticket) -> None:
        self.away -= 1
        for shard, envs in ticket.portions.items():
            self.owed[shard] -= {ticket.version: len(envs)}

    def admit(self) -> Takings | None:
        if not self._is_complete() or (self.away and any(map(self._strands, range(len(self.widths))))):
            return None
        takings: Takings = []
        for owed, arrived, width in zip(self.owed, self.arrived, self.widths, strict=True):
            taken = defaultdict[Ticket, list[int]](list)
            for _ in range(width):
                *_, env, ticket = heapq.heappop(arrived)
                taken[ticket].append(env)
            owed -= Counter(ticket.version for ticket, envs in taken.items() for _ in envs)
            takings.append(list(taken.items()))
        self.round += 1
        return takings

    def _is_complete(self) -> bool:
        return all(len(arrived) >= width for arrived, width in zip(self.arrived, self.widths, strict=True))

    def _strands(self, shard: int) -> bool:
        """Whether, after the next round, more would be due by some round than there is room for."""
        width, due = self.widths[shard], 0
        left = self.owed[shard] - Counter(each[0] for each in heapq.nsmallest(width, self.arrived[shard]))
        for version in sorted(left):
            due += left[version]
            if due > (version + self.max_lag - self.round) * width:
                return True
        return False
