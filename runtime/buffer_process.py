"""The buffer service. It has a module to itself, so that its process never loads torch."""

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from callboard.core import wire
from callboard.core.experiment import Task
from callboard.core.interfaces import Buffer
from callboard.core.messages import Census, Demonstrations, Priorities, Segment
from callboard.core.specs import BufferSpec, DemonstrationSpec, ReplaySpec
from callboard.replay.demonstrations import DemonstrationBuffer
from callboard.replay.rollout import RolloutBuffer, Roster, Staging


class Served(NamedTuple):
    frame: wire.Frame
    is_last: bool  # Of its round.
    seconds: float  # That the shard has worked since its reply before.


class BufferProcess:
    THREADS = 2  # One may wait for the learner to take the rest of a round, while the other serves.

    def start(self, spec: BufferSpec, task: Task, shard: int, round: int) -> None:
        self.buffer: Buffer
        if isinstance(spec, ReplaySpec):
            from callboard.replay.shard import ReplayShard  # Numba takes a while to load.

            self.buffer = ReplayShard(spec, task, shard)
        elif isinstance(spec, DemonstrationSpec):
            self.buffer = self.dataset = DemonstrationBuffer(spec, task)
        else:
            self.buffer = RolloutBuffer()
        self.staging, self.next_round, self.turn = Staging(), round, threading.Condition()
        self.seconds = 0.0

    def fill(self, block: wire.Frame) -> None:
        self.dataset.add(wire.decode(block, Demonstrations))

    def add(self, ticket: int, frames: list[wire.Frame]) -> None:
        with self.turn, self._timed():
            self.staging.add(ticket, [wire.decode(frame, Segment) for frame in frames])

    def settle(
        self, round: int, roster: Roster, cancelled: list[int], priorities: Sequence[Priorities]
    ) -> Census:
        with self.turn:
            self.turn.wait_for(lambda: self.next_round == round)
            with self._timed():
                self.staging.cancel(cancelled)
                return self.buffer.settle(self.staging.take(roster) if roster else None, priorities)

    def open(self, *censuses: Census) -> Served:
        """The first batch of a round that all shards have settled."""
        self.censuses = censuses
        return self.take()

    def settle_and_open(
        self, round: int, roster: Roster, cancelled: list[int], priorities: Sequence[Priorities]
    ) -> Served:
        """A lone shard needs no census but its own, which saves a call."""
        return self.open(self.settle(round, roster, cancelled, priorities))

    def take(self) -> Served:
        with self.turn:
            with self._timed():
                batch, is_last = self.buffer.take(self.censuses)
                frame = wire.encode(batch)
            seconds, self.seconds, self.next_round = self.seconds, 0, self.next_round + is_last
            self.turn.notify_all()
        return Served(frame, is_last, seconds)

    def save(self, since: int) -> range:
        """Gives the positions that it holds. The pieces follow one by one."""
        self.pieces = self.buffer.save(since)
        return self.buffer.held()

    def next_piece(self) -> tuple[wire.Frame, int] | None:
        piece = next(self.pieces, None)
        return None if piece is None else (wire.pack(piece.content), piece.until)

    def restore(self, frame: wire.Frame) -> None:
        self.buffer.restore(wire.unpack(frame))

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        start = time.monotonic()
        yield
        self.seconds += time.monotonic() - start
