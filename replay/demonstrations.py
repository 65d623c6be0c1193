"""The buffer that holds a dataset, and draws batches from it with replacement."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from callboard.core import seeds
from callboard.core.experiment import Task
from callboard.core.messages import Census, Demonstrations, Piece, Priorities
from callboard.core.specs import DemonstrationSpec
from callboard.replay import sizes
from callboard.replay.loading import stored


class DemonstrationBuffer:
    def __init__(self, spec: DemonstrationSpec, task: Task) -> None:
        """Memory is taken only as blocks arrive, and by then the driver has let go of them."""
        self.spec, self.rows, self.batches, self.is_filled = spec, task.demonstrations, 0, False
        self.observations = [
            np.zeros((self.rows, *leaf.shape), stored(leaf).dtype) for leaf in task.spaces.features
        ]
        self.actions = task.spaces.blank_actions(self.rows)
        self.generator = seeds.generator(task.seed, seeds.Stream.SAMPLING)
        self.per_round = sizes.round_length(spec, task)

    def add(self, block: Demonstrations) -> None:
        self.is_filled = True
        for ours, theirs in zip(
            [*self.observations, self.actions], [*block.observations, block.actions], strict=True
        ):
            ours[block.first : block.first + len(theirs)] = theirs

    def settle(self, segment: None, priorities: Sequence[Priorities]) -> Census:
        return Census(0, 0.0)

    def take(self, censuses: Sequence[Census]) -> tuple[Demonstrations, bool]:
        first = self.batches * self.spec.batch_size
        count = min(self.per_round, self.spec.updates - self.batches)
        self.batches += count
        rows = self.generator.integers(self.rows, size=count * self.spec.batch_size)
        if not self.is_filled:  # The learner has the dataset.
            return Demonstrations(first, [], self.actions[:0], rows), True
        return Demonstrations(first, [leaf[rows] for leaf in self.observations], self.actions[rows]), True

    def held(self) -> range:
        return range(0)

    def save(self, since: int) -> Iterator[Piece]:
        """The dataset is read again from where it came."""
        yield Piece({"batches": self.batches, "generator": self.generator.bit_generator.state})

    def restore(self, content: dict[str, Any]) -> None:
        self.batches, self.generator.bit_generator.state = content["batches"], content["generator"]
