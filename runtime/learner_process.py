"""The learner as a service."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

import torch

from callboard.core import machine, networks, wire
from callboard.core.errors import InputError, Lost, RunError
from callboard.core.experiment import Task
from callboard.core.interfaces import Algorithm, Compilation
from callboard.core.messages import Demonstrations, Priorities, Weights
from callboard.learner import cuda, state
from callboard.replay import sizes
from callboard.runtime.buffer_process import Served
from callboard.runtime.feed import Feed
from callboard.runtime.hosts import Process

MEMORY_SETTINGS = "minibatch_size", "batch_size", "rollout_steps", "max_episode_steps", "hidden"


class Effort(NamedTuple):
    learner_seconds: float = 0
    buffer_seconds: float = 0
    bytes: int = 0  # Of the batches.


class Learned(NamedTuple):
    """A round's outcome. Its metrics are those of its last batch."""

    weights: wire.Frame
    updates: int
    metrics: dict[str, float]
    priorities: list[Priorities]
    effort: Effort


class Started(NamedTuple):
    weights: wire.Frame
    device: str
    compilation: Compilation
    fingerprint: str
    wants_dataset: bool  # Whether that fits on its device.


class LearnerProcess:
    GPU_THREADS = 2  # The next round's batch goes to the GPU while this one trains.

    def start(
        self,
        shards: list[Process],
        algorithm: Algorithm,
        task: Task,
        device: str,
        round: int = 0,
        saved: wire.Frame | None = None,
    ) -> Started:
        """`auto` is for a node that Ray says has a GPU."""
        if device == "cuda" and not torch.cuda.is_available():
            raise InputError(
                f"The learner's node has a GPU, but its torch {torch.__version__} can't use it. "
                "Install a CUDA build there, or try --device cpu."
            )
        self.device = device = "cuda" if device != "cpu" and torch.cuda.is_available() else "cpu"
        self.algorithm, self.task, self.round, self.turn = algorithm, task, round, threading.Condition()
        with self._within_memory(), self._arithmetic(threads=1):
            spec, self.learner = algorithm.buffer(task), algorithm.learner(task, device)
            if saved is not None:
                state.restore(self.learner, wire.unpack(saved), device)
        self.feed = Feed(shards, spec.batch, task, device)
        fits = bool(task.demonstrations) and device == "cuda" and cuda.has_room(sizes.shard_bytes(spec, task))
        return Started(self._weights(), device, self.learner.compilation, machine.fingerprint(), fits)

    def fill(self, block: wire.Frame) -> None:
        with self._within_memory():
            self.feed.fill(wire.decode(block, Demonstrations))

    def update(self, round: int, *replies: Served) -> Learned:
        updates, priorities, effort = 0, [], Effort()
        with self._within_memory():
            batches = self.feed.round(replies)
            with self._in_turn(round), self._arithmetic(self.learner.compilation.threads):
                for batch, served in batches:
                    start = time.monotonic()
                    progress = self.learner.update(batch)
                    effort = Effort(
                        effort.learner_seconds + time.monotonic() - start,
                        effort.buffer_seconds + sum(each.seconds for each in served),
                        effort.bytes + sum(each.frame.size for each in served),
                    )
                    updates += progress.updates
                    priorities += [] if progress.priorities is None else [progress.priorities]
                self.round += 1
                return Learned(self._weights(), updates, progress.metrics, priorities, effort)

    def save(self) -> wire.Frame:
        return wire.pack(state.save(self.learner))

    def _weights(self) -> wire.Frame:
        return wire.encode(Weights(self.round, self.learner.weights()))

    @contextlib.contextmanager
    def _in_turn(self, round: int) -> Iterator[None]:
        with self.turn:
            self.turn.wait_for(lambda: self.round == round)
            try:
                yield
            except Lost:
                raise
            except RunError as error:
                raise RunError(f"The learner stopped in round {round}. {error}") from None
            self.turn.notify_all()

    @contextlib.contextmanager
    def _arithmetic(self, threads: int) -> Iterator[None]:
        kernels = cuda.repeatable(self.task.precision) if self.device == "cuda" else contextlib.nullcontext()
        with networks.threads(threads), kernels:
            yield

    @contextlib.contextmanager
    def _within_memory(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            flags = [
                f"--{name.replace('_', '-')}" for name in MEMORY_SETTINGS if hasattr(self.algorithm, name)
            ]
            flags += [] if self.task.demonstrations else ["--envs"]
            raise RunError(
                f"The learner has run out of GPU memory. Lower {' or '.join(flags)}, or try --device cpu."
            ) from None
