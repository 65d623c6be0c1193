"""The learner's end of the buffer service. Each batch travels while the one before it trains."""

import dataclasses
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from callboard.core import wire
from callboard.core.experiment import Task
from callboard.core.messages import Demonstrations, Transitions
from callboard.learner import cuda
from callboard.learner.batches import tensors
from callboard.runtime.buffer_process import Served
from callboard.runtime.hosts import Process, results

Delivery = tuple[Any, Sequence[Served]]  # A batch, and the replies that it came in.


class Feed:
    def __init__(self, shards: list[Process], kind: type, task: Task, device: str) -> None:
        self.shards = shards
        self.kind = kind
        self.rows = task.demonstrations
        self.device = torch.device(device)
        self.sideline = cuda.Sideline() if device == "cuda" else None
        self.dataset: list[Any] = []  # If the learner holds it: its observations, then its actions.

    def fill(self, block: Demonstrations) -> None:
        leaves = tensors([*block.observations, block.actions], self.device)
        self.dataset = self.dataset or [leaf.new_empty(self.rows, *leaf.shape[1:]) for leaf in leaves]
        for whole, leaf in zip(self.dataset, leaves, strict=True):
            whole[block.first : block.first + len(leaf)] = leaf

    def round(self, replies: Sequence[Served]) -> Iterator[Delivery]:
        """All of a round's batches, given each shard's first reply. That one is on its device at once."""
        deliveries = self._deliveries(replies)
        return _ahead(next(deliveries), deliveries) if self.sideline else deliveries

    def _deliveries(self, replies: Sequence[Served]) -> Iterator[Delivery]:
        while True:
            is_last = replies[0].is_last
            following = [] if is_last else [shard.call("take") for shard in self.shards]
            parts: list[Any] = [wire.decode(reply.frame, self.kind) for reply in replies]
            yield self._moved(parts[0] if len(parts) == 1 else merge(parts)), replies
            if is_last:
                return
            replies = results(self.shards, following)

    def _moved(self, batch: Any) -> Any:
        """Observations are the bulk. The rest stays on the host, where an algorithm can read it freely."""
        if self.dataset:
            rows = tensors(batch.rows, self.device)
            *observations, actions = (leaf[rows] for leaf in self.dataset)
            return Demonstrations(batch.first, observations, actions)
        if not self.sideline:
            return batch
        bulk = {name: leaves for name, leaves in vars(batch).items() if name.endswith("observations")}
        return dataclasses.replace(batch, **{name: self.sideline.upload(each) for name, each in bulk.items()})


def _ahead(first: Delivery, rest: Iterator[Delivery]) -> Iterator[Delivery]:
    with ThreadPoolExecutor(1, "feed") as thread:
        delivery: Delivery | None = first
        while delivery:
            following = None if delivery[1][0].is_last else thread.submit(next, rest)
            yield delivery
            delivery = following.result() if following else None


def merge(parts: list[Transitions]) -> Transitions:
    """The samples of all shards, in the order in which they were drawn."""
    order = np.concatenate([part.places for part in parts]).argsort()

    def merged(values: Any) -> Any:
        if isinstance(values[0], list):
            return [merged(leaf) for leaf in zip(*values, strict=True)]
        return np.concatenate(values)[order] if isinstance(values[0], np.ndarray) else values[0]

    return Transitions(**{name: merged([getattr(part, name) for part in parts]) for name in vars(parts[0])})
