"""The buffer service. It has a module to itself, so that its process never loads torch."""

import threading
from collections.abc import Sequence

from callboard.core import wire
from callboard.core.experiment import Task
from callboard.core.interfaces import Buffer
from callboard.core.messages import Census, Demonstrations, Priorities, Segment
from callboard.core.specs import BufferSpec, DemonstrationSpec, ReplaySpec
from callboard.replay.demonstrations import DemonstrationBuffer
from callboard.replay.rollout import RolloutBuffer, Roster, Staging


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

    def fill(self, block: wire.Frame) -> None:
        self.dataset.add(wire.decode(block, Demonstrations))

    def add(self, ticket: int, frames: list[wire.Frame]) -> None:
        segments = [wire.decode(frame, Segment) for frame in frames]
        with self.turn:
            self.staging.add(ticket, segments)

    def settle(
        self, round: int, roster: Roster, cancelled: list[int], priorities: Sequence[Priorities]
    ) -> Census:
        with self.turn:
            self.turn.wait_for(lambda: self.next_round == round)
            self.staging.cancel(cancelled)
            segment = self.staging.take(roster) if roster else None
        return self.buffer.settle(segment, priorities)

    def open(self, *censuses: Census) -> tuple[wire.Frame, bool]:
        """The first batch of a round that all shards have settled."""
        self.censuses = censuses
        return self.take()

    def settle_and_open(
        self, round: int, roster: Roster, cancelled: list[int], priorities: Sequence[Priorities]
    ) -> tuple[wire.Frame, bool]:
        """A lone shard needs no census but its own, which saves a call."""
        return self.open(self.settle(round, roster, cancelled, priorities))

    def take(self) -> tuple[wire.Frame, bool]:
        batch, is_last = self.buffer.take(self.censuses)
        frame = wire.encode(batch)
        with self.turn:
            self.next_round += is_last
            self.turn.notify_all()
        return frame, is_last

    def save(self, since: int) -> range:
        """Gives the positions that it holds. The pieces follow one by one."""
        self.pieces = self.buffer.save(since)
        return self.buffer.held()

    def next_piece(self) -> tuple[wire.Frame, int] | None:
        piece = next(self.pieces, None)
        return None if piece is None else (wire.pack(piece.content), piece.until)

    def restore(self, frame: wire.Frame) -> None:
        self.buffer.restore(wire.unpack(frame))
